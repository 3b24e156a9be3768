import importlib
import json
import os
import struct
import sys
from types import SimpleNamespace

import gguf
import pytest
import torch
from command_line import parity, reported

from parity.cache import Cache
from parity.settings.job import Job
from parity.studies.bench.peers import PEERS, PyTorch
from parity.studies.bench.report import as_json, as_text
from parity.studies.bench.timing import Benchmark, Timing
from parity.studies.bench.work import Work
from parity.verdict.limits import distance

FRAIL = """
from parity.studies.bench.peers import Ours
class Frail(Ours):
    name = "frail"
    prepare = classmethod(lambda cls, work, store: ())
    def {}(self): raise RuntimeError("it broke")
"""


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["whisper", "sensevoice"])
def test_bench_runs_every_peer_on_the_same_work(arch, small_whisper):
    model = small_whisper if arch == "whisper" else "seeded"
    flags = ("--signal", "speech:20000", "--repeats", 2, "--threads", 1, "--profile")
    outcome = reported("bench", "--arch", arch, "--model", model, *flags)
    runtimes = {runtime["name"]: runtime for runtime in outcome.report["runtimes"]}
    general = ["ggml-parity", "pytorch", "onnxruntime", "openvino", "transcribe-cpp"]
    assert list(runtimes) == general + ["ctranslate2", "whisper-cpp"] * (arch == "whisper"), outcome.out
    for name, runtime in runtimes.items():
        departs = (arch, name) == ("sensevoice", "transcribe-cpp")
        if name == "whisper-cpp":
            assert runtime["error"] is None
        else:
            assert 0 < runtime["error"] < (1e-2 if departs else 2e-5)
        assert len(runtime["seconds"]) == 2 and runtime["peak_bytes"] > 0
    if arch == "whisper":  # 4 blocks of width 128 over 1,500 rows, after two convolutions
        blocks = 4 * (2 * 1500 * 12 * 128**2 + 4 * 1500**2 * 128)
        assert outcome.report["flops"] == pytest.approx(blocks + 6 * 128 * (3000 * 80 + 1500 * 128), rel=0.01)
    assert "measured peak" in outcome.out and "attention" in outcome.out


@pytest.mark.slow
def test_peers_are_timed_at_their_own_fast_settings_when_ours_is_quantized(small_whisper):
    flags = ("--type", "q8_0", "--repeats", 1, "--threads", 1)
    outcome = reported("bench", "--arch", "whisper", "--model", small_whisper, *flags)
    errors = {(each["name"], each["setting"]): each["error"] for each in outcome.report["runtimes"]}
    assert errors.pop(("whisper-cpp", "q8_0")) is None
    for name in ("onnxruntime", "openvino", "ctranslate2"):
        assert 1e-3 < errors[name, "int8"] < 0.3, outcome.out
    # Each error is against the checkpoint, so ours holds the rounding of its weights.
    assert errors["onnxruntime", "f32"] < 2e-5 < 1e-3 < errors["ggml-parity", "q8_0"]
    assert errors.keys() & {("openvino", "bf16"), ("openvino", "f32")}


@pytest.mark.parametrize(
    ("types", "wanted"),
    [
        (["f32"], ["f32", "f32", "f32", "f16", "f32"]),
        (["f32", "f16"], ["f32", "f32", "f32", "f16", "f16"]),
        (["f32", "bf16"], ["f32", "default", "f32", "f16", "bf16"]),
        (["f32", "f16", "q5_0"], ["f32 int8", "default int8", "int8", "q5_0", "q5_0"]),
    ],
)
def test_peers_get_the_settings_that_go_with_our_type(types, wanted):
    work = Work(None, SimpleNamespace(encoder_types=types), {"device": "cpu"}, None, None, 1)
    names = ("onnxruntime", "openvino", "ctranslate2", "whisper-cpp", "transcribe-cpp")
    assert [" ".join(PEERS[name].settings(work)) for name in names] == wanted


def test_a_benchmark_gives_our_best_time_over_each_peers():
    timings = [Timing("ours", "1", "f32", [3.0, 2.0]), Timing("theirs", "2", "f32", [8.0, 9.0])]
    found = json.loads(as_json(Benchmark({}, [], timings, flops=4e9, fma_peak=8)))
    assert [runtime["ratio"] for runtime in found["runtimes"]] == [1, 0.25]
    assert (found["gflops"], found["share_of_peak"]) == (2, 0.25)


