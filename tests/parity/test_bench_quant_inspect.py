import json
import struct

import gguf
import pytest
from command_line import parity, reported, seeded, wav

from convert.formats.gguf_reader import GgufFile
from parity.bench.report import as_json
from parity.bench.timing import Benchmark, Timing
from parity.quant.search import Choice, ladder


@pytest.mark.parametrize("arch", ["whisper", "sensevoice"])
def test_bench_runs_every_peer_on_the_same_work(arch):
    flags = ("--signal", "speech:20000", "--repeats", 2, "--threads", 1, "--profile")
    outcome = reported("bench", "--arch", arch, "--model", "seeded", *flags)
    runtimes = {runtime["name"]: runtime for runtime in outcome.report["runtimes"]}
    assert list(runtimes) == ["ggml-parity", "pytorch", "onnxruntime", "openvino", "transcribe-cpp"], (
        outcome.out
    )
    for name, runtime in runtimes.items():
        departs = (arch, name) == ("sensevoice", "transcribe-cpp")
        assert 0 < runtime["error"] < (1e-2 if departs else 2e-5)
        assert len(runtime["seconds"]) == 2 and runtime["peak_bytes"] > 0
    if arch == "whisper":  # 4 blocks of width 128 over 1,500 rows, after two convolutions
        blocks = 4 * (2 * 1500 * 12 * 128**2 + 4 * 1500**2 * 128)
        assert outcome.report["flops"] == pytest.approx(blocks + 6 * 128 * (3000 * 80 + 1500 * 128), rel=0.01)
    assert "FMA peak" in outcome.out and "attention" in outcome.out


def test_a_benchmark_gives_our_best_time_over_each_peers():
    timings = [Timing("ours", "1", [3.0, 2.0]), Timing("theirs", "2", [8.0, 9.0])]
    found = json.loads(as_json(Benchmark({}, [], timings, flops=4e9, fma_peak=8)))
    assert [runtime["ratio"] for runtime in found["runtimes"]] == [1, 0.25]
    assert (found["gflops"], found["share_of_peak"]) == (2, 0.25)


def test_bench_says_why_a_peer_did_not_run():
    flags = ("--signal", "speech:20000", "--repeats", 1, "--batch", 2, "--peers", "transcribe-cpp", "pytorch")
    outcome = reported("bench", "--arch", "qwen3-asr", "--model", "seeded", *flags)
    assert [runtime["error"] < 2e-5 for runtime in outcome.report["runtimes"]] == [True, True]
    assert "transcribe-cpp did not run: it is timed on one recording only" in outcome.out


def test_the_ladder_spends_each_byte_where_it_removes_the_most_harm():
    options = {
        "sensitive": [Choice("small", 1, 100), Choice("wasteful", 3, 90), Choice("large", 2, 1)],
        "robust": [Choice("small", 1, 2), Choice("large", 2, 1)],
    }
    assert [tuple(rung.values()) for rung in ladder(options)[:3]] == [
        ("small", "small"),
        ("large", "small"),
        ("large", "large"),
    ]


def test_quant_measures_types_and_writes_a_recipe_that_converts_and_passes(tmp_path, speech):
    recipe, plot, out = tmp_path / "recipe.json", tmp_path / "curve.svg", tmp_path / "mixed.gguf"
    flags = ("--types", "f16", "q8_0", "q4_0", "--max-error", 0.05, "--recipe", recipe, "--plot", plot)
    outcome = reported("quant", "--arch", "sensevoice", "--model", "seeded", *flags)
    assert outcome.status == 0, outcome.out
    f16, q8, q4 = outcome.report["types"]
    assert (
        f16["error"] < q8["error"] < q4["error"] and f16["file_bytes"] > q8["file_bytes"] > q4["file_bytes"]
    )
    assert 1 >= f16["agreement"] > q4["agreement"]
    damage = list(outcome.report["damage"].values())
    assert damage == sorted(damage, reverse=True) and damage[0] > damage[-1] > 0
    chosen = outcome.report["search"]["chosen"]
    assert chosen["error"] != chosen["check_error"] <= 0.05 and chosen["encoder_bytes"] < q8["encoder_bytes"]
    assert "<svg" in plot.read_text() and "seeded" in outcome.out

    assert parity("convert", "sensevoice", "seeded", out, "--recipe", recipe).status == 0
    assert out.stat().st_size == chosen["file_bytes"]
    assert all(
        GgufFile(out).tensors[name].type == kept
        for name, kept in json.loads(recipe.read_text())["keep"].items()
    )
    assert seeded("sensevoice", "--gguf", out).status == 0


def test_quant_writes_no_recipe_that_fails_on_unseen_audio(tmp_path, speech, monkeypatch):
    monkeypatch.setattr("parity.quant.search.MARGIN", 1000)
    flags = ("--types", "q8_0", "--max-error", 1e-3, "--recipe", tmp_path / "r.json")
    outcome = parity("quant", "--arch", "qwen3-asr", "--model", "seeded", *flags)
    assert outcome.status == 1 and "does NOT hold" in outcome.out
    assert not (tmp_path / "r.json").exists()


def test_quant_refuses_to_check_on_the_audio_that_it_searched(tmp_path, speech):
    first, second = (wav(tmp_path / name, speech) for name in ("a.wav", "b.wav"))
    flags = ("--audio", first, "--check-audio", second, "--max-error", 0.1, "--recipe", tmp_path / "r.json")
    assert parity("quant", "--arch", "qwen3-asr", "--model", "seeded", *flags).refused("different recording")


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
