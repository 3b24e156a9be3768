import os

import numpy as np
import pytest
from gates import CASE, GOLDEN, scale_tensor, tensor_named

from parity.errors import ParityError
from parity.gates import freeze, golden


def test_freeze_does_not_bless_a_wrong_decoder(project):
    before, name = project.goldens(), tensor_named(project.folder / "model.gguf", "dec.", "norm")
    scale_tensor(project.folder / "model.gguf", name, 2)
    outcome = project.freeze()
    assert outcome.status == 1
    assert name in outcome.out
    assert project.goldens() == before


def test_the_reference_gives_the_same_bytes_again(project, computed):
    before = project.goldens()
    assert project.freeze("--again").out == "- asr: unchanged\n"
    assert (project.goldens(), computed) == (before, [40_000])


@pytest.mark.slow
def test_a_renamed_case_and_a_list_of_engines_compute_nothing_twice(project, computed):
    project.write(CASE | {"name": "new"})
    outcome = project.freeze()
    assert "started from asr.safetensors" in outcome.out and computed == []
    for text in (outcome.out, project.gate().out):
        assert f"no case uses {project.folder / GOLDEN}" in text
    project.write(CASE | {"audio": None, "signal": "speech:9000", "engine": ["native", "transcribe-cpp"]})
    assert (project.freeze().status, computed) == (0, [9000])
    assert project.gate("--case", "asr-native").status == 0


@pytest.mark.slow
def test_a_removed_input_is_warned_of_and_then_dropped(project, computed):
    before = project.goldens()
    project.write(CASE | {"signal": "speech:9000"})
    assert project.freeze().status == 0
    project.write(CASE)
    outcome = project.gate()
    assert outcome.status == 0 and "no longer in the case: speech:9000" in outcome.out
    assert "removed speech:9000" in project.freeze().out
    assert (project.goldens(), computed) == (before, [9000])


@pytest.mark.thinned("second")
@pytest.mark.parametrize("during", ["the second case", "the write"])
def test_an_interrupted_freeze_leaves_the_old_goldens_whole(project, monkeypatch, during):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    before, made = project.goldens(), freeze._frozen
    project.write(CASE | {"attention": "windowed"}, CASE | {"name": "second"})
    if during == "the write":
        monkeypatch.setattr(os, "fsync", interrupt)
    else:
        monkeypatch.setattr(
            freeze, "_frozen", lambda p, *more: (interrupt if p.entry.name == "second" else made)(p, *more)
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
    path.write_bytes(path.read_bytes().replace(rb"\"version\":3", rb"\"version\":4", 1))
    project.write(CASE, CASE | {"name": "new"})
    outcome = project.gate()
    assert outcome.status == 2
    for text in (outcome.err, (tmp_path / "summary.md").read_text()):
        assert "is a version 4 golden" in text
        assert "new.safetensors does not exist" in text


def test_a_report_cannot_overwrite_a_golden(project):
    before = project.goldens()
    assert project.gate("--html", str(project.folder / GOLDEN)).status == 2
    assert project.goldens() == before