def test_the_rival_is_the_fastest_peer_of_like_error():
    rows = [("ours", 2, 0.01), ("rough", 1, 0.04), ("silent", 1, None), ("like", 3, 0.02), ("exact", 4, 0)]
    timings = [Timing(name, "1", "int8", [seconds], error=error) for name, seconds, error in rows]
    assert "error is like at int8; ours takes 0.67x its time" in as_text(Benchmark({}, [], timings), False)


@pytest.mark.slow
def test_a_peer_that_hangs_is_ended(tmp_path, monkeypatch):
    (tmp_path / "slow_peer.py").write_text(
        FRAIL.format("time").replace('raise RuntimeError("it broke")', "__import__('time').sleep(600)")
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setitem(PEERS, "frail", importlib.import_module("slow_peer").Frail)
    flags = ("--signal", "speech:8000", "--repeats", 1, "--threads", 1, "--peers", "frail", "--timeout", 20)
    outcome = reported("bench", "--arch", "qwen3-asr", "--model", "seeded", *flags)
    assert [each["name"] for each in outcome.report["runtimes"]] == ["ggml-parity"]
    assert "frail did not run" in outcome.out and "--timeout" in outcome.out


@pytest.mark.slow
def test_bench_says_why_a_peer_did_not_run():
    flags = ("--signal", "speech:20000", "--repeats", 1, "--batch", 2, "--peers", "transcribe-cpp", "pytorch")
    outcome = reported("bench", "--arch", "qwen3-asr", "--model", "seeded", *flags)
    assert [runtime["error"] < 2e-5 for runtime in outcome.report["runtimes"]] == [True, True]
    assert "transcribe-cpp did not run at f32: it is timed on one recording only" in outcome.out


@pytest.mark.thinned("output")
@pytest.mark.parametrize("method", ["version", "output", "time", "peak_bytes"])
def test_a_peer_that_crashes_at_any_stage_loses_no_other_result(method, tmp_path, monkeypatch):
    (tmp_path / "frail_peer.py").write_text(FRAIL.format(method))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "frail_peer", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setitem(PEERS, "frail", importlib.import_module("frail_peer").Frail)
    flags = ("--signal", "speech:8000", "--repeats", 1, "--threads", 1, "--peers", "frail")
    outcome = reported("bench", "--arch", "qwen3-asr", "--model", "seeded", *flags)
    assert [(each["name"], len(each["seconds"])) for each in outcome.report["runtimes"]] == [
        ("ggml-parity", 1)
    ]
    assert "frail did not run" in outcome.out and "it broke" in outcome.out


@pytest.mark.parametrize("arch", ["sensevoice", "funasr-nano"])
def test_the_pytorch_peer_runs_funasr_in_half_precision(arch):
    job = Job.of({"arch": arch, "model": "seeded", "signal": ["speech:8000"]})
    with Cache() as store:
        reference = job.reference()
        (clip,) = job.clips(reference)
        peer = PyTorch(
            Work.of(reference, job.prepare_file(reference, store), {"device": "cpu", "threads": 1}, clip, 1)
        )
    full = peer.output()
    peer.move("cpu", torch.float16)
    assert 1e-5 < distance(peer.output(), full).tensor < 2e-2


def test_inspect_shows_a_gguf(gguf_of):
    out = parity("inspect", gguf_of("sensevoice", "q8_0")).out
    assert all(
        words in out for words in ("a GGUF of sensevoice", "stt.frontend.lfr_m", "ctc.head.weight", "q8_0")
    )


def test_inspect_recognises_other_runtimes_files_and_prints_their_text_as_text(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "llama.gguf", "llama")
    writer.add_block_count(2)
    writer.add_name("\x1b[2Jcleared")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    out = parity("inspect", tmp_path / "llama.gguf").out
    assert "a llama.cpp GGUF" in out and "\x1b" not in out and "cleared" in out

    (tmp_path / "tiny.bin").write_bytes(
        b"lmgg" + struct.pack("<11i", 51865, 1500, 384, 6, 4, 448, 384, 6, 4, 80, 1)
    )
    assert (
        "whisper.cpp's own format (width 384, 4 encoder blocks, 80 mel bins"
        in parity("inspect", tmp_path / "tiny.bin").out
    )
    (tmp_path / "notes.txt").write_text("hello")
    assert parity("inspect", tmp_path / "notes.txt").refused("notes.txt")
