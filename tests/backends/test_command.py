"""`parity kernels`, and what `parity run` has of it."""

import json
import subprocess
import sys

import pytest
from command_line import parity, reported, seeded
from other_runtimes import needs

from parity import ParityError, kernels


def test_a_failure_leads_with_its_node(model):
    outcome = reported("kernels", "--capture", model.faulty("stride-of-first-source", "rope"))
    (verdict, first, *_), (finding,) = outcome.out.split("\n\n"), outcome.report["findings"]
    assert verdict == "FAIL: a kernel is wrong"
    assert (outcome.status, outcome.report["verdict"]) == (1, "fail")
    for words in (
        "1. ROPE(",
        "on CPU, built at program.c:",
        "and the limit is",
        "ne [32, 4, 70, 1] with nb [4, 128, 1024",
    ):
        assert words in first
    assert finding["op"] == "ROPE" and finding["error"] > finding["limit"] > 0
    assert outcome.out.splitlines()[-1] == outcome.report["summary"]


def test_a_library_that_the_command_preloads_is_loaded_beside_ours(model, tmp_path):
    command = f"env LD_PRELOAD={model.folder}/faulty.so FAULT=stride-of-first-source FAULT_AT=rope {model.command()}"
    assert parity("record", "--capture", command, "-o", tmp_path / "run").status == 0
    for subject in (("--capture", command), (tmp_path / "run", "--file", model.weights("f16"))):
        assert reported("kernels", *subject).report["findings"][0]["op"] == "ROPE"


def test_an_overflow_of_f16_on_a_cpu_that_promises_f32_is_a_wrong_kernel(model):
    (finding, *_) = kernels(capture=model.faulty("f16-overflow", "loud")).to_dict()["findings"]
    assert finding["error"] is None and "infinite" in finding["description"]


def test_a_program_can_be_ended_early(model):
    assert kernels(capture=model.command("f16", 10**9), graphs=2).to_dict()["graphs"] == {
        "run": 2,
        "checked": 2,
    }


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ((), "nothing to check"),
        (("--capture", "true"), "no ggml graph"),
        (("--capture", "no-such-program"), "cannot start no-such-program"),
        (("--capture", "x {file}"), "whole command"),
        (("--capture", "x", "--device", "cpu"), "--device does not apply"),
        (("--capture", "x", "--audio", "a.wav"), "--audio does not apply"),
        (("--capture", "x", "--graphs", 0), "--graphs is 0"),
        (("--capture", "x", "--bad-node", "no/folder"), "there is no folder no"),
        (("--file", "absent.gguf"), "absent.gguf"),
        (("absent",), "absent is not a file"),
        (("absent", "--capture", "x"), "--capture does not apply"),
    ],
)
def test_bad_input_is_refused(words, said):
    assert parity("kernels", *words).refused(said)


def test_the_api_names_its_keywords():
    with pytest.raises(ParityError, match="nearest valid key is 'capture'"):
        kernels(captur="x")


@pytest.mark.thinned("qwen3-embedding")
@pytest.mark.parametrize("arch", ["qwen3-embedding", "sensevoice"])
def test_our_engine_is_checked_with_no_torch(gguf_of, tmp_path, arch):
    heavy = (
        "sys.modules.update(dict.fromkeys(['torch', 'transformers', 'av', 'matplotlib', 'huggingface_hub']))"
    )
    code = f"import sys; {heavy}; from parity.cli import main; sys.exit(main())"
    words = ["kernels", "--file", gguf_of(arch, "q4_0"), "--threads", "1", "--json", tmp_path / "report"]
    done = subprocess.run([sys.executable, "-P", "-c", code, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((tmp_path / "report").read_text())["operations"]["product"]["nodes"] > 10


@pytest.mark.parametrize("package", ["parity", "convert"])
def test_on_windows_one_line_says_to_use_wsl(package):
    """NumPy and others choose their code by the platform, so they are loaded first."""
    code = (
        "import asyncio, filelock, gguf, os, platformdirs, runpy, signal, subprocess, sys, tqdm, uuid, yaml; "
        "sys.modules.update(fcntl=None, resource=None); del signal.SIGHUP, signal.SIGKILL, os.sched_getaffinity; "
        f"sys.platform = 'win32'; runpy.run_module('{package}', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-P", "-c", code, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and "WSL" in done.stderr


@pytest.mark.slow
@needs("llama-mtmd-cli")
def test_a_preset_that_fell_back_to_the_cpu_does_not_pass_for_the_device():
    outcome = seeded("qwen3-asr", "--engine", "llama-cpp", "--signal", "speech:16000", "--device", "metal")
    assert outcome.refused("llama-mtmd-cli ran on", "CPU", "not on metal")


@pytest.mark.slow
def test_transcribe_cpp_lists_its_devices(gguf_of):
    outcome = parity(
        "kernels", "--file", gguf_of("sensevoice"), "--engine", "transcribe-cpp", "--device", "abacus"
    )
    assert outcome.refused("no device abacus", "CPU")
