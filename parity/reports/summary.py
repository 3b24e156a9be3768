"""The words and cells that the JUnit, Markdown and HTML reports share."""

import math

from parity.reports.format import number, times
from parity.reports.text import overflow_warning
from parity.verdict.result import Case, Judgement, Row

COLUMNS = ("tap", "verdict", "shape", "error", "floor", "limit", "frame / limit", "channel / limit")


def headline(report: Judgement) -> str:
    count, failed = len(report.cases), sum(not case.passed for case in report.cases)
    if report.passed:
        return "PASS: parity holds" + (f" in all {count} cases" if count > 1 else "")
    if not count:
        return "FAIL: nothing was judged"
    return "FAIL: parity does not hold" + (f" in {failed} of {count} cases" if count > 1 else "")


def one_line(case: Case) -> str:
    """Why a case failed."""
    if case.first_bad:
        return f"first bad tap {case.first_bad.name}: {case.cause or case.description}"
    return case.description or "nothing was judged"


def worst_share(case: Case) -> str:
    return times(max((row.share for row in case.rows if row.share is not None), default=None))


def notes(case: Case) -> list[str]:
    return [*case.notes, *overflow_warning(case)]


def remarks(case: Case) -> list[str]:
    facts = [f"{name}: {value}" for name, value in case.facts.items()]
    return facts + [f"note: {note}" for note in notes(case)]


def status(row: Row) -> str:
    return row.status if row.status != "fail" else "FAIL (follows)" if row.follows else "FAIL"


def cells(row: Row) -> list[str]:
    def share(part: str) -> str:
        if row.error is None or row.limit is None:
            return "-"
        error, limit = getattr(row.error, part), getattr(row.limit, part)
        return times(error / limit if limit else math.inf if error else 0.0)

    return [
        row.name + (f" ({', '.join(row.aliases)})" if row.aliases else ""),
        status(row),
        "-" if row.shape is None else "x".join(map(str, row.shape)),
        *(number(distance.tensor if distance else None) for distance in (row.error, row.floor, row.limit)),
        share("frame"),
        share("channel"),
    ]
