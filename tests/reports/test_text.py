from dataclasses import replace

import pytest

from parity.reports import text
from parity.reports.files import RENDERERS
from parity.verdict.result import Cause, Departure, Judgement, Operation

SHOWN = ("terminal", "markdown", "html", "junit")


def rendered(name, report):
    return (RENDERERS | {"terminal": text.render})[name](report)


@pytest.fixture
def departing(case_of):
    """A front end with a confirmed cause, and then a departure in the graph."""
    case = case_of("a.wav", edits={0: lambda x: x * 2, 2: lambda x: x * 2})
    case.rows[0].cause = Cause("the window is symmetric", "error 1 -> 1e-7", ["window"], ["window"])
    case.rows[2].cause = Cause("GELU is the tanh form", "at port.c:41", ["gelu"], ["gelu-table"])
    gelu = Operation("GELU", (60, 32), "port.c:41")
    case.departures = [
        Departure("GELU is the tanh form", [gelu], [], gelu, None, ["gelu-table"], ["block_2_out"])
    ]
    return case


def test_a_failure_opens_with_its_verdict_and_findings_and_ends_with_the_first_cause(departing):
    opening, found, *_, last = text.render(Judgement([departing], {"model": "whisper"})).split("\n\n")
    assert opening.startswith("FAIL: parity does not hold\n") and opening.endswith("in 2 ways.")
    assert found.startswith("1. the window is symmetric") and "\n2. GELU is the tanh form\n" in found
    assert "--allow window" in found and "--allow gelu-table" in found
    assert last == "FAIL: the window is symmetric; the first bad tap is block_0_out; 2 findings in all\n"


def test_inputs_that_fail_alike_are_told_once_and_one_that_differs_is_told_too(departing, case_of):
    other = case_of("c.wav", edits={1: lambda x: x * 3})
    said = text.render(Judgement([departing, replace(departing, name="b.wav"), other]))
    assert said.count("--allow gelu-table") == 1 and "b.wav:\n  the same as a.wav" in said
    assert "c.wav:\n  1. first bad tap: block_1_out" in said


def test_a_pass_opens_and_ends_with_its_provisos(case_of):
    report = Judgement(
        [case_of("a")], allowed=["gelu-table"], accepted=["mine from x on"], left_out=["boxes"]
    )
    first, *_, last = text.render(report).splitlines()
    assert (
        first == last == "PASS: parity holds; allowed: gelu-table; accepted: mine from x on; left out: boxes"
    )


@pytest.mark.parametrize("name", SHOWN)
def test_details_are_shown_on_request_or_where_they_may_be_the_finding(case_of, name):
    case = case_of("a", edits={1: lambda x: x * 2})
    case.facts = {"block_0_out matched": "node seven", "block_1_out matched": "node nine"}
    case.notes, case.rows[0].aliases = ["--deep could have seen: nothing more"], ["first_block"]
    plain, detailed = (rendered(name, Judgement([case], detailed=each)) for each in (False, True))
    assert "node nine" in plain and "worst frame/limit" in plain
    for detail in ("node seven", "could have seen", "first_block", "f16 max/peak"):
        assert detail in detailed and detail not in plain
    assert "node seven" in rendered("json", Judgement([case]))
