import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from command_line import (
    ARCHITECTURES,
    SPEECH_ARCHITECTURES,
    TINY,
    edited,
    parity,
    reported,
    seeded,
    wav,
    with_setting,
)

import parity as api
from parity.engines.child import Child
from parity.engines.ggml import Native


@pytest.mark.thinned(every=4)
@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--no-flash"],
        ["--type", "f16", "--kernels", "stock"],
        ["--type", "bf16", "--kernels", "stock", "--no-flash"],
    ],
    ids=" ".join,
)
def test_whisper_tiny_passes_on_its_published_weights(flags):
    outcome = reported("run", "--arch", "whisper", *flags)
    assert outcome.status == 0, outcome.out
    blocks = [f"block_{n}_out" for n in range(4)]
    assert list(outcome.rows) == [
        "mel_in",
        "conv1_out",
        "conv2_out",
        "pos_emb",
        "embed_out",
        *blocks,
        "final_out",
        "final_out (untapped)",
    ]
    assert all(f"\n{name} " in outcome.out for name in outcome.rows)
    assert "seeded" not in outcome.out
    if "--type" not in flags:
        assert outcome.rows["final_out"]["accumulated"] < 2e-5


@pytest.mark.slow
def test_one_scaled_matrix_fails_its_own_block_alone(gguf_of, tmp_path):
    name = "enc.blocks.2.ffn.fc1.weight"
    path = edited(gguf_of("whisper", model=TINY), tmp_path / "m.gguf", name, lambda w: w * 1.001)
    outcome = reported("run", "--arch", "whisper", "--gguf", path)
    assert (outcome.status, outcome.case["first_bad"], outcome.failing) == (1, "block_2_out", ["block_2_out"])
    assert outcome.case["cause"].startswith("the weight of fc1 is scaled by 1.001 (error ")
    assert [problem["name"] for problem in outcome.case["problems"]] == [name]
    assert "the first bad tap is block_2_out" in outcome.out.splitlines()[-1]
    assert "the weight of fc1 is scaled by 1.001, at " in outcome.out.splitlines()[-1]
    assert "worst at frame" in outcome.case["description"]


@pytest.mark.thinned(
    "tuned-f32-whisper",
    "stock-f16-qwen3-asr",
    "stock-q4_k-sensevoice",
    "tuned-bf16-funasr-nano",
    "tuned-q8_0-qwen3-embedding",
)
@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("weight_type", ["f32", "f16", "bf16", "q8_0", "q4_k"])
@pytest.mark.parametrize("kernels", ["tuned", "stock"])
def test_every_encoder_passes_at_every_type(arch, weight_type, kernels):
    details = arch != "whisper" and kernels == "tuned"
    outcome = seeded(arch, "--type", weight_type, "--kernels", kernels, *["--no-details"] * (not details))
    assert outcome.status == 0, outcome.out
    assert {row["status"] for row in outcome.rows.values()} == {"pass"}
    assert "seeded random weights" in outcome.out and "seeded" in outcome.report["notes"][0]
    stored_as = "f32" if arch in ("whisper", "sensevoice") else "bf16"  # the seeded checkpoint's own type
    assert ("weight rounding" in outcome.case["facts"]) == (details and weight_type not in ("f32", stored_as))
    if weight_type == "f32":
        assert outcome.report["facts"]["precision"].startswith("f32")


@pytest.mark.thinned("--no-flash-qwen3-asr")
@pytest.mark.parametrize("arch", SPEECH_ARCHITECTURES)
@pytest.mark.parametrize("flash", ["--flash", "--no-flash"])
def test_several_files_are_judged_singly_and_as_a_batch(arch, flash, speech, tmp_path):
    files = [f"--audio={wav(tmp_path / f'{seconds}.wav', speech, seconds)}" for seconds in (1, 4.37, 11)]
    outcome = seeded(arch, flash, "--kernels", "stock", *files)
    assert outcome.status == 0, outcome.out
    cases = outcome.report["cases"]
    assert ["in a batch of 3" in case["name"] for case in cases] == [False] * 3 + [True] * 3
    if flash == "--no-flash":
        assert {case["facts"]["against its single run"] for case in cases[3:]} == {"bit-identical"}


