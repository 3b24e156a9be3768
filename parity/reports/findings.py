"""Why a case did not pass, and what to do about it, in the words that all reports share."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from parity.reports.format import at_most, percent
from parity.verdict.result import Case, Departure, Row

_MOST_PROBLEMS, _MOST_TAPS = 12, 6
_NOISE = 1e-5  # a departure is weighed in float32


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong, in however many places."""

    title: str
    lines: list[str]
    taps: list[str]
    ids: str  # as --allow takes them
    gist: str  # for the last line


def findings(case: Case) -> list[Finding]:
    """In the order of the model. The first is that of the first bad tap."""
    alike: dict[str, list[Row]] = {}
    for row in (each for each in case.failures if not any(each.name in one.taps for one in case.departures)):
        alike.setdefault(row.cause.text if row.cause else row.name, []).append(row)
    found = [*map(_of_a_graph, case.departures), *(_of_rows(case, rows) for rows in alike.values())]
    order = {row.name: index for index, row in enumerate(case.rows)}
    return sorted(found, key=lambda each: min((order.get(tap, len(order)) for tap in each.taps), default=0))


def told(case: Case) -> list[str]:
    """Its problems, its findings and the remedies. A line that belongs to the one above is indented."""
    lines = [*filter(None, [case.lead]), *at_most(_MOST_PROBLEMS, map(str, case.problems))]
    for count, each in enumerate(findings(case), 1):
        meant = [f"if that is meant: --allow {shlex.quote(each.ids)}"] if each.ids else []
        lines += [f"{count}. {each.title}", *(f"   {line}" for line in (*each.lines, *meant))]
    return lines + [each for each in (case.doubt, *case.advice) if each]


def extent(departure: Departure) -> str:
    count, first = len(departure.taps), departure.taps[0]
    where = f"in {first}" if count == 1 else f"in {count} places, from {first} on"
    if departure.since:
        steps = f"the steps from {departure.since} to {first}"
        where = f"in one of {steps}" if count == 1 else f"in {count} places, the first in {steps}"
    if departure.moves is None:
        return where
    return f"{where}; moves the output by {percent(departure.moves) if departure.moves > _NOISE else 'under 0.001%'}"


def allow_ids(rows: Iterable[Row]) -> str:
    return ",".join(dict.fromkeys(each for row in rows if row.cause for each in row.cause.ids))


def _of_a_graph(departure: Departure) -> Finding:
    sides = [f"yours     {departure.blamed}", *(f"and maybe {each}" for each in departure.beside)]
    sides.append(f"upstream  {departure.counterpart or 'nothing'}")
    gist = f"{departure.title}, at {departure.blamed.place}"
    return Finding(
        departure.title, [extent(departure), *sides], departure.taps, ",".join(departure.ids), gist
    )


def _of_rows(case: Case, rows: list[Row]) -> Finding:
    first, others = rows[0], [row.name for row in rows[1:]]
    span = f", judged over the {len(first.covers) + 1} steps from {first.covers[0]}" if first.covers else ""
    where = f"{'first bad tap' if first is case.first_bad else 'also'}: {first.name}{span}"
    inside = case.narrowed if first is case.first_bad else None
    said = {
        "error": first.description,
        "inside it": inside,
        "cause": None if first.cause else first.no_cause,
        "closest, though more than noise remains": first.closest,
        "the same cause in": ", ".join(at_most(_MOST_TAPS, others)),
    }
    title, *lines = [*([str(first.cause)] if first.cause else []), where]
    lines += [f"{label}: {words}" for label, words in said.items() if words]
    gist = first.cause.text if first.cause else inside or first.description or f"{first.name} is wrong"
    return Finding(title, lines, [row.name for row in rows], allow_ids(rows), gist)
