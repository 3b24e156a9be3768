"""Turn an engine's tensors and what was expected of them into rows."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dumps.format import Array
from dumps.taps import TapTable
from parity.verdict.align import Aligned
from parity.verdict.describe import describe, unusable
from parity.verdict.limits import CEILING, Distance, Floor, limit_of, slice_errors, too_coarse
from parity.verdict.result import Case, Row

# A distance, and how to say what the error looks like once its limit is known.
Measurement = tuple[Distance, Callable[[Distance], str]]


def judged(
    name: str,
    actual: Array,
    shape: tuple[int, ...],
    floor: Floor,
    measure: Callable[[Floor], Measurement],
    ceiling: float = CEILING,
) -> Row:
    """One tap against the limit that its floor gives. `measure` is called only if it can be measured."""
    limit = limit_of(floor, ceiling)
    row = Row(name, "fail", shape=actual.shape, limit=limit)
    row.floor, row.widened = Distance(*floor.parts), floor.widened
    row.description = unusable(actual, shape)
    if row.description is None:
        row.error, looks_like = measure(floor)
        if row.error.within(limit):
            row.status = "pass"
        else:
            row.description = looks_like(limit) if actual.any() else "all zeros"
            if ceiling == CEILING and too_coarse(floor):
                row.description += "; honest engines may land as far off here"
                lenient = replace(floor, lenient=True)
                if actual.any() and measure(lenient)[0].within(limit_of(lenient)):
                    row.status = "inconclusive"
            if row.status == "fail" and actual.any() and row.error.share_of(limit) <= floor.withheld:
                row.status = "inconclusive"
                row.description += "; what --allow names makes the model this sensitive to rounding"
    return row


def measured(
    name: str, actual: Array, expected: Array, floor: Floor, ceiling: float = CEILING, turned: bool = False
) -> Row:
    """`judged`, where the expected tensor itself is known. A `turned` tap has its frames along its last axis."""
    if turned and actual.shape == expected.shape and not floor.median:
        return replace(measured(name, actual.T, expected.T, floor.turned, ceiling), shape=actual.shape)
    if not unusable(actual, expected.shape) and (flaw := unusable(expected, expected.shape)):
        return Row(
            name, "fail", shape=actual.shape, description=f"the expected tensor cannot judge it: {flaw}"
        )

    def measure(floor: Floor) -> Measurement:
        return floor.measure(actual, expected), partial(describe, actual, expected, floor)

    return judged(name, actual, expected.shape, floor, measure, ceiling)


def identical(name: str, actual: Array, expected: Array, ties: Array | None = None) -> Row:
    """A tap with no limit. `ties` pairs a flat index with another value that rounding may put there."""
    if actual.shape != expected.shape:
        return Row(name, "fail", shape=actual.shape, description=unusable(actual, expected.shape))
    found, wanted = actual.ravel(), expected.ravel()
    places = np.flatnonzero((found != wanted) & ~(np.isnan(found) & np.isnan(wanted)))
    near = set() if ties is None else set(map(tuple, ties.tolist()))
    wrong = [place for place in places.tolist() if (place, found[place].item()) not in near]
    error, none = Distance(len(wrong) / max(found.size, 1), 0, 0), Distance(0, 0, 0)
    row = Row(name, "fail" if wrong else "pass", shape=actual.shape, error=error, limit=none)
    if wrong:
        at = list(map(int, np.unravel_index(wrong[0], actual.shape)))
        first = f"{found[wrong[0]]:.9g}, not {wanted[wrong[0]]:.9g}"
        row.description = f"{len(wrong)} of {found.size} values differ; the first, at {at}, is {first}"
    return row


def tabulate(taps: Sequence[str], engine: Aligned, table: TapTable, judge: Callable[[str], Row]) -> list[Row]:
    """A row for every tap: judged if the engine gave it, else missing or left to the next one that it gave."""
    aliases, rows, absent = table.aliases(taps), list[Row](), list[str]()
    for name in taps:
        if name in engine.tensors:
            row = judge(name)
            if name not in table.constants:
                row.covers, absent = absent, []
        else:
            absent.append(name)
            row = Row(name, "skipped")
            if name in engine.required:
                key = table.keys.get(name, name)
                way_out = f"; if it is not ported, pass --leave-out {key}" if len(table.results) > 1 else ""
                row.status = "fail"
                row.description = f"missing from the dump{way_out if name in table.results else ''}"
        row.aliases = [alias for alias, target in aliases.items() if target == name]
        rows.append(row)
    return rows


def attach_tensors(
    case: Case,
    actual: Mapping[str, Array],
    expected: Mapping[str, Array],
    floors: Mapping[str, Floor],
    turned: Collection[str] = (),
) -> None:
    """Keep what a report needs to draw the error."""
    case.tensors = _Pairs(expected, actual, turned)
    for name in (row.name for row in case.rows if row.error and row.name in floors):
        case.profiles[name] = floors[name].weigh(*slice_errors(actual[name], expected[name])[1:])
        case.profiles[name] = case.profiles[name][::-1] if name in turned else case.profiles[name]


class _Pairs(Mapping[str, tuple[Array, Array]]):
    """Each tap's two tensors, read only when they are drawn."""

    def __init__(
        self, expected: Mapping[str, Array], actual: Mapping[str, Array], turned: Collection[str]
    ) -> None:
        self._expected, self._actual, self._turned = expected, actual, turned

    def __getitem__(self, name: str) -> tuple[Array, Array]:
        expected, actual = self._expected[name], self._actual[name]
        return (expected.T, actual.T) if name in self._turned else (expected, actual)

    def __contains__(self, name: object) -> bool:
        return name in self._actual

    def __iter__(self) -> Iterator[str]:
        return iter(self._actual)

    def __len__(self) -> int:
        return len(self._actual)