@pytest.mark.slow
@pytest.mark.parametrize("arch", SPEECH_ARCHITECTURES)
def test_very_short_and_long_clips_pass(arch, speech, tmp_path):
    assert seeded(arch, "--audio", wav(tmp_path / "short.wav", speech, 0.3)).status == 0
    outcome = seeded(arch, "--audio", wav(tmp_path / "long.wav", speech, 65))
    assert outcome.status == 0, outcome.out
    windows = [case["name"].partition(".wav")[2] for case in outcome.report["cases"]]
    assert windows == ([" [0-30 s]", " [30-60 s]", " [60-65 s]"] if arch == "whisper" else [""])


@pytest.mark.slow
def test_options_reach_both_sides_and_the_report():
    outcome = seeded("qwen3-asr", "--attention", "windowed")
    assert (outcome.status, outcome.report["facts"]["attention"]) == (0, "windowed")
    outcome = seeded("sensevoice", "--language", "yue", "--itn")
    assert (outcome.status, outcome.report["facts"]["language"], outcome.report["facts"]["itn"]) == (
        0,
        "yue",
        "true",
    )
    facts = outcome.case["facts"]
    assert facts["engine text"] == facts["upstream text"] != seeded("sensevoice").case["facts"]["engine text"]
    assert facts["CTC agreement"].startswith("100.0% of")


def test_a_wrong_decoder_weight_fails_although_every_tap_passes(gguf_of, tmp_path):
    name = "dec.blocks.0.ffn.down.weight"
    outcome = seeded(
        "qwen3-asr", "--gguf", edited(gguf_of("qwen3-asr"), tmp_path / "m.gguf", name, np.negative)
    )
    assert (outcome.status, outcome.failing, outcome.case["first_bad"]) == (1, [], None)
    assert name in outcome.case["description"] and name in outcome.out


@pytest.mark.slow
def test_edited_metadata_is_named_and_its_effect_explained(gguf_of, tmp_path):
    key = "stt.funasr_nano.adaptor.layer_norm_eps"
    outcome = seeded(
        "funasr-nano", "--gguf", with_setting(gguf_of("funasr-nano"), tmp_path / "m.gguf", key, 3e-4)
    )
    assert outcome.failing == ["adaptor.blocks.0.out", "adaptor.blocks.1.out"]
    assert outcome.case["cause"].startswith("LayerNorm epsilon is 0.0003, not 1e-12")
    assert outcome.case["problems"][0]["name"] == key


def test_a_precision_coarser_than_needed_is_pointed_out(tmp_path):
    flags = ("--arch", "qwen3-asr", "--model", "seeded", "--signal", "speech:9000")
    assert parity("dump", *flags, "--engine", "native", "--out", tmp_path / "taps").status == 0
    outcome = reported("run", *flags, "--dump", tmp_path / "taps", "--precision", "bf16")
    assert outcome.status == 0
    assert "would also pass at --precision f32" in outcome.out


def test_our_engine_on_the_cpu_is_judged_at_f32_with_an_f32_file():
    asked, plain = seeded("qwen3-asr", "--precision", "q8"), seeded("qwen3-asr")
    assert asked.rows == plain.rows
    assert asked.report["facts"]["would catch"] == plain.report["facts"]["would catch"]


@pytest.mark.slow
def test_rounding_that_is_not_allowed_fails_and_is_named():
    outcome = seeded("qwen3-asr", "--type", "bf16", "--kernels", "stock", "--precision", "f32")
    assert outcome.status == 1
    assert outcome.case["cause"].startswith("activations are rounded to bf16 before matrix products")


