"""The words and cells that all reports share."""

import math
import shlex
from collections.abc import Iterable, Iterator

from parity.reports.format import at_most, number, percent, times
from parity.verdict.blocks import room
from parity.verdict.result import Case, Departure, Judgement, Row

COLUMNS = ("tap", "verdict", "shape", "error", "floor", "limit", "frame / limit", "channel / limit")
SHORTEST = "shortest input found to show it"
_MOST_PROBLEMS = 12
_LITTLE_ROOM = 4
_WIDER = 1.1
_NOISE = 1e-5  # a departure is weighed in float32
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


def _provisos(report: Judgement) -> Iterator[str]:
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
    """What the reader of a red gate needs first."""
    if report.passed or not (report.from_goldens and report.cases):
        return []
    case = min(
        worst_first(report.cases), key=lambda case: (not case.failed, not case.lead, not case.first_bad)
    )
    return [f"{word(case)}: {case.name}: {one_line(case)}", *next_step(report, case)]


def facts(case: Case) -> dict[str, str]:
    more = {"against its single run": case.against_single, SHORTEST: case.shortest}
    return case.facts | {name: value for name, value in more.items() if value}


def notes(case: Case) -> list[str]:
    headrooms = {row.name: row.headroom for row in case.rows if row.headroom is not None}
    name = min(headrooms, key=headrooms.__getitem__, default=None)
    if name is None or headrooms[name] >= _LITTLE_ROOM:
        return case.notes
    outcome = "overflows" if headrooms[name] < 1 else f"is within {times(headrooms[name])} of overflowing"
    return [*case.notes, f"{name} {outcome} f16, which matters to any backend that keeps activations in it"]


def remarks(case: Case) -> list[str]:
    return [f"{name}: {value}" for name, value in facts(case).items()] + [
        f"note: {note}" for note in notes(case)
    ]


def span(row: Row) -> str:
    return f", judged over the {len(row.covers) + 1} steps from {row.covers[0]}" if row.covers else ""


def cause(row: Row) -> str | None:
    return str(row.cause) if row.cause else row.no_cause


def findings(case: Case) -> list[str]:
    """Why a case failed: the first bad tap, then every other independent finding."""
    lines = [*filter(None, [case.lead]), *at_most(_MOST_PROBLEMS, map(str, case.problems))]
    for count, departure in enumerate(case.departures, 1):
        lines += _told(f"{count}. " * (len(case.departures) > 1), departure)
    alike: dict[str, list[Row]] = {}
    for row in (each for each in case.failures if not any(each.name in one.taps for one in case.departures)):
        alike.setdefault(row.cause.text if row.cause else row.name, []).append(row)
    for first, *others in alike.values():
        lines.append(f"{'first bad tap' if first is case.first_bad else 'also'}: {first.name}{span(first)}")
        lines.append(f"  error: {first.description}")
        if case.narrowed and first is case.first_bad:
            lines.append(f"  inside it: {case.narrowed}")
        if why := cause(first):
            lines.append(f"  cause: {why}")
        if first.closest:
            lines.append(f"  closest, though more than noise remains: {first.closest}")
        if ids := allow_ids([first, *others]):
            lines.append(f"  if that is meant: --allow {shlex.quote(ids)}")
        if others:
            lines.append(f"  the same cause in: {', '.join(row.name for row in others)}")
    return lines + [each for each in (case.doubt, *case.advice) if each]


def extent(departure: Departure) -> str:
    count, taps = len(departure.taps), list(dict.fromkeys(departure.taps))
    where = f"in {taps[0]}" if count == 1 else f"in {count} places, from {taps[0]} on"
    if departure.moves is None:
        return where
    return f"{where}; moves the output by {percent(departure.moves) if departure.moves > _NOISE else 'under 0.001%'}"


def _told(number: str, departure: Departure) -> list[str]:
    lines = [f"{number}{departure.title}", f"  {extent(departure)}", f"  yours     {departure.blamed}"]
    lines += [f"  upstream  {departure.counterpart or 'nothing'}"]
    return lines + [f"  if that is meant: --allow {shlex.quote(','.join(departure.ids))}"] * bool(
        departure.ids
    )


def allow_ids(rows: Iterable[Row]) -> str:
    return ",".join(dict.fromkeys(each for row in rows if row.cause for each in row.cause.ids))


def status(row: Row) -> str:
    if row.status in ("pass", "skipped"):
        return row.status
    return row.status.upper() + (" (follows)" if row.follows else "")


def cells(row: Row) -> list[str]:
    """One for each of `COLUMNS`."""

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
