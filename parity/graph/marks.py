"""A few bytes for each value of a graph. They tell where a later graph first computes something else."""

import hashlib
import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dumps.format import Array
from parity.graph.digest import outline
from parity.graph.values import Leaf, Node, Value, ancestry
from parity.verdict.sketch import directions

_WIDTH = 256
_MOST_PUT_IN = 24  # values between one and its reader
_TRIALS = 3  # each with a tenth of the tolerance before it


@dataclass(frozen=True)
class Mark:
    id: str  # of what it does, and of all that it is computed from
    name: str = ""  # of a node
    summary: Sequence[float] = field(default=(), kw_only=True)  # of a node's result


def summary_of(value: Value, array: Array) -> list[float]:
    """Its count, its norm, and four projections. Its shape does not count, and the order of its values does."""
    if isinstance(value, Leaf) or not array.size:
        return []
    rows = np.nan_to_num(array, posinf=0, neginf=0).astype(np.float64, copy=False)
    rows = rows.reshape(-1, math.gcd(array.size, _WIDTH))
    projected = (rows @ directions("mark", rows.shape[1]) * directions("mark rows", len(rows))).sum(axis=0)
    return [array.size, *(float(f"{each:.10g}") for each in (np.linalg.norm(rows), *projected))]


def _id(value: Value, ids: Mapping[Value, str]) -> str:
    """Behind a value that was taken as it really is, nothing has an id."""
    held = (
        value.stored.digest()
        if isinstance(value, Leaf)
        else [each and ids.get(each) for each in value.sources]
    )
    return hashlib.sha256(repr([outline(value), held]).encode()).hexdigest()[:16]


def marks_of(
    summaries: Mapping[Value, Sequence[float]], name_of: Callable[[Value], str]
) -> dict[Value, Mark]:
    """`summaries` has every value."""
    ids, found = dict[Value, str](), {}
    for value in sorted(summaries, key=lambda each: each.number):
        id = ids[value] = _id(value, ids)
        found[value] = (
            Mark(id, name_of(value), summary=summaries[value]) if isinstance(value, Node) else Mark(id)
        )
    return found


@dataclass(frozen=True)
class Change:
    value: Value  # the first that is none of the marked graph's, and from which none of those is computed
    reads: Leaf | None = None  # a weight or an input of it that the marked graph does not have
    was: int | None = None  # the place of the mark that came next there


class Later:
    """A value of a later graph is a marked one if it does the same to the same sources, or gets there otherwise."""

    def __init__(
        self, marks: Sequence[Mark], summaries: Mapping[Value, Sequence[float]], known: Mapping[Value, str]
    ) -> None:
        """`known` has the ids of the values that were recognised in another way."""
        self._marks, self._summaries = marks, summaries
        self._places = {each.id: place for place, each in enumerate(marks)}
        self._values = sorted(summaries, key=lambda each: each.number)
        self._given = {each: _id(each, {}) for each in self._values if isinstance(each, Leaf)} | dict(known)

    def _ids(self, tolerance: float) -> dict[Value, str]:
        ids = dict[Value, str]()
        for value in self._values:
            id = self._given.get(value) or _id(value, ids)
            ids[value] = id if id in self._places else self._alike(value, tolerance) or id
        return ids

    def _alike(self, value: Value, tolerance: float) -> str | None:
        gaps = {each.id: _gap(self._summaries[value], each.summary) for each in self._marks}
        return next((id for id in sorted(gaps, key=gaps.__getitem__)[:1] if gaps[id] <= tolerance), None)

    def first_change(self, ends: Collection[Value], tolerance: float) -> Change | None:
        for trial in range(_TRIALS):
            ids = self._ids(tolerance / 10**trial)
            same = {value for value, id in ids.items() if id in self._places}
            wrong = [each for each in ancestry(ends, same) if each in ids and each not in same]
            if first := next((each for each in wrong if not isinstance(each, Leaf)), None):
                reads = (each for each in first.reads if isinstance(each, Leaf) and each in wrong)
                after, present = (
                    max(self._places.get(ids.get(each, ""), 0) for each in first.reads),
                    set(ids.values()),
                )
                lost = (
                    n
                    for n, each in enumerate(self._marks)
                    if n >= after and each.name and each.id not in present
                )
                return Change(first, next(reads, None), next(lost, None))
        return None

    def put_in_after(self, tolerances: Mapping[Value, float]) -> Iterator[tuple[Value, Value]]:
        """Each of these known values whose marked reader now gets something else made of it, and the first such."""
        ids = self._ids(min(tolerances.values(), default=0))
        for value, tolerance in tolerances.items():
            made = list[Value]()
            for later in self._values[self._values.index(value) + 1 :][:_MOST_PUT_IN]:
                for source in (each for each in later.reads if each in made):
                    differs = _gap(self._summaries[source], self._summaries[value]) > tolerance
                    if differs and _id(later, ChainMap({source: ids[value]}, ids)) in self._places:
                        yield value, next((each for each in made if isinstance(each, Node)), source)
                if ids[later] not in self._places and not {value, *made}.isdisjoint(later.reads):
                    made.append(later)


def _gap(summary: Sequence[float], other: Sequence[float]) -> float:
    if not (summary and other and summary[0] == other[0]):
        return math.inf
    return math.dist(summary[1:], other[1:]) / (other[1] or 1)
