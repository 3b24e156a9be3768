"""A static ggml for Linux or for Windows, from the source that tests/native/test_newer_ggml.py unpacks."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE = Path(os.environ.get("GGML_SOURCE") or ROOT / "build/ggml-1.0.0/source/ggml")
PREFIXES = {"Linux": "", "Windows": "x86_64-w64-mingw32-"}
_PROJECT = "cmake_minimum_required(VERSION 3.21)\nproject(static C CXX)\nadd_subdirectory({} ggml)\n"


def compilers(system):
    """MinGW has std::thread only in its POSIX flavour."""
    return [f"{PREFIXES[system]}{name}{'-posix' * (system == 'Windows')}" for name in ("gcc", "g++")]


def libraries(system):
    cc, cxx = compilers(system)
    if not (SOURCE.is_dir() and shutil.which(cxx) and shutil.which("cmake")):
        pytest.skip(f"it needs {cxx}, cmake, and ggml's source in $GGML_SOURCE")
    folder = ROOT / "build/static-ggml" / system
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "CMakeLists.txt").write_text(_PROJECT.format(SOURCE))
    settings = {"CMAKE_SYSTEM_NAME": system, "CMAKE_SYSTEM_PROCESSOR": "x86_64", "BUILD_SHARED_LIBS": "OFF"}
    settings |= {"CMAKE_C_COMPILER": cc, "CMAKE_CXX_COMPILER": cxx, "CMAKE_BUILD_TYPE": "None"}
    settings |= {"GGML_OPENMP": "OFF", "GGML_NATIVE": "OFF", "GGML_LLAMAFILE": "OFF"}
    settings |= {"CMAKE_C_FLAGS": "-D_WIN32_WINNT=0x0601"}  # MinGW 12 lacks what ggml uses of later versions
    words = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", folder, "-B", folder / "out", *words], check=True)
    subprocess.run(["cmake", "--build", folder / "out", "--target", "ggml-cpu"], check=True)
    return [next(folder.rglob(f"*ggml-{part}.a")) for part in ("cpu", "base")]
