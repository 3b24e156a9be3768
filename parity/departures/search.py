"""One step of a graph beside upstream's: where the two part, and where they meet again.

From there the graph carries on with upstream's value, until the step's tap is right.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dumps.format import Array
from dumps.reference.dispatched import Call
from parity.capture.stream import latest_weights
from parity.departures.pairing import Pair, Pairing, Rows
from parity.departures.points import Point, is_attention, points, scale_of
from parity.graph import operations
from parity.graph.values import Compute, Leaf, Node, Value, ancestry
from parity.verdict.limits import distance

_NEAR = 0.5  # on a sample; unrelated values are at 1 or more
_MOST_PARTINGS, _MOST_NODES_TRIED, _MOST_POINTS_TRIED, _LOOK_AHEAD = 12, 14, 5, 6
MOST_VALUES = 1 << 28  # in a step, which is held whole


@dataclass(frozen=True)
class Span:
    """The part of a program's graphs that leads to one tap."""

    ends: Sequence[Value]
    known: Mapping[Value, Array]
    compute: Compute
    tap: Callable[[Mapping[Value, Array]], Array]
    rows: Mapping[int, tuple[Rows, ...]]  # of each graph


@dataclass
class Parting:
    nodes: list[
        Value
    ]  # those that hold nothing of upstream's, in order; the last is where the two meet again
    calls: list[Call]  # upstream's that no node holds
    blamed: Value
    agreed: tuple[Value | None, Call | None]  # the last before them on which the two agree
    arrays: Mapping[Value, Array] = field(repr=False)  # of these nodes and their sources, before the change
    rows: tuple[Rows, ...] = ()
    size: float = math.inf  # the error where they meet
    lacking: Call | None = None  # upstream's, which the graph leaves out before `blamed`
    moves: Array | None = None  # what it adds to the tap


def is_move(value: Value) -> bool:
    return (
        not isinstance(value, Node) or bool(value.parts) or value.tensor.op in (*operations.MOVES, "SET_ROWS")
    )