def judged(engine, **flags):
    return api.run(arch="qwen3-asr", model="seeded", engine=engine, **{"signal": "speech:9000"} | flags)


def test_where_nothing_can_be_captured_a_tap_that_our_engine_does_not_give_fails(monkeypatch):
    monkeypatch.setattr("parity.runs.run.can_capture", lambda: False)

    class Forgetful(Native):
        def run(self, sources, *, tapped=True):
            found = super().run(sources, tapped=tapped)
            found[0].tensors.pop("block_1_out", None)
            return found

    report = judged(Forgetful())
    assert (report.first_bad, report.to_dict()["cases"][0]["description"]) == (
        "block_1_out",
        "missing from the dump",
    )


def test_an_output_that_changes_when_untapped_fails():
    class Fused(Native):
        def run(self, sources, *, tapped=True):
            found = super().run(sources, tapped=tapped)
            found[0].tensors["proj_out"] *= 1 if tapped else 1.01
            return found

    report = judged(Fused())
    assert not report.passed and "the result depends on the choice of taps" in str(report)


def test_an_engine_that_dies_is_a_failure_and_the_next_input_is_still_judged():
    class Fragile(Native):
        def run(self, sources, *, tapped=True):
            if len(sources[0]) == 9000:
                Child(os.abort)
            return super().run(sources, tapped=tapped)

    first, second = judged(Fragile(), signal=["speech:9000", "speech:9100"]).to_dict()["cases"]
    assert (first["verdict"], second["verdict"]) == ("fail", "pass")
    assert "signal 6" in first["description"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device", "metal"], ["metal", "BACKEND"]),
        (["--language", "zh"], ["--language", "qwen3-asr"]),
        (["--text", "hello"], ["--text"]),
        (["--engine", "native", "--dump", "x"], ["--engine and --dump"]),
        (["--gguf", "absent.gguf"], ["absent.gguf"]),
        (["--gguf", "x.gguf", "--type", "f16"], ["--type"]),
        (["--engine", "onnxruntime"], ["does not run"]),
        (["--signal", "hum:3"], ["KIND:LENGTH"]),
        (["--command", ""], ["--command is empty"]),
        (["--no-flash", "--dump", "x"], ["--flash"]),
        (["--threads", "0"], ["--threads"]),
        (["--junit", "no/such/folder/r.xml"], ["no folder"]),
    ],
    ids=lambda value: value[0],
)
def test_what_cannot_be_judged_exits_2_with_one_message(flags, words):
    assert seeded("qwen3-asr", *flags).refused(*words)


def test_a_truncated_gguf_or_one_of_another_architecture_is_refused(gguf_of, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(gguf_of("qwen3-asr").read_bytes()[:-5000])
    assert seeded("qwen3-asr", "--gguf", cut).refused(cut, "truncated")
    assert seeded("qwen3-asr", "--gguf", gguf_of("whisper")).refused("--arch whisper")


def test_a_report_never_overwrites_an_input(speech, tmp_path):
    path = wav(tmp_path / "a.wav", speech)
    before = path.read_bytes()
    assert parity("run", "--arch", "whisper", "--audio", path, "--json", path).refused("overwritten")
    assert path.read_bytes() == before


def test_devices_lists_the_cpu_with_its_memory():
    outcome = parity("devices")
    assert outcome.status == 0
    assert float(next(line for line in outcome.out.splitlines() if line.startswith("CPU")).split()[3]) > 0


def script(name):
    return shutil.which(name, path=Path(sys.executable).parent)


@pytest.mark.thinned(every=3)
@pytest.mark.parametrize(
    "words", ["parity", "convert", "parity run", "parity selftest", "parity bench", "parity quant"]
)
def test_help_imports_neither_torch_nor_transformers(words):
    name, *rest = words.split()
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([script(name), *rest, "--help"], capture_output=True, text=True, env=environment)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "numpy" in imported
    assert not imported & {"torch", "transformers"}
