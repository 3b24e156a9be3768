import numpy as np
import pytest

from parity.verdict.account import CLAIMS, Account
from parity.verdict.limits import Floor
from parity.verdict.result import Case, Cause, Departure, Judgement, Operation, Problem, Row
from parity.verdict.rows import measured

FLOOR = Floor(1e-7, 2e-7, 2e-7)


@pytest.fixture(scope="session")
def case_of():
    """A case whose taps are right but for those in `edits`."""

    def make(name, taps=3, shape=(60, 32), edits=None):
        expected = np.random.default_rng(0).normal(size=shape)
        case = Case(name, command=f"parity run --audio {name}", account=Account(dict.fromkeys(CLAIMS, "")))
        for index in range(taps):
            tap, actual = f"block_{index}_out", expected.astype(np.float32)
            actual = (edits or {}).get(index, lambda same: same)(actual)
            case.rows.append(measured(tap, actual, expected, FLOOR))
            case.tensors[tap] = expected, actual
        return case

    return make


@pytest.fixture
def failing(case_of):
    def spike(value):
        value[12, 7] += 1
        return value

    edits = {1: spike, 3: lambda x: x * np.nan, 4: lambda x: x[1:], 5: lambda x: x * 0}
    bad = case_of("bad.wav", 6, edits=edits)
    bad.rows[1].cause = Cause("LayerNorm epsilon is 1e-12, not 1e-5", "error 0.02 -> 3e-7", ["norm epsilon"])
    bad.rows += [Row("absent", "skipped"), Row("final_out", "fail", description="missing from the dump")]
    cases = [case_of("good.wav"), bad, Case("crashed", problems=[Problem("engine", "was killed")])]
    return Judgement(
        cases, {"model": "whisper"}, ["seeded weights"], {"numpy": "2.0"}, "parity run --arch whisper"
    )


@pytest.fixture
def marked_up(case_of):
    """A report with markup of every format in every place that holds users' text."""
    text = '</script><b id="mine">&amp; ]]> <!-- `` ``` | [a](b) **c** \x1b\x00\udcff\n# 你好'
    case = case_of(text, edits={1: np.negative})
    row = case.rows[1]
    case.tensors[text] = case.tensors.pop(row.name)
    row.name, row.cause, row.description = text, Cause(text, text, [text]), text
    row.aliases, case.notes, case.facts, case.problems = [text], [text], {text: text}, [Problem(text, text)]
    marked = Operation(text, (1,), text, text)
    case.departures = [Departure(text, [marked], [marked], marked, marked, [text], [text], 0.1)]
    return Judgement([case, case_of(text)], {text: text}, [text], {text: text}, text)
