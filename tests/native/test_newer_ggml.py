"""The engine, built and tested against a far newer ggml than the pinned one."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE, GGML = "llama-cpp-python==0.3.38", "1.0.0"
AN_SDK = "-DCMAKE_PREFIX_PATH=/an/sdk"  # which must not hide nanobind from the engine's build
TESTS = ("tests/native/test_encoder.py", "tests/native/test_bad_input.py")


@pytest.mark.slow
def test_the_engine_holds_on_the_ggml_that_llama_cpp_python_ships(tmp_path):
    folder = ROOT / f"build/ggml-{GGML}"
    # An editable install's import hook would win over any path. Here our packages are only listed, so it never loads.
    venv.create(tmp_path / "env")
    listed = [folder / "site", *(each for each in sys.path if each.endswith("site-packages"))]
    next((tmp_path / "env").glob("lib/*/site-packages")).joinpath("ours.pth").write_text(
        "\n".join(map(str, listed))
    )

    def python(*words):
        environment = os.environ | {"PYTHONPATH": str(ROOT / "scripts"), "CMAKE_ARGS": AN_SDK}
        command = [tmp_path / "env/bin/python", "-P", *words]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python(
        "-m", "pip", "download", "--no-deps", "--no-build-isolation", "--no-binary=llama-cpp-python", PACKAGE
    )
    python("-m", "gpu_host.build", "ggml", "cpu", *tmp_path.glob("*.tar.gz"), folder)
    python("-m", "gpu_host.build", "engine", folder, "-Ccmake.define.ENGINE_WERROR=ON")
    assert python("-c", "import native; print(native.ggml_version())").startswith(GGML)
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not slow", *(ROOT / each for each in TESTS))
    for arch in ("whisper", "qwen3-asr", "sensevoice", "funasr-nano", "qwen3-embedding"):
        python(
            "-m", "parity", "run", "--arch", arch, "--model", "seeded", "--type", "q8_0", "--kernels", "stock"
        )
