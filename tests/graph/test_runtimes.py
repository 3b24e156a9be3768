"""Honest runs of other people's programs: llama.cpp on a second backend, and CrispASR."""

import shlex
import shutil
import subprocess
from importlib.util import find_spec

import pytest
from command_line import reported
from other_runtimes import PYTHON, needs

pytestmark = pytest.mark.slow

CRISPASR = (
    "import sys, crispasr, soundfile; samples = soundfile.read(sys.argv[2], dtype='float32')[0]; "
    "crispasr.Session(sys.argv[1], n_threads=1).transcribe(samples, language='en')"
)


def passed(*words):
    outcome = reported("run", "--signal", "speech:24000", "--no-details", *words)
    assert outcome.status == 0, outcome.out + outcome.err
    return outcome


@needs("llama-mtmd-cli")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("type", ["f16", "q4_0"])
def test_llama_cpp_passes_on_vulkan_and_its_inputs_are_found(type):
    listed = subprocess.run([shutil.which("llama-mtmd-cli"), "--list-devices"], capture_output=True)
    if b"Vulkan0" not in listed.stdout:
        pytest.skip("llama.cpp has no Vulkan device; scripts/vulkan-ci shows how to get a software one")
    outcome = passed(
        *("--engine", "llama-cpp", "--model", "seeded", "--type", type, "--threads", 1, "--decoder"),
        *("--allow", "frame-count=0,padding-not-trimmed"),
    )
    rows = [row for case in outcome.report["cases"] for row in case["tensors"]]
    assert {"mel_in", "dec_embed_out"} <= {row["name"] for row in rows if row["status"] == "pass"}
    assert "nodes on Vulkan0" in outcome.out and "nodes on CPU and Vulkan0" in outcome.out


@pytest.mark.skipif(not find_spec("crispasr"), reason="crispasr is not installed")
def test_crispasr_passes_on_a_whisper_cpp_file(small_whisper, whisper_cpp_file):
    outcome = passed(
        *("--file", whisper_cpp_file("q5_0"), "--model", small_whisper),
        *("--capture", f"{PYTHON} -c {shlex.quote(CRISPASR)} {{file}} {{audio}}"),
        *("--allow", "gelu-table,padding-visible=36"),
    )
    assert {row["status"] for row in outcome.rows.values()} == {"pass"} and "mel_in" in outcome.rows
