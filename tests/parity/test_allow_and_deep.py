"""Known departures, and faults that are smaller than the engine's rounding."""

import numpy as np
import pytest
from command_line import SPEECH_ARCHITECTURES, TINY, edited, parity, reported
from port import MISTAKES, Mistake, Port
from port.mistakes.formulas import activation

import parity as api
from parity.inputs import signals

SIGNAL = "speech:24000"
MODEL = {"arch": "qwen3-asr", "model": "seeded", "signal": SIGNAL, "details": False}
FLAGS = ("--arch", "qwen3-asr", "--model", "seeded", "--signal", SIGNAL)
TANH = Mistake(MISTAKES["tanh-gelu"])


@pytest.fixture(scope="module")
def taps(gguf_of):
    port, samples = Port(gguf_of("qwen3-asr")), signals.make(SIGNAL, None)
    return lambda *mistakes, **how: port.taps(samples, *mistakes, **how)


def ids(report):
    rows = report.to_dict()["cases"][0]["tensors"]
    return list(dict.fromkeys(each for row in rows for each in row["cause_ids"]))


def test_a_departure_in_every_step_has_one_id_and_leaves_the_rest_sharp(taps):
    report = api.run(**MODEL, dump=taps(TANH))
    assert ids(report) == ["tanh-gelu"] and "--allow tanh-gelu" in str(report)
    report = api.run(**MODEL, dump=taps(TANH), allow="tanh-gelu")
    assert (
        report.passed
        and report.to_dict()["allowed"] == ["tanh-gelu"]
        and "no longer needed" not in str(report)
    )
    report = api.run(
        **MODEL, dump=taps(TANH, Mistake({"epsilon": 1e-12}, at="block_1_out")), allow="tanh-gelu"
    )
    assert (report.first_bad, ids(report)) == ("block_1_out", ["norm-epsilon=1e-12@block_1_out"])


def test_an_allowance_for_one_step_excuses_no_other(taps):
    first, second = (Mistake({"epsilon": 1e-12}, at=f"block_{n}_out") for n in (1, 2))
    allow = "norm-epsilon=1e-12@block_1_out"
    assert api.run(**MODEL, dump=taps(first), allow=allow).passed
    assert api.run(**MODEL, dump=taps(first, second), allow=allow, cause_budget=0).first_bad == "block_2_out"


def test_an_allowance_that_is_not_needed_is_warned_of(taps):
    report = api.run(**MODEL, dump=taps(), allow="tanh-gelu,rope-missing")
    assert report.passed and all(
        f"--allow {id} is no longer needed" in str(report) for id in ("tanh-gelu", "rope-missing")
    )


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("tan-gelu", "nearest is tanh-gelu"),
        ("norm-epsilon", "form of"),
        ("norm-epsilon=nan", "form of"),
        ("dither", "no known"),
    ],
)
def test_an_id_that_means_nothing_is_refused(taps, given, words):
    with pytest.raises(api.ParityError, match=words):
        api.run(**MODEL, dump=taps(), allow=given)


def test_dumps_and_goldens_carry_what_is_allowed(taps, tmp_path):
    np.savez(theirs := tmp_path / "taps.npz", **taps(TANH))
    assert (
        parity(
            "dump", *FLAGS, "--engine", "reference", "--allow", "tanh-gelu", "--out", tmp_path / "r"
        ).status
        == 0
    )
    outcome = reported("compare", tmp_path / "r", theirs, "--allow", "tanh-gelu")
    assert (outcome.status, outcome.report["allowed"]) == (0, ["tanh-gelu"])
    assert parity("compare", tmp_path / "r", theirs, "--allow", "quick-gelu").refused("parity dump")

    assert (
        parity("init", tmp_path / "parity.toml", *FLAGS, "--dump", theirs, "--allow", "tanh-gelu").status == 0
    )
    assert parity("freeze", tmp_path).status == 0
    assert "allowed: tanh-gelu" in (outcome := parity("gate", tmp_path)).out and outcome.status == 0
    (file := tmp_path / "parity.toml").write_text(file.read_text().replace("tanh-gelu", "quick-gelu"))
    assert parity("gate", tmp_path).refused("stale", "allow")


