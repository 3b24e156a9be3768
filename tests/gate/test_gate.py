import contextlib
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from command_line import reported
from gates import CASE, COMMAND, GOLDEN, edit_engine, rewrite, scale_tensor, tensor_named
from junitparser import JUnitXml

from convert.formats.gguf_reader import GgufFile
from parity.cli import main
from parity.inputs import audio
from parity.verdict.precision import Declared, allowed, to_store


def test_a_given_gguf_is_gated_with_no_torch_no_checkpoint_and_no_hub(project, tmp_path):
    for name in ("torch", "transformers", "tokenizers", "huggingface_hub", "av", "matplotlib", "peft"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported ' + __name__)")
    text = {"name": "text", "arch": "qwen3-embedding", "model": "seeded", "gguf": "text.gguf", "text": "hi"}
    assert main(["convert", "qwen3-embedding", "seeded", str(project.folder / "text.gguf")]) == 0
    project.write(CASE, text)
    assert project.freeze("--case", "text").status == 0
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "GGML_PARITY_CACHE": str(tmp_path / "empty")}
    done = subprocess.run(
        [sys.executable, "-m", "parity", "gate", project.file],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "asr, text: these are seeded random weights" in done.stdout
    assert not (tmp_path / "empty").exists()


@pytest.mark.thinned(every=3)
@pytest.mark.parametrize("how", [{"threads": 1}, {"threads": 3}, {"flash": False}, {"kernels": "stock"}])
def test_goldens_hold_however_the_engine_is_run(project, how):
    project.write(CASE | how)
    assert project.gate().status == 0


def test_a_damaged_weight_turns_the_gate_red_at_its_tap(project):
    name = tensor_named(project.folder / "model.gguf", "enc.blocks.1.", "fc2.weight")
    scale_tensor(project.folder / "model.gguf", name, 1.01)
    outcome = project.gate()
    assert (outcome.status, outcome.case["first_bad"]) == (1, "block_1_out")
    assert list(outcome.problems) == [name]


def test_a_damaged_filterbank_is_seen_in_the_first_tap(project):
    scale_tensor(project.folder / "model.gguf", "frontend.mel_filterbank", 1.01, rows=7)
    assert project.gate().case["first_bad"] == "mel_in"


def test_what_the_encoder_never_reads_is_checked_by_hash(project):
    path = project.folder / "model.gguf"
    damaged, lost = tensor_named(path, "dec.", "norm"), tensor_named(path, "dec.", "ffn")
    tokens = GgufFile(path).metadata["tokenizer.ggml.tokens"]
    scale_tensor(path, damaged, 1.001, rows=0)
    rewrite(path, {"tokenizer.ggml.tokens": [tokens[1], tokens[0], *tokens[2:]], "stt.new": "x"}, drop=[lost])
    outcome = project.gate()
    assert (outcome.status, outcome.case["first_bad"]) == (1, None)
    assert set(outcome.problems) == {damaged, lost, "tokenizer.ggml.tokens", "stt.new"}


def test_a_missing_encoder_tensor_is_a_failure_and_not_a_usage_error(project):
    lost = tensor_named(project.folder / "model.gguf", "enc.blocks.1.")
    rewrite(project.folder / "model.gguf", drop=[lost])
    outcome = project.gate()
    assert (outcome.status, outcome.problems[lost]) == (1, "is missing")


def test_provenance_in_the_gguf_may_change(project):
    changes = {
        "ggml_parity.version": "9.9",
        "ggml_parity.source": "x",
        "general.name": "y",
        "general.url": "z",
    }
    rewrite(project.folder / "model.gguf", changes)
    assert project.gate().status == 0


def test_a_requantized_file_cannot_loosen_its_own_limits(project, gguf_of):
    shutil.copy(gguf_of("qwen3-asr", "q8_0"), project.folder / "model.gguf")
    project.write(CASE | {"kernels": "stock"})
    outcome = project.gate()
    assert outcome.status == 1
    assert outcome.case["first_bad"]
    assert max(row["limit"] or 0 for row in outcome.case["tensors"]) < 1e-4
    assert any("stored as q8_0, but frozen as f32" in message for message in outcome.problems.values())


@pytest.mark.slow
@pytest.mark.parametrize("weight_type", ["bf16", "q8_0"])
def test_one_golden_serves_kernels_that_round_differently(project, weight_type):
    case = CASE | {"gguf": None, "type": weight_type}
    project.write(case)
    assert project.freeze().status == 0
    for kernels in ("tuned", "stock"):
        project.write(case | {"kernels": kernels})
        outcome = project.gate()
        assert outcome.status == 0
    assert outcome.case["facts"]["precision"].startswith(weight_type.removesuffix("_0"))


@pytest.mark.parametrize(
    ("weights", "on_cpu", "declared", "judged"),
    [
        ("f32", True, "f16", "f32"),
        ("f32", False, "f16", "f16"),
        ("f32", False, "q8", "f16"),
        ("q8", True, "f32", "f32"),
        ("q8", False, None, "f32"),
    ],
)
def test_an_engine_is_judged_at_what_it_declares_up_to_what_was_frozen(weights, on_cpu, declared, judged):
    found, _ = allowed(None, Declared(declared, on_cpu), weights, frozen=True)
    assert found.name == judged
    assert found in to_store(None, [weights], any_device=True)


@pytest.mark.parametrize(
    "change",
    [
        {"arch": "whisper"},
        {"model": "seeded-full"},
        {"base": "seeded"},
        {"attention": "windowed"},
        {"precision": "q8"},
        {"gguf": None, "type": "q8_0"},
        {"audio": None},
        {"accept": {"tap": "mel_in", "reason": "later"}},
    ],
    ids=str,
)
def test_a_changed_setting_is_stale(project, change):
    project.write(CASE | change)
    outcome = project.gate()
    assert outcome.status == 2
    assert "stale: run parity freeze" in outcome.err


@pytest.mark.slow
def test_a_case_that_cannot_be_judged_hides_no_other_and_a_changed_file_leads(project):
    broken = shutil.copy(project.folder / "model.gguf", project.folder / "broken.gguf")
    scale_tensor(broken, tensor_named(broken, "enc.blocks.1.", "fc2.weight"), 1.01)
    for name in ("stale", "broken", "no-engine"):
        shutil.copy(project.folder / GOLDEN, project.folder / f"parity.goldens/{name}.safetensors")
    others = [
        CASE | {"name": "stale", "attention": "windowed"},
        CASE | {"name": "no-engine", "command": "./no {audio} {out}"},
    ]
    project.write(*others, CASE)
    outcome = project.gate()
    assert outcome.status == 2
    assert [each["verdict"] for each in outcome.report["cases"]] == ["inconclusive", "inconclusive", "pass"]

    project.write(*others, CASE | {"name": "broken", "gguf": "broken.gguf"})
    paths = {name: project.folder / f"report.{name}" for name in ("junit", "markdown", "html")}
    outcome = project.gate(*(f"--{name}={path}" for name, path in paths.items()))
    first, second, *_ = outcome.out.splitlines()
    assert (
        outcome.status == 1
        and first.startswith("FAIL: broken: the model file has changed")
        and "freeze" in first
    )
    assert all("to find the cause" in path.read_text() for path in paths.values())
    (suite,) = JUnitXml.fromfile(str(paths["junit"]))
    assert (suite.errors, suite.failures) == (2, 1) and suite.time >= list(suite)[-1].time > 0
    cd, folder, _, program, *words = shlex.split(second.removeprefix("to find the cause: "))
    with contextlib.chdir(folder):
        found = reported(*words, "--cause-budget", "0")
    assert (cd, program, found.case["first_bad"]) == ("cd", "parity", "block_1_out")


def test_a_green_gate_says_how_near_each_case_is_to_its_limit(project):
    outcome = project.gate()
    share = outcome.case["share_of_limit"]
    assert max(row["error"] / row["limit"] for row in outcome.case["tensors"][:-1]) <= share < 1
    assert f"pass  asr: at most {share:.2f}x its limit, at " in outcome.out


def test_audio_is_stale_when_one_sample_changes_and_not_when_its_container_does(project):
    samples, rate = soundfile.read(project.folder / "a.wav", dtype="int16")
    soundfile.write(project.folder / "b.flac", samples, rate)
    project.write(CASE | {"audio": "b.flac"})
    assert project.gate().status == 0
    samples[-1] += 1
    soundfile.write(project.folder / "b.flac", samples, rate)
    outcome = project.gate()
    assert outcome.status == 2
    assert "b.flac has changed" in outcome.err


@pytest.mark.slow
def test_a_changed_local_checkpoint_or_text_is_stale(project, checkpoint):
    local = shutil.copytree(checkpoint("qwen3-embedding").weight_files[0].parent, project.folder / "tuned")
    case = {"name": "text", "arch": "qwen3-embedding", "model": "tuned", "text": ["one", "two words"]}
    project.write(case)
    assert (project.freeze().status, project.gate().status) == (0, 0)
    project.write(case | {"text": ["one", "two wards"]})
    assert [each["verdict"] for each in project.gate().report["cases"]] == ["pass", "inconclusive"]
    project.write(case | {"text": ["two words", "one"]})
    assert project.gate().status == 0
    project.write(case)
    with (local / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    assert "the checkpoint tuned has changed" in project.gate().err


@pytest.mark.slow
def test_each_window_of_long_audio_is_judged(project, speech):
    soundfile.write(project.folder / "long.wav", np.tile(speech, 4)[:500_000], 16_000)
    project.write({"name": "w", "arch": "whisper", "model": "seeded", "audio": ["long.wav"]})
    assert project.freeze().status == 0
    outcome = project.gate()
    assert outcome.status == 0
    assert [case["name"] for case in outcome.report["cases"]][:2] == [
        "w: long.wav [0-30 s]",
        "w: long.wav [30-31.25 s]",
    ]


@pytest.mark.parametrize(
    ("statement", "first_bad", "description"),
    [
        ("taps['block_1_out'][9] *= 1.001", "block_1_out", "worst in frame 9"),
        ("taps['block_1_out'][:, 40] *= 1.001", "block_1_out", "channel 40"),
        ("taps['ln_post_out'][3, 4] = float('nan')", "ln_post_out", "1 NaN"),
        ("taps['proj_out'] = taps['proj_out'][:-1]", "proj_out", "shape is"),
        ("del taps['proj_out']", "proj_out", "missing"),
        ("os.abort()", None, "was killed"),
    ],
)
def test_a_users_engine_fails_where_it_is_wrong(project, statement, first_bad, description):
    project.write(CASE | {"command": COMMAND})
    edit_engine(project, statement)
    outcome = project.gate()
    assert (outcome.status, outcome.case["first_bad"]) == (1, first_bad)
    assert description in outcome.case["description"]


def test_a_dump_made_earlier_is_gated(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    flags = ["--arch", "qwen3-asr", "--engine", "native", "--gguf", "model.gguf", "--out", "taps.safetensors"]
    project.write(CASE | {"dump": "taps.safetensors"})
    assert main(["dump", *flags, "--audio", "a.wav"]) == 0
    assert project.gate().status == 0
    assert main(["dump", *flags]) == 0
    assert project.gate().status == 2


@pytest.mark.slow
def test_the_same_file_decoded_to_other_last_bits_is_judged_and_not_stale(project, monkeypatch):
    decode = audio.decode
    monkeypatch.setattr(audio, "decode", lambda path: decode(path) + np.float32(1e-12))
    assert project.gate().status == 0
    monkeypatch.setattr(audio, "decode", lambda path: decode(path) * np.float32(1.01))
    assert project.gate().case["first_bad"] == "mel_in"
