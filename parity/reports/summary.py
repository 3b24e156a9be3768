"""The words and cells that all reports share."""

import math
from collections.abc import Iterable, Iterator

from parity.reports.findings import findings
from parity.reports.format import number, percent, times
from parity.verdict.blocks import room
from parity.verdict.result import DEEP, MATCHED, Case, Judgement, Row

_COLUMNS = ("tap", "verdict", "shape", "relative error", "limit", "worst frame/limit", "worst channel/limit")
_DETAILS = ("floor", "accumulated error", "f16 max/peak")
SHORTEST = "shortest input found to show it"
_LITTLE_ROOM = 4
_WIDER = 1.1
_ESTIMATED = 1.5  # a golden's sketches may show an error as this many times smaller


def headline(report: Judgement) -> str:
    count = len(report.cases)
    if report.passed:
        holds = f"PASS: parity holds in all {count} cases" if count > 1 else "PASS: parity holds"
        return "; ".join([holds, *_provisos(report)])
    if not count:
        return "FAIL: nothing was judged"
    said = "FAIL: parity does not hold" if report.verdict == "fail" else "INCONCLUSIVE: parity is not shown"
    return said + share_of_cases(report)


def last_line(report: Judgement) -> str:
    """The verdict again, with its cause or its provisos."""
    if report.passed or not report.cases:
        return headline(report)
    case = worst_first(report.cases)[0]
    said, found = case.lead or case.description or "nothing was judged", findings(case)
    if found and case.first_bad and not case.lead:
        more = f"; {len(found)} findings in all" if found[1:] else ""
        said = f"{found[0].gist}; the first bad tap is {case.first_bad.name}{more}"
    return f"{word(case)}{share_of_cases(report)}: {said}"


def _provisos(report: Judgement) -> Iterator[str]:
    if report.allowed:
        yield f"allowed: {', '.join(report.allowed)}"
    if report.accepted:
        yield f"accepted: {', '.join(report.accepted)}"
    if report.left_out:
        yield f"left out: {', '.join(report.left_out)}"
    widest = max((row for case in report.cases for row in case.rows), key=lambda row: row.widened)
    if widest.widened >= _WIDER:
        yield f"the rounding that is allowed makes limits up to {times(widest.widened)} as wide, at {widest.name}"


def share_of_cases(report: Judgement) -> str:
    count, alike = len(report.cases), sum(case.verdict == report.verdict for case in report.cases)
    return f" in {alike} of {count} cases" if count > 1 else ""


def word(case: Case) -> str:
    return case.verdict if case.passed else case.verdict.upper()


def worst_first(cases: Iterable[Case]) -> list[Case]:
    return sorted(cases, key=lambda case: ("fail", "inconclusive", "pass").index(case.verdict))


def _is_untapped(row: Row) -> bool:
    return row.name.endswith(" (untapped)")


def smallest_fault(report: Judgement, graphs_alone: bool = False) -> tuple[float | None, Row | None]:
    """The error in any judged tap, and the block whose own work shows least, that every case was sure to catch."""
    cases = [case for case in report.cases if not case.against_single]
    rows = [
        row
        for case in cases
        for row in case.rows
        if not (graphs_alone and case.kernel_room and _is_untapped(row))
    ]
    margin = _ESTIMATED if report.from_goldens else 1
    limits = [
        margin * (room(row) if row.status == "pass" else row.limit.tensor)
        for row in rows
        if row.limit and row.error
    ]
    blocks = [] if any(case.failed for case in cases) else [row for row in rows if row.catches is not None]
    return max(limits, default=None), max(blocks, key=lambda row: row.catches or 0, default=None)


def report_facts(report: Judgement) -> dict[str, str]:
    tap, block = smallest_fault(report, graphs_alone=True)
    facts = report.facts | ({"allowed": ", ".join(report.allowed)} if report.allowed else {})
    if tap is not None:
        facts["would catch"] = f"any judged tap that is {percent(tap)} off"
    if tap is not None and block and block.catches is not None:
        facts["would catch"] += (
            f", and a fault of {percent(block.catches)} of any block's own work"
            if block.catches < 1
            else f", but not the whole block of {block.name} left out"
        )
    if tap is not None and (rooms := [case.kernel_room for case in report.cases if case.kernel_room]):
        facts["would catch"] = (
            f"in the graph, {facts['would catch']}; any kernel that is {percent(max(rooms))} off"
        )
        rows = (row for case in report.cases for row in case.rows if _is_untapped(row))
        if widest := max(
            (room(row) for row in rows if row.limit and row.error and row.limit.tensor), default=0
        ):
            facts["would catch"] += f"; a run with no taps that is {percent(widest)} off"
    return facts


