"""`accept` freezes an engine's own output, and must never freeze a bug unseen."""

import shutil
import tomllib

import numpy as np
import pytest
from gates import CASE, GOLDEN, PORT
from port import MISTAKES, Mistake

GAIN = Mistake({"output": lambda x: x * 1.01}, at="ln_post_out")
BUG = Mistake({"output": lambda x: x * 1.002}, at="proj_out")
SHORT = CASE | {"command": PORT, "cause_budget": 0, "audio": None, "signal": ["speech:9000"]}


def accepting(tap="ln_post_out", **keys):
    return SHORT | {"accept": {"tap": tap, "reason": "a known gain"}} | keys


@pytest.fixture
def accepted(project, engine):
    engine.mistakes = [GAIN]
    project.write(accepting())
    assert project.freeze().status == 0
    return project


def test_taps_on_both_sides_of_an_accepted_one_stay_guarded(accepted, engine):
    outcome = accepted.gate()
    assert outcome.status == 0 and "accepted from ln_post_out on: a known gain" in outcome.out
    for tap in ("block_0_out", "proj_out"):
        engine.mistakes = [GAIN, Mistake({"output": lambda x: x * 1.001}, at=tap)]
        assert accepted.gate().case["first_bad"] == tap


@pytest.mark.thinned(every=2)
@pytest.mark.parametrize(
    ("tap", "wrong", "status", "message"),
    [
        ("block_99_out", {}, 2, "is no tap"),
        ("ln_post_out", {"mistakes": [Mistake({"output": lambda x: x * np.inf}, at="proj_out")]}, 2, "Inf"),
        ("proj_out", {"mistakes": [GAIN]}, 1, "deviates at ln_post_out, before"),
        ("block_0_out", {"mistakes": [GAIN]}, 2, 'accept tap = "ln_post_out"'),
        (
            "proj_out",
            {"how": {"skip": "block_1_out"}, "only": ["mel_in", "proj_out"]},
            2,
            "dump ln_post_out too",
        ),
        ("block_1_out", {"how": {"skip": "block_1_out"}}, 2, "skipped"),
        ("block_0_out", {"how": {"skip": "block_2_out"}, "only": ["pos_add_out", "proj_out"]}, 2, "skipped"),
    ],
)
def test_some_deviations_cannot_be_accepted(project, engine, tap, wrong, status, message):
    before = project.goldens()
    vars(engine).update(wrong)
    project.write(accepting(tap))
    outcome = project.freeze("--accept-changes")
    assert (outcome.status, project.goldens()) == (status, before)
    assert message in outcome.out + outcome.err


def test_a_sparse_dump_that_shows_where_the_deviation_starts_is_accepted(project, engine):
    engine.mistakes, engine.only = [BUG], ["mel_in", "ln_post_out", "proj_out"]
    project.write(accepting("proj_out"))
    assert (project.freeze().status, project.gate().status) == (0, 0)
    engine.how = {"skip": "block_1_out"}
    assert project.gate().case["first_bad"] == "ln_post_out"


def test_freeze_prints_an_allowance_that_can_be_pasted(project, engine):
    engine.mistakes = [Mistake(MISTAKES["tanh-gelu"], at="proj_out")]
    project.write(accepting("proj_out", cause_budget=None))
    pasted = tomllib.loads(project.freeze().out.splitlines()[-1].removeprefix("  - "))
    assert pasted["allow"][0].startswith("tanh-gelu")
    project.write(SHORT | pasted)
    assert (project.freeze().status, project.gate().status) == (0, 0)


def test_a_skipped_block_is_named_and_no_allowance_is_offered_for_it(project, engine):
    engine.how, engine.only = (
        {"skip": "block_1_out"},
        ["pos_add_out", "block_0_out", "block_1_out", "proj_out"],
    )
    project.write(accepting("proj_out", cause_budget=None))
    outcome = project.freeze()
    assert outcome.status == 1 and "the step is skipped" in outcome.out and "allow =" not in outcome.out


@pytest.mark.parametrize(
    ("keys", "status"),
    [
        ({}, 1),
        ({"name": "renamed"}, 1),
        ({"precision": "q8"}, 1),
        ({"accept": {"tap": "block_3_out", "reason": "earlier"}}, 1),
        ({"signal": ["speech:8000"]}, 2),
    ],
    ids=str,
)
def test_no_edit_of_the_case_lets_a_later_bug_in(accepted, engine, keys, status):
    before, engine.mistakes = accepted.goldens(), [GAIN, BUG]
    accepted.write(accepting() | keys)
    outcome = accepted.freeze()
    assert (outcome.status, accepted.goldens()) == (status, before)
    assert "--accept-changes" in outcome.out + outcome.err


def test_a_bug_that_only_the_new_clip_shows_is_not_let_in(accepted, engine):
    engine.mistakes, engine.when = [GAIN, BUG], lambda samples: len(samples) == 8000
    accepted.write(accepting(signal=["speech:9000", "speech:8000"]))
    outcome = accepted.freeze()
    assert outcome.status == 1 and "now deviates in proj_out too" in outcome.out
    assert "took in new deviations, in proj_out" in accepted.freeze("--accept-changes").out


def test_a_damaged_golden_of_the_engines_output_is_not_replaced_silently(accepted):
    (accepted.folder / GOLDEN).write_bytes(b"<<<<<<< HEAD")
    assert accepted.freeze().status == 2
    assert "unchecked" in accepted.freeze("--accept-changes").out


@pytest.mark.slow
def test_an_accepted_golden_of_version_1_is_held_to_while_it_is_upgraded(project, pytestconfig):
    shutil.copytree(pytestconfig.rootpath / "tests/released/4eba247", project.folder, dirs_exist_ok=True)
    assert project.gate("--case", "accepted").status == 0
    outcome = project.freeze("--case", "accepted", "--case", "file")
    assert outcome.status == 0 and outcome.out.count("upgraded from version 1") == 2
    outcome = project.gate("--case", "accepted", "--case", "file")
    assert outcome.status == 0 and "version 1" not in outcome.out and "an example" in outcome.out
