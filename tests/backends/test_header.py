"""The recorder where nothing can be preloaded: in a static program, on Windows, and on macOS."""

import importlib.util
import os
import shutil
import struct
import subprocess
import sys

import pytest
from backends.small_model import HERE, SITE, STRICT
from backends.static_ggml import SOURCE, compilers, libraries

import parity


def both_passes(words, folder, **environment):
    for number in "12":
        own = {
            "GGML_PARITY_RECORD": "r",
            "GGML_PARITY_RECORD_PASS": number,
            "GGML_PARITY_RECORD_MODEL": "weights",
        }
        subprocess.run(words, cwd=folder, env=os.environ | environment | own, check=True)
    return parity.kernels(recording=folder / "r").to_dict()


def test_a_program_records_itself_only_when_asked(model, tmp_path):
    subprocess.run(
        [*model.build, "-DRECORDED", "-std=c11", "-pedantic", "-o", tmp_path / "program"], check=True
    )
    subprocess.run(words := ["./program", "weights", "q4_0"], cwd=tmp_path, check=True)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["program", "weights"]
    assert both_passes(words, tmp_path)["nodes"] == {"checked": 30, "unchecked": 0}


def test_it_compiles_as_cpp():
    words = ["g++", "-std=c++11", "-fsyntax-only", *STRICT, f"-I{SITE}/include", "-x", "c++", "-"]
    done = subprocess.run(words, input='#include "ggml_parity_record.h"', text=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("system", ["Linux", "Windows"])
def test_a_static_program_is_judged_here(system, tmp_path):
    runner = ["wine"] * (system == "Windows")
    if runner and not shutil.which("wine"):
        pytest.skip("it needs Wine")
    (cc, cxx), archives = compilers(system), libraries(system)
    source = [*STRICT, f"-I{SOURCE}/include", "-DRECORDED", "-c", HERE / "program.c"]
    subprocess.run([cc, *source], cwd=tmp_path, check=True)
    subprocess.run(
        [cxx, "-static", "program.o", *archives, "-pthread", "-o", "program.exe"], cwd=tmp_path, check=True
    )
    wine = {"WINEPREFIX": str(tmp_path / "wine"), "WINEDEBUG": "-all"}
    subprocess.run(
        [*runner, "./program.exe", "weights", "q4_0"], cwd=tmp_path, env=os.environ | wine, check=True
    )
    for way in ([], ["2", "scheduler"]):
        report = both_passes([*runner, "./program.exe", "weights", "q4_0", *way], tmp_path, **wine)
        assert (report["verdict"], report["nodes"]["checked"]) == ("pass", 60 if way else 30)
        assert (tmp_path / "weights").read_bytes()[-4096:] not in (tmp_path / "r").read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="pip install ziglang")
def test_the_library_for_macos_links_and_interposes_six_functions(tmp_path):
    words = [
        "cc",
        "-target",
        "aarch64-macos",
        "-shared",
        "-undefined",
        "dynamic_lookup",
        *STRICT,
        f"-I{SITE}/include",
    ]
    source = HERE.parents[1] / "native/src/record/record.c"
    subprocess.run(
        [sys.executable, "-m", "ziglang", *words, source, "-o", tmp_path / "record.so"], check=True
    )
    data = (tmp_path / "record.so").read_bytes()
    assert struct.unpack_from("<2I", data) == (0xFEEDFACF, 0x0100000C)  # Mach-O, for arm64
    assert struct.unpack_from("<Q", data, data.index(b"__interpose\0") + 40) == (
        6 * 16,
    )  # the section's size
