"""Nothing loosens a limit but the rounding of that very step."""

import numpy as np
import pytest
from command_line import parity as command
from command_line import reported, seeded
from known_faults import audio_for, mistake
from port import Port

import convert
import parity
from parity.inputs import signals

TEXT = ("qwen3-embedding", "--signal", "tokens:24")


def limits(report):
    return {row["name"]: row["limit"] for row in report["cases"][0]["tensors"]}


def test_one_quantized_matrix_loosens_no_other_block(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("parity.runs.run.can_capture", lambda: False)  # so it is judged by its real taps
    file = tmp_path / "model.gguf"
    convert.convert(
        "qwen3-embedding", checkpoint("qwen3-embedding"), file, type="f32", keep=["blk.3.ffn_up.weight=q8_0"]
    )
    (tmp_path / "parity.toml").write_text('[[case]]\nname = "a"\nfile = "model.gguf"\nsignal = "tokens:24"')
    assert command("freeze", tmp_path).status == 0
    for outcome in (seeded(*TEXT, "--file", file), reported("gate", tmp_path)):
        found = limits(outcome.report)
        assert outcome.status == 0 and found["block_2_out"] < 2e-5 and found["block_3_out"] > 1e-3


def test_a_tap_gets_room_for_16_bits_only_if_it_has_such_values(gguf_of):
    file, samples = gguf_of("qwen3-asr", "q8_0"), audio_for("window-symmetry")
    flags = {"file": file, "audio": samples, "precision": "q8", "cause_budget": 0, "deep": False}
    port = Port(file)
    assert (
        parity.run(dump=port.taps(samples, mistake("window-symmetry"), rounding="q8"), **flags).first_bad
        == "mel_in"
    )
    wide, narrow = (
        parity.run(dump=port.taps(samples, rounding="q8", stored=each), **flags) for each in (False, True)
    )
    assert (
        wide
        and narrow
        and limits(wide.to_dict())["mel_in"] < 1e-4 < 1e-3 < limits(narrow.to_dict())["mel_in"]
    )


@pytest.mark.slow
def test_deep_is_the_default_where_the_engine_rounds(monkeypatch):
    monkeypatch.setattr("parity.runs.run.can_capture", lambda: False)  # in a graph nothing rounds

    def searched(*flags):
        return "--deep could have seen" in str(seeded(*TEXT, *flags).case["notes"])

    assert [
        searched("--type=q8_0"),
        searched("--type=q8_0", "--no-deep"),
        searched(),
        searched("--deep"),
    ] == [
        True,
        False,
        False,
        True,
    ]


@pytest.fixture(scope="module")
def judged(gguf_of):
    file, samples = gguf_of("qwen3-asr"), audio_for("tanh-gelu")

    def judged(*ids, **flags):
        return parity.run(
            file=file, audio=samples, dump=Port(file).taps(samples, *map(mistake, ids)), **flags
        )

    return judged


def cause_ids(report):
    return [id for row in report.to_dict()["cases"][0]["tensors"] for id in row["cause_ids"]]


def test_an_allowed_rounding_widens_limits_and_the_last_line_says_how_far(judged):
    report = judged("gelu-table", allow=cause_ids(judged("gelu-table")))
    assert report and "the rounding that is allowed makes limits up to" in str(report).splitlines()[-1]


@pytest.mark.slow
def test_any_other_allowance_widens_none(gguf_of):
    """Scores that are not scaled make attention far more sensitive to rounding."""
    file, ids = gguf_of("qwen3-embedding"), signals.make("tokens:40", lambda: 298)
    flags = {"file": file, "signal": "tokens:40", "details": False}
    taps = Port(file).taps(ids, mistake("attention-scale-missing"))
    failing = parity.run(dump=taps, **flags)
    report = parity.run(dump=taps, allow=cause_ids(failing), **flags)
    assert report and str(report).endswith(f"PASS: parity holds; allowed: {', '.join(cause_ids(failing))}")
    assert all(np.array(list(limits(report.to_dict()).values())) <= list(limits(failing.to_dict()).values()))


def test_no_coarser_precision_is_advised_under_a_confirmed_cause(judged):
    report = judged("gelu-table")
    assert report.cause and "--precision" not in str(report).partition("FAIL")[2]
