"""A few bytes for each value of a graph. They tell where a later graph first computes something else."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dumps.format import Array
from parity.graph.digest import outline
from parity.graph.values import Leaf, Node, Value, ancestry
from parity.verdict.sketch import directions

_WIDTH = 256
_TRIALS = 3  # each with a tenth of the tolerance before it


@dataclass(frozen=True)
class Mark:
    id: str  # of what it does, and of all that it is computed from
    name: str = ""  # of a node
    summary: Sequence[float] = field(default=(), kw_only=True)  # of a node's result


def summary_of(array: Array) -> list[float]:
    """Its count, its norm, and four projections. Its shape does not count, and the order of its values does."""
    if not array.size:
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
    summaries: Mapping[Value, Sequence[float]], named: Mapping[Value, str], name_of: Callable[[Value], str]
) -> list[Mark]:
    """`summaries` has every value. Those that are `named` have that for their id, whatever they hold."""
    ids, found = dict[Value, str](), []
    for value in sorted(summaries, key=lambda each: each.number):
        id = ids[value] = named.get(value) or _id(value, ids)
        found.append(
            Mark(id, name_of(value), summary=summaries[value]) if isinstance(value, Node) else Mark(id)
        )
    return found


@dataclass(frozen=True)
class Change:
    value: Value  # the first that is none of the marked graph's, and from which none of those is computed
    reads: Leaf | None = None  # a weight or an input of it that the marked graph does not have
    was: Mark | None = None  # the node that came next there


def first_change(
    marks: Sequence[Mark],
    summaries: Mapping[Value, Sequence[float]],
    named: Mapping[Value, str],
    ends: Collection[Value],
    tolerance: float,
) -> Change | None:
    """A value is the marked graph's if it does the same to the same sources, or gets there in another way."""
    places = {each.id: place for place, each in enumerate(marks)}
    values = sorted(summaries, key=lambda each: each.number)
    leaves: dict[Value, str] = {each: _id(each, {}) for each in values if isinstance(each, Leaf)}
    for trial in range(_TRIALS):
        ids = dict[Value, str]()
        for value in values:
            id = named.get(value) or leaves.get(value) or _id(value, ids)
            ids[value] = id if id in places else _alike(marks, summaries[value], tolerance / 10**trial) or id
        same = {value for value in values if ids[value] in places}
        wrong = [each for each in ancestry(ends, same) if each in ids and each not in same]
        if first := next((each for each in wrong if not isinstance(each, Leaf)), None):
            reads = (each for each in first.reads if isinstance(each, Leaf) and each in wrong)
            after = max((places.get(ids.get(each, ""), 0) for each in first.reads), default=0)
            return Change(first, next(reads, None), _next_lost(marks[after:], set(ids.values())))
    return None


def _alike(marks: Iterable[Mark], summary: Sequence[float], tolerance: float) -> str | None:
    sized = (each for each in marks if summary and each.summary and each.summary[0] == summary[0])
    gaps = {each.id: math.dist(each.summary[1:], summary[1:]) for each in sized}
    nearest = min(gaps, key=gaps.__getitem__, default=None)
    return nearest if nearest and gaps[nearest] <= tolerance * summary[1] else None


def _next_lost(marks: Iterable[Mark], present: Collection[str]) -> Mark | None:
    return next((each for each in marks if each.name and each.id not in present), None)