@pytest.mark.thinned("qwen3-asr")
@pytest.mark.parametrize("arch", SPEECH_ARCHITECTURES)
def test_transcribe_cpp_passes_with_its_departures_allowed_and_still_fails_on_a_scaled_matrix(
    arch, gguf_of, tmp_path
):
    sanm = "mel-triangles=Hz,norm-epsilon=1e-12"
    allow = {"qwen3-asr": "convolution-input-rounded=f16", "sensevoice": sanm, "funasr-nano": sanm}.get(arch)
    flags = MODEL | {
        "arch": arch,
        "engine": "transcribe-cpp",
        "precision": "f32",
        "allow": allow,
        "cause_budget": 0,
    }
    assert api.run(**flags, file=gguf_of(arch)).passed
    block, tap = ("encoders.1", "encoders_1_out") if allow == sanm else ("blocks.1", "block_1_out")
    scaled = edited(gguf_of(arch), tmp_path / "m.gguf", f"enc.{block}.ffn.fc2.weight", lambda w: w * 1.001)
    rows = api.run(**flags, file=scaled).to_dict()["cases"][0]["tensors"]
    (failed,) = (row for row in rows if row["status"] == "fail")
    assert tap in (failed["name"], *failed["covers"])  # it dumps only some of its blocks


@pytest.mark.slow
def test_a_model_run_wholly_in_bf16_is_told_its_precision_and_a_small_fault_is_not(taps):
    advice = "passes with --precision bf16"
    assert advice in str(api.run(**MODEL, dump=taps(rounding="bf16", stored=True)))
    noise = 1 + 2e-3 * np.random.default_rng(0).normal(size=taps()["proj_out"].shape)
    faulty = taps() | {"proj_out": np.float32(taps()["proj_out"] * noise)}
    assert api.run(**MODEL, dump=faulty, precision="bf16").passed
    assert "--precision" not in str(api.run(**MODEL, dump=faulty))


def test_a_changed_gelu_constant_is_not_blamed_on_an_epsilon_as_well(taps):
    def gelu(x):
        return x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.0447 * x**3)))

    report = api.run(**MODEL, dump=taps(Mistake(activation(gelu), at="block_1_out")))
    assert report.first_bad == "block_1_out" and "epsilon" not in (report.cause or "")


def test_deep_finds_a_fault_that_the_limits_pass_and_none_in_an_honest_engine(gguf_of, speech):
    file = gguf_of("qwen3-asr", "q8_0")
    flags = {"arch": "qwen3-asr", "model": "seeded", "file": file, "audio": speech[:80000], "precision": "q8"}
    honest, faulty = (
        Port(file).taps(speech[:80000], *mistakes, rounding="q8")
        for mistakes in ([], [Mistake(MISTAKES["unbiased-variance"], at=f"block_{n}_out") for n in range(4)])
    )
    assert api.run(**flags, dump=faulty, details=False, deep=False).passed
    assert api.run(**flags, dump=honest, details=False).passed
    report = api.run(**flags, dump=faulty, details=False, cause_budget=0)
    assert (report.passed, ids(report)) == (False, [f"unbiased-variance@block_{n}_out" for n in range(4)])


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "padding-visible", "unbiased-variance"])
def test_deep_on_whisper_tiny_at_q8(gguf_of, speech, fault):
    file = gguf_of("whisper", "q8_0", TINY)
    dump = Port(file).taps(speech, *[Mistake(MISTAKES[fault])] if fault else [], rounding="q8")
    report = api.run(arch="whisper", file=file, dump=dump, precision="q8", details=False)
    print(report)
    assert report.passed == (fault is None) and (fault is None or ids(report)[0].startswith(fault))
