import shutil

import pytest
from gates import CASE

from parity.gates.needs import requirements
from parity.transcripts.upstream import UpstreamTexts


@pytest.mark.slow
def test_a_gate_holds_transcripts_to_upstreams_frozen_texts(project, gguf_of, monkeypatch):
    shutil.copy(gguf_of("sensevoice", "q4_0"), project.folder / "model.gguf")
    case = CASE | {"arch": "sensevoice", "threads": 1}
    project.write(case)
    assert project.freeze().status == 0
    plain = project.goldens()
    project.write(case | {"max_wer": 0.9})
    assert (stale := project.gate()).status == 2 and "max_wer has been added" in stale.out
    assert "upstream's texts" in project.freeze().out and "unchanged" in project.freeze().out

    monkeypatch.setattr(UpstreamTexts, "heard", None)
    assert (green := project.gate()).status == 0 and "word error rate" in green.out
    project.write(case | {"max_wer": 0.01})
    red = project.gate()
    assert red.status == 1 and [each["verdict"] for each in red.report["cases"]] == ["pass", "fail"]
    assert "over 1.00%" in red.problems["max_wer"] and "parity transcripts" in red.out
    assert any(each.startswith("transcribe-cpp") for each in requirements(str(project.file)))

    project.write(case)
    assert project.freeze().status == 0 and project.goldens() == plain


@pytest.mark.slow
def test_a_golden_in_pieces_is_judged_in_pieces_until_it_is_frozen_again(project, gguf_of):
    shutil.copy(gguf_of("sensevoice"), project.folder / "model.gguf")
    (project.folder / "true.tsv").write_text("a.wav\thello\n")
    case = CASE | {
        "arch": "sensevoice",
        "threads": 1,
        "max_wer": 1,
        "references": "true.tsv",
        "language": "en",
    }
    project.write(case | {"pieces": True})
    assert project.freeze().status == 0
    project.write(case | {"normalizer": "none"})
    rate = project.gate().report["cases"][-1]
    assert rate["verdict"] == "pass" and "frozen in pieces" in str(rate) and "--pieces" in rate["command"]
    assert "against the true texts" in str(rate)
    assert "upstream's texts" in project.freeze().out and "in pieces" not in str(project.gate().report)
    project.write(case | {"pieces": True})
    assert "pieces has been added" in project.gate().out


@pytest.mark.parametrize(
    "keys", [{"max_wer": "low"}, {"max_wer": 5}, {"max_wer": 0.1, "command": "x {audio} {out}"}]
)
def test_a_limit_that_cannot_apply_is_refused(project, keys):
    project.write(CASE | keys)
    assert (outcome := project.gate()).status == 2 and "max_wer" in outcome.err
