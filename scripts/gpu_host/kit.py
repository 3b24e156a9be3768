"""The packages that are carried to a host. It has its own PyTorch and the scientific stack, which are far too large."""

import re
import subprocess
import sys
from pathlib import Path

from gpu_host import ROOT

# Without their dependencies: those that the checks import are named here, or the host has them.
_WHEELS = """
    transformers huggingface-hub httpx2 httpcore2 truststore
    gguf platformdirs soundfile cffi pycparser soxr
    funasr kaldi-native-fbank kaldiio librosa omegaconf>=2.4 rapidfuzz
    nanobind scikit-build-core
""".split()  # noqa: SIM905


def _pip(*words: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", *words, "--quiet", "--no-deps"], check=True)


def prepare(kit: Path, python_version: str) -> None:
    """For a host with this machine's system and processor."""
    packages = kit / "packages"
    packages.mkdir(parents=True, exist_ok=True)
    for old in [
        *packages.glob("*.whl"),
        *packages.glob("*.tar.gz"),
    ]:  # two versions of one cannot be installed
        old.unlink()
    ggml = re.findall(r"ggml-python==[0-9.]+", (ROOT / "pyproject.toml").read_text())[0]
    _pip("download", "--dest", packages, "--no-binary", "ggml-python", ggml)
    _pip(
        *("download", "--dest", packages, "--only-binary", ":all:", "--python-version", python_version),
        *("--constraint", ROOT / "constraints.txt", *_WHEELS),
    )
    print(f"{kit} holds {sum(each.stat().st_size for each in packages.iterdir()) / 2**20:.1f} MiB.")


def ggml_package(kit: Path) -> Path | None:
    """A wheel that was compiled elsewhere, or else the source."""
    packages = kit / "packages"
    return next(iter([*packages.glob("ggml_python-*.whl"), *packages.glob("ggml_python-*.tar.gz")]), None)
