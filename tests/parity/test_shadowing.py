"""A user's own convert.py, native.py or dumps/ beside ours.

An editable install's import hook always wins over them, so these tests lay our packages out as pip does.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy
import pytest

import native

TRAP = "raise SystemExit('the wrong module was run')"
RUN = "arch='qwen3-embedding', model='seeded', signal='tokens:3'"


@pytest.fixture(scope="module")
def python(tmp_path_factory, pytestconfig):
    home, ours = tmp_path_factory.mktemp("install"), Path(numpy.__file__).parents[1]
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("platlib", vars={"platbase": home}))
    for name in ("convert", "dumps", "native", "parity"):
        shutil.copytree(pytestconfig.rootpath / name, packages / name)
    shutil.copy(native._engine.__file__, packages / "native")
    (packages / "ggml").symlink_to(ours / "ggml")
    (packages / "dependencies.pth").write_text(str(ours))  # this runs none of that folder's own .pth files
    return home / "bin" / "python"


def started(python, folder, *words, **environment):
    done = subprocess.run(
        [python, *words], cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


def lay(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(TRAP)


@pytest.mark.parametrize(("name", "shown"), [("convert.py", "convert.py"), ("dumps/__init__.py", "dumps")])
def test_a_script_is_told_what_hides_our_package(python, tmp_path, name, shown):
    lay(tmp_path, name)
    (tmp_path / "check.py").write_text(f"import parity\nparity.run({RUN})")
    _, said = started(python, tmp_path, "check.py")
    assert f"ParityError: {tmp_path / shown} hides ggml-parity's own" in said and "wrong module" not in said
    status, said = started(python, tmp_path, "-m", "parity", "devices")
    assert (status, said.count("error:"), "hides" in said, "Traceback" in said) == (2, 1, True, False)


def test_a_module_that_hides_the_engine_is_no_failure_of_parity(python, tmp_path):
    lay(tmp_path, "native.py")
    status, said = started(python, tmp_path, "-m", "parity", "devices", PYTHONPATH=str(tmp_path))
    assert status == 2 and "native.py hides" in said


def test_a_folder_of_data_named_dumps_and_a_native_py_hide_nothing(python, tmp_path):
    lay(tmp_path, "native.py", "dumps/taps.npz")
    (tmp_path / "check.py").write_text(f"import parity\nprint(parity.run({RUN}))")
    assert started(python, tmp_path, "check.py")[1].endswith("PASS: parity holds\n")


@pytest.mark.slow
def test_the_command_and_the_pytest_plugin_work_beside_them_all(python, tmp_path, pytestconfig):
    folder = shutil.copytree(pytestconfig.rootpath / "tests/released/4eba247", tmp_path / "project")
    lay(folder, "convert.py", "native.py", "dumps/__init__.py")
    assert started(python, folder, Path(sys.executable).with_name("parity"), "gate", "--case", "file")[0] == 0
    (folder / "test_own.py").write_text("def test_file(parity):\n    parity.gate(case='file')")
    words = ("-m", "pytest", "-p", "parity.pytest_plugin", "-k", "file")
    status, said = started(python, folder, *words, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert status == 0 and "2 passed" in said, said