class Search:
    def __init__(self, span: Span, calls: Sequence[Call], tolerance: float) -> None:
        self._span, self._calls, self._tolerance = span, calls, tolerance
        self._values = [
            each
            for each in ancestry(span.ends, span.known)
            if each not in span.known and not isinstance(each, Leaf)
        ]
        spelled = not any(each.tensor.op == "FLASH_ATTN_EXT" for each in self._values)
        self._points = list(points(calls, spelled))
        self._pairing, self._arrays = Pairing(self._points), dict[Value, Array]()
        self._fixed: dict[Value, Array] = {}
        self._twins: dict[Value, Pair | None] = {}
        # What is computed from weights and tables alone has no counterpart to be held to.
        self._live = set(span.known)
        for value in self._values:
            inputs = any(isinstance(each, Leaf) and not each.tensor.lasting for each in value.reads)
            self._live |= {value} if inputs or not self._live.isdisjoint(value.reads) else set()
        self._live |= set() if self._live.issuperset(span.ends) else set(self._values)
        counts, self._roles = Counter[object](), dict[Value, object]()
        weights = latest_weights(ancestry(span.ends, span.known))
        for value in self._values:
            kind = type(value), value.tensor.op, weights.get(value)
            counts[kind, value.graph] += 1
            self._roles[value] = kind, counts[kind, value.graph]
        self._arrays = self._evaluated({}, self._values)

    @property
    def tap(self) -> Array:
        return self._span.tap({each: self._array(each) for each in self._span.ends})

    def partings(self, expected: Array, is_right: Callable[[Array], bool]) -> tuple[list[Parting], Array]:
        """And the tap once they are all mended. One with other rows than `expected` cannot be."""
        found, before = list[Parting](), self.tap
        while not is_right(before) and self._values:
            wrong, open_ = self._wrong()
            meeting = self._meeting(wrong, open_) if len(found) < _MOST_PARTINGS else {}
            found.append(self._parting(wrong, open_, meeting))
            at_the_end = not meeting or any(value in self._span.ends for value in meeting)
            if at_the_end and before.shape != expected.shape:
                break
            after = expected if at_the_end else self._carried_on(meeting)
            found[-1].size = found[-1].size if meeting else distance(before, expected).tensor
            found[-1].moves, before = before - after, after
        return found, before

    def _carried_on(self, meeting: Mapping[Value, Pair]) -> Array:
        changes = {value: pair.substituted(self._arrays[value]) for value, pair in meeting.items()}
        self._fixed |= changes
        changed = self._evaluated(changes, self._values)
        self._arrays |= changed
        self._twins = {value: pair for value, pair in self._twins.items() if value not in changed} | dict(
            meeting
        )
        return self.tap

    # Values

    def _array(self, value: Value) -> Array:
        if value in self._arrays:
            return self._arrays[value]
        return self._span.known[value] if value in self._span.known else self._span.compute(value, ())

    def _onward(
        self, changes: Mapping[Value, Array], values: Sequence[Value]
    ) -> Iterator[tuple[Value, Array]]:
        """Those that `changes` change; with no arrays yet, all."""
        changed = dict(changes)
        for value in values:
            if (
                value not in changed
                and value not in self._fixed
                and (value not in self._arrays or not changed.keys().isdisjoint(value.reads))
            ):
                sources = [
                    each and (changed[each] if each in changed else self._array(each))
                    for each in value.sources
                ]
                with np.errstate(all="ignore"):
                    changed[value] = self._span.compute(value, sources)
                yield value, changed[value]

    def _evaluated(self, changes: Mapping[Value, Array], values: Sequence[Value]) -> dict[Value, Array]:
        return {**changes, **dict(self._onward(changes, values))}

    def _rows(self, value: Value) -> tuple[Rows, ...]:
        return self._span.rows.get(value.graph, ())

    def _twin_of(self, value: Value, array: Array, factor: float = 1.0) -> Pair | None:
        if array.dtype.kind != "f":
            return None
        near = (
            each
            for each in self._pairing.pairs(array, self._rows(value), factor)[:4]
            if each.distance <= 30 * self._tolerance
        )
        # An operation that changes nothing gives upstream one value twice, and the later one says more.
        latest = sorted(near, key=lambda each: -self._points.index(each.point))
        return next((each for each in latest if each.error(array, factor) <= self._tolerance), None)

    def _twin(self, value: Value) -> Pair | None:
        if value not in self._twins:
            self._twins[value] = self._twin_of(value, self._arrays[value])
        return self._twins[value]

    # Where they part

    def _wrong(self) -> tuple[list[Value], set[Call]]:
        """On each side, all that the other does not hold, and from which nothing is computed that it does."""
        reached, wrong, shown = set(self._span.ends), list[Value](), list[Call]()
        cleared = set[Value]()
        for value in reversed(self._values):
            if value in cleared:
                cleared.update(value.reads)
            elif (
                value in self._live
                and (twin := self._twin(value))
                and not (value in self._span.ends and twin.point.shows is not self._calls[-1])
            ):
                cleared.update(value.reads)
                shown += [twin.point.shows] if twin.point.shows else twin.point.call.reads
            elif value in reached and value in self._live:
                wrong.append(value)
            reached.update(value.reads)
        right = set[Call]()
        while shown:
            if (call := shown.pop()) not in right:
                right.add(call)
                shown += call.reads
        return wrong[::-1] or list(self._span.ends), set(self._calls) - right

    def _groups(self, wrong: Sequence[Value]) -> list[list[Value]]:
        """Each node with its like in the graphs of other pieces or tokens."""
        groups: dict[object, list[Value]] = {}
        for value in (
            each
            for each in wrong
            if each in self._arrays and self._arrays[each].dtype.kind == "f" and self._arrays[each].size
        ):
            groups.setdefault(self._roles[value], []).append(value)
        return list(groups.values())

    def _meeting(self, wrong: Sequence[Value], open_: set[Call]) -> dict[Value, Pair]:
        """The first wrong nodes that are meant to hold a value of upstream's, and which."""
        groups = [
            each
            for each in self._groups(wrong)
            if not is_move(each[0]) or self._reshapes(each[0]) or each[0] in self._span.ends
        ]
        for group in groups[:_MOST_NODES_TRIED]:
            first = max(group, key=lambda value: self._arrays[value].size)
            pairs = [
                each
                for each in self._pairing.pairs(self._arrays[first], self._rows(first))
                if each.point.stage != "its input" or is_move(first) or each.point.shows
            ]
            near = [each for each in pairs[:2] if each.distance < _NEAR]
            if (
                near
                and (near[0].point.shows or near[0].point.call) in open_
                and near[0].distance < _NEAR / 5
                and not is_move(first)
            ):
                return self._alike(group, first, near[0])
            earliest = sorted(
                (each.point for each in pairs if each.point.call in open_), key=self._points.index
            )
            before = [each.point for each in pairs if each.point.shows and each.point.shows not in open_]
            others = [*earliest[:_MOST_POINTS_TRIED], *sorted(before, key=self._points.index)[-2:]]
            far = (
                each
                for point in others
                for each in self._pairing.plainly(self._arrays[first], self._rows(first), point)
            )
            for pair in itertools.chain(near, far):
                if self._confirms(meeting := self._alike(group, first, pair), open_):
                    return meeting
            if near and (near[0].point.shows or near[0].point.call) in open_ and not is_move(first):
                return self._alike(group, first, near[0])
        return {}

    def _reshapes(self, value: Value) -> bool:
        """It moves values, and does not give just those that it was given."""
        sizes = [math.prod(each.shape) for each in value.reads if each in self._live]
        return value.tensor.op != "IM2COL" and (
            sizes != [math.prod(value.shape)] or value.tensor.op in ("ROLL", "GET_ROWS", "CONCAT")
        )

    def _alike(self, group: Sequence[Value], first: Value, pair: Pair) -> dict[Value, Pair]:
        found = {first: pair}
        for value in (each for each in group if each is not first):
            array, rows = self._arrays[value], self._rows(value)
            own = [
                each
                for each in self._pairing.pairs(array, rows)
                if each.point is pair.point and each.distance < _NEAR
            ]
            if own := own or self._pairing.plainly(array, rows, pair.point):
                found[value] = own[0]
        return found

    def _confirms(self, meeting: Mapping[Value, Pair], open_: set[Call]) -> bool:
        """Whether the graph soon computes, from upstream's value, another that upstream computes from it."""
        point = next(iter(meeting.values())).point
        if any(value in self._span.ends for value in meeting):
            return point.shows is self._calls[-1]
        changes = {value: pair.substituted(self._arrays[value]) for value, pair in meeting.items()}
        first = min(each.graph for each in meeting)
        onward = self._onward(
            changes, [each for each in self._values if each.graph == first or len(meeting) == 1]
        )
        tried = 0
        for value, array in onward:
            if is_move(value) and value not in self._span.ends:
                continue
            twin = self._twin_of(value, array)
            later = (
                twin
                and self._points.index(twin.point) > self._points.index(point)
                and twin.point.call in open_
            )
            if twin and (later or (value in self._span.ends and twin.point.shows is self._calls[-1])):
                return True
            if (tried := tried + 1) == _LOOK_AHEAD:
                break
        return False

    def _parting(self, wrong: Sequence[Value], open_: set[Call], meeting: Mapping[Value, Pair]) -> Parting:
        last = next(iter(meeting), self._span.ends[-1])
        behind = set(ancestry([last], self._span.known))
        nodes = [
            each
            for each in wrong
            if each in behind and (each.graph == last.graph or not meeting or len(meeting) == 1)
        ] or [last]
        point = meeting[last].point if meeting else self._points[-1]
        reached, calls = {point.shows or point.call}, list[Call]()
        for call in (each for each in reversed(self._calls) if each in open_):
            if call in reached:
                calls.insert(0, call)
                reached.update(call.reads)
        blamed, lacking = self._blamed(nodes, calls, point)
        nodes = nodes if blamed in nodes else [blamed, *nodes]
        sources = [each for node in nodes for each in node.reads if each in self._live and each not in nodes]
        agreed = (
            max(sources, key=lambda each: each.number, default=None),
            max(reached - set(calls), key=lambda each: each.number, default=None),
        )
        arrays = {
            each: self._array(each)
            for node in nodes
            if "ATTN" in node.tensor.op or "SOFT_MAX" in node.tensor.op
            for each in node.reads
        }
        size = meeting[last].error(self._arrays[last]) if meeting else math.inf
        return Parting(nodes, calls, blamed, agreed, arrays, self._rows(last), size, lacking=lacking)

    def _blamed(
        self, nodes: Sequence[Value], calls: Sequence[Call], point: Point
    ) -> tuple[Value, Call | None]:
        """The node to name, and the call that is missing before it, if that is the fault."""
        last, sizes = nodes[-1], {each.value.size for each in calls}
        computing = [each for each in nodes if not is_move(each) and not self._is_scaled_early(each)]
        if not computing and calls and (not is_move(last) or self._twin(last)):
            return self._readers(last)[0], calls[0]
        if not computing:
            moved = (each for each in nodes if self._reshapes(each) and math.prod(each.shape) in sizes)
            return next(moved, last), None
        if swapped := self._misread(computing[0]):
            return swapped, None
        # It is meant to be upstream's call, and reads a value that upstream first does something else to.
        for way in map(self._way_from_a_twin, computing[0].reads if computing[0] is last else ()):
            shown = way and self._twins[way[0]].point.shows  # type: ignore[union-attr]
            if (
                shown
                and len(way) > 1
                and (skipped := [each for each in calls if shown in each.reads and each is not point.call])
            ):
                return way[1], skipped[0]
        return computing[0], None

    def _readers(self, value: Value) -> list[Value]:
        return [each for each in self._values if value in each.reads] or [value]

    def _way_from_a_twin(self, value: Value) -> list[Value]:
        """The node that computed a value of upstream's, and then the nodes that only moved it to here."""
        way = [value]
        while is_move(way[0]) and len(way[0].reads) == 1 and way[0].reads[0] in self._arrays:
            way.insert(0, way[0].reads[0])
        nodes: list[Value] = [each for each in way if isinstance(each, Node)]
        return nodes if nodes and nodes[0] in self._arrays and self._twin(nodes[0]) else []

    def _is_scaled_early(self, value: Value) -> bool:
        """It is upstream's but for one of upstream's own factors, which the two apply in different places."""
        numbers = {
            scale_of(call) if is_attention(call) else call.settings.get("other")
            for call in self._calls
            if call.name in ("mul", "div") or is_attention(call)
        }
        factors = {
            each**power
            for each in numbers
            if isinstance(each, float) and 0 < each != 1
            for power in (1, -1, 0.5, -0.5)
        }
        return any(self._twin_of(value, self._arrays[value], each) for each in factors)

    def _misread(self, node: Value) -> Value | None:
        """A source with the right values and two of its axes swapped, which pairing by value cannot see."""
        for source in (each for each in node.reads if each in self._arrays and node in self._arrays):
            array = self._arrays[source]
            for axes in (
                each
                for each in itertools.combinations(range(4), 2)
                if array.shape[each[0]] == array.shape[each[1]] > 1
            ):
                if any(
                    self._twin_of(*each) for each in self._onward({source: array.swapaxes(*axes)}, [node])
                ):
                    while source.tensor.op == "SCALE" and source.reads[0] in self._arrays:
                        source = source.reads[0]
                    return source
        return None
