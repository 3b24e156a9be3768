import os

import numpy as np
import pytest
from gates import CASE, COMMAND, GOLDEN, edit_engine, scale_tensor, tensor_named

from parity.errors import ParityError
from parity.gates import freeze, golden


def test_an_accepted_deviation_passes_with_its_reason_and_later_taps_stay_guarded(project):
    deviation = "taps['ln_post_out'] *= 1.01; taps['proj_out'] *= 1.01"
    edit_engine(project, deviation)
    project.write(CASE | {"command": COMMAND, "accept": {"tap": "ln_post_out", "reason": "a known gain"}})
    assert project.freeze().status == 0
    outcome = project.gate()
    assert outcome.status == 0
    assert "accepted from ln_post_out on: a known gain" in outcome.out
    for tap in ("block_0_out", "proj_out"):
        edit_engine(project, f"{deviation}; taps['{tap}'][5] *= 1.001")
        assert project.gate().case["first_bad"] == tap


@pytest.mark.parametrize(
    ("tap", "statement", "message"),
    [("block_99_out", "", "is no tap"), ("ln_post_out", "taps['proj_out'][0] = float('inf')", "Inf")],
)
def test_some_deviations_cannot_be_accepted(project, tap, statement, message):
    edit_engine(project, statement)
    project.write(CASE | {"command": COMMAND, "accept": {"tap": tap, "reason": "why"}})
    outcome = project.freeze()
    assert outcome.status == 2
    assert message in outcome.err


def test_freeze_does_not_bless_a_wrong_decoder(project):
    before, name = project.goldens(), tensor_named(project.folder / "model.gguf", "dec.", "norm")
    scale_tensor(project.folder / "model.gguf", name, 2)
    outcome = project.freeze()
    assert outcome.status == 1
    assert name in outcome.out
    assert project.goldens() == before


def test_freezing_again_writes_the_same_bytes(project):
    before = project.goldens()
    assert project.freeze().status == 0
    assert project.goldens() == before


@pytest.mark.parametrize("during", ["the second case", "the write"])
def test_an_interrupted_freeze_leaves_the_old_goldens_whole(project, monkeypatch, during):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    before, made = project.goldens(), freeze._golden
    project.write(CASE | {"attention": "windowed"}, CASE | {"name": "second"})
    if during == "the write":
        monkeypatch.setattr(os, "fsync", interrupt)
    else:
        monkeypatch.setattr(
            freeze, "_golden", lambda p, s: (interrupt if p.entry.name == "second" else made)(p, s)
        )
    assert project.freeze().status == 130
    assert project.goldens() == before


def test_no_cut_and_no_changed_byte_of_a_golden_goes_unnoticed(project):
    path = project.folder / GOLDEN
    data = path.read_bytes()
    for at in [*range(0, 200, 3), *np.linspace(200, len(data) - 1, 60, dtype=int)]:
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ParityError, match=r"asr\.safetensors .*(truncated|edited|version 3)"):
                golden.read(path)


def test_a_newer_or_absent_golden_exits_2_and_says_so_in_the_job_summary(project, monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    path = project.folder / GOLDEN
    path.write_bytes(path.read_bytes().replace(rb"\"version\":2", rb"\"version\":3", 1))
    project.write(CASE, CASE | {"name": "new"})
    outcome = project.gate()
    assert outcome.status == 2
    for text in (outcome.err, (tmp_path / "summary.md").read_text()):
        assert "is a version 3 golden" in text
        assert "new.safetensors does not exist" in text


def test_a_report_cannot_overwrite_a_golden(project):
    before = project.goldens()
    assert project.gate("--html", str(project.folder / GOLDEN)).status == 2
    assert project.goldens() == before