def one_line(case: Case) -> str:
    """Why a case did not pass."""
    if case.lead:
        return case.lead
    if case.first_bad:
        said = (
            [case.narrowed, case.description]
            if case.narrowed and not case.cause
            else [case.cause or case.description]
        )
        return f"first bad tap {case.first_bad.name}: {'; '.join(filter(None, said))}"
    return case.description or "nothing was judged"


def worst_share(case: Case) -> str:
    return times(max((row.share for row in case.rows if row.share is not None), default=None))


def closeness(case: Case) -> str:
    """How near a passing case is to failing."""
    if case.lead:
        return case.lead
    rows = [row for row in case.rows if row.share is not None]
    nearest = max(rows, key=lambda row: row.share or 0, default=None)
    return f"at most {worst_share(case)} its limit" + (
        f", at {nearest.name}" if nearest and nearest.share else ""
    )


def next_step(report: Judgement, case: Case) -> list[str]:
    """The command to run for a case that did not pass."""
    if report.from_goldens:
        return [f"to find the cause: {case.command}"] if case.command else []
    return [f"repeat it with: {case.command or report.command}"]


def lead(report: Judgement) -> list[str]:
    """What the reader of a failure needs first."""
    if report.passed or not report.cases:
        return []
    cases = worst_first(report.cases)
    if report.from_goldens:
        case = min(cases, key=lambda case: (not case.failed, not case.lead, not case.first_bad))
        return [f"{word(case)}: {case.name}: {one_line(case)}", *next_step(report, case)]
    found = findings(cases[0])
    if cases[0].problems or not (found and all(each.ids for each in found)):
        return []
    ways = f"{len(found)} ways" if found[1:] else "one way"
    return [f"The engine computes something other than upstream, in {ways}."]


def facts(case: Case, detailed: bool = True) -> dict[str, str]:
    """Where a tap was found is a detail, unless that may be why it failed."""
    in_doubt = [row for row in case.rows if row.status in ("fail", "inconclusive") and not row.follows]
    in_doubt = [row for row in in_doubt if not (row.cause or (row is case.first_bad and case.narrowed))]
    hidden = set() if detailed else {row.name for row in case.rows} - {row.name for row in in_doubt}
    own = {
        name: value
        for name, value in case.facts.items()
        if not (name.endswith(MATCHED) and name.removesuffix(MATCHED) in hidden)
    }
    more = {"against its single run": case.against_single, SHORTEST: case.shortest}
    return own | {name: value for name, value in more.items() if value}


def notes(case: Case, detailed: bool = True) -> list[str]:
    own = [note for note in case.notes if detailed or not note.startswith(DEEP)]
    headrooms = {row.name: row.headroom for row in case.rows if row.headroom is not None}
    name = min(headrooms, key=headrooms.__getitem__, default=None)
    if name is None or headrooms[name] >= _LITTLE_ROOM:
        return own
    outcome = "overflows" if headrooms[name] < 1 else f"is within {times(headrooms[name])} of overflowing"
    return [*own, f"{name} {outcome} f16, which matters to any backend that keeps activations in it"]


def remarks(case: Case, detailed: bool) -> list[str]:
    said = [f"{name}: {value}" for name, value in facts(case, detailed).items()]
    return said + [f"note: {note}" for note in notes(case, detailed)]


def status(row: Row) -> str:
    if row.status in ("pass", "skipped"):
        return row.status
    return row.status.upper() + (" (follows)" if row.follows else "")


def taps(case: Case, detailed: bool) -> list[list[str]]:
    """The table, with its heading first."""
    rows = (_cells(row, detailed) for row in case.rows if row.status != "skipped")
    return [[*_COLUMNS, *(_DETAILS if detailed else ())], *rows]


def _cells(row: Row, detailed: bool) -> list[str]:
    def share(part: str) -> str:
        if row.error is None or row.limit is None:
            return "-"
        error, limit = getattr(row.error, part), getattr(row.limit, part)
        return times(error / limit if limit else math.inf if error else 0.0)

    error, limit, floor = (
        number(each.tensor if each else None) for each in (row.error, row.limit, row.floor)
    )
    return [
        row.name + (f" ({', '.join(row.aliases)})" if row.aliases and detailed else ""),
        status(row),
        "-" if row.shape is None else "x".join(map(str, row.shape)),
        *(error, limit, share("frame"), share("channel")),
        *((floor, number(row.accumulated), times(row.headroom)) if detailed else ()),
    ]
