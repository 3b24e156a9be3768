"""Finds the taps in a program's graphs as it runs, and says where each lies."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dumps import Dump
from dumps.format import Array
from parity.capture.candidates import Candidate, View, row_count
from parity.capture.live import Live
from parity.capture.pieces import by_role, joined
from parity.capture.program import Captured, Program
from parity.capture.stream import label
from parity.errors import ParityError
from parity.graph import operations
from parity.graph.flow import Flow
from parity.graph.values import Node, Value, ancestry
from parity.match.matching import Matcher

_ROOM_PER_TAP, _SPARE_ROOM = 8, 64 << 20  # a program may give so many times its taps' values, and then these
_STOPPED = "the program was stopped, as it had given many times the bytes of all taps"


@dataclass(frozen=True)
class Located:
    """A tap in a program's graphs."""

    view: View
    cropped: bool = True

    @property
    def values(self) -> tuple[Value, ...]:
        return self.view.candidate.of

    def tensor(self, arrays: Mapping[Value, Array]) -> Array:
        return self._holding(arrays).tensor(self.cropped)

    def padding(self, arrays: Mapping[Value, Array]) -> Array:
        """The rows beyond the tap's."""
        return self._holding(arrays).rows[row_count(self.view.shape) :]

    def _holding(self, arrays: Mapping[Value, Array]) -> View:
        return replace(
            self.view, candidate=self.view.candidate.holding([arrays[each] for each in self.values])
        )

    @property
    def arrays(self) -> dict[Value, Array]:
        """What each of its values held when it was found."""
        whole, axis = self.view.candidate.value, self.view.candidate.axis
        if len(self.values) == 1:
            return {self.values[0]: whole}
        ends = np.cumsum([each.shape[-1] if axis else math.prod(each.shape[:-1]) for each in self.values])
        pieces = np.split(whole, ends[:-1], axis)
        return {value: piece.reshape(value.shape) for value, piece in zip(self.values, pieces, strict=True)}


@dataclass(frozen=True)
class InGraphs:
    flow: Flow
    taps: Mapping[str, Located]
    results: Mapping[str, Located]
    notes: Sequence[str] = field(default_factory=list)

    @classmethod
    def of(cls, matcher: Matcher, flow: Flow, notes: Sequence[str] = ()) -> "InGraphs":
        taps = {
            tap: Located(matcher.found[tap].view, matcher.cropped(tap))
            for tap in matcher.taps
            if tap in matcher.found
        }
        results = {}
        for result, same in matcher.targets.results.items():
            if name := next((each for each in (result, *same) if each in taps), None):
                results[result] = taps[name]
        return cls(flow, taps, results, notes)

    @property
    def result_values(self) -> list[Value]:
        return [value for each in self.results.values() for value in each.values]

    def results_of(self, arrays: Mapping[Value, Array]) -> Dump:
        return Dump({name: each.tensor(arrays) for name, each in self.results.items()})

    def rival(self) -> tuple[str, str] | None:
        """A result that is not flagged, and a flagged output of its shape which has nothing to do with any result."""
        own = set(ancestry(self.result_values))
        for name, result in ((name, value) for name, each in self.results.items() for value in each.values):
            flagged = self.flow.graphs[result.graph].flagged
            if not any(result in ancestry([each], [result]) for each in flagged):
                for other in (each for each in flagged if each not in own and each.shape == result.shape):
                    return name, label(other)
        return None

    def goes_on(self) -> tuple[str, str | None] | None:
        """A result that its graph changes further, and what the program has flagged as its output in place of it."""
        own = set(ancestry(self.result_values))
        for name, located in self.results.items():
            for result in located.values:
                graph, same, changed = self.flow.graphs[result.graph], {result}, set[Value]()
                for value in (
                    each for each in graph.values if each not in own and each.number > result.number
                ):
                    if not changed.isdisjoint(value.reads):
                        changed.add(value)
                    elif not same.isdisjoint(value.reads):
                        (same if _only_moves(value, result) else changed).add(value)
                if changed and not set(located.values) & set(
                    ancestry(set(self.result_values) - set(located.values))
                ):
                    instead = [
                        each for each in graph.flagged if each in changed and same.isdisjoint(graph.flagged)
                    ]
                    return name, label(instead[-1]) if instead else None
        return None


def _only_moves(value: Value, result: Value) -> bool:
    moves = not isinstance(value, Node) or value.tensor.op in (*operations.MOVES, "SET_ROWS")
    return moves and value.tensor.op != "GET_ROWS" and math.prod(value.shape) >= math.prod(result.shape)


def find_in(
    captured: Captured, matcher: Matcher, flow: Flow, read: Callable[[Live], list[Candidate]]
) -> tuple[Matcher, InGraphs]:
    """`matcher` is still empty. `read` runs a graph, and gives its tensors that may be taps."""
    with captured.running() as program:
        matcher, stopped = _as_it_runs(program, captured, matcher, flow, read)
        matcher.finish()
        if not matcher.found:
            raise NoTap(
                f"{program.name} ran {program.count} ggml graphs, and none holds a tap of this model on "
                "this input.\nCheck that the command loads {file} and encodes the whole input."
            )
    return matcher, InGraphs.of(matcher, flow, [_STOPPED] * stopped)


class NoTap(ParityError):
    pass


def _as_it_runs(
    program: Program, captured: Captured, empty: Matcher, flow: Flow, read: Callable[[Live], list[Candidate]]
) -> tuple[Matcher, bool]:
    """The program is left waiting once it has given the output, and so never reaches its decoder."""
    matcher, seen, shapes = empty, list[Candidate](), empty.targets.shapes
    size, room = (
        math.prod(shapes[matcher.output]),
        _ROOM_PER_TAP * sum(map(math.prod, shapes.values())) + _SPARE_ROOM,
    )

    def in_pieces() -> Matcher:
        whole = type(empty)(empty.targets, ordered=True)
        whole.add([each for pieces in by_role(seen) for each in joined(pieces)])
        return whole

    for live in program.graphs():
        found = read(live)
        if captured.tries_again and found:
            live.finish()
            captured = replace(captured, tries_again=False)
            if not all(np.isfinite(flow.results.real[each]).all() for each in flow.graphs[-1].results):
                continue
        seen += found
        if sum(each.value.size for each in seen) > room:
            return in_pieces() if captured.in_pieces else matcher, True
        if captured.in_pieces or not found:
            continue
        matcher.add(found)
        if matcher.output in matcher.found:
            return matcher, False
        sizes = ([each.value.size for each in pieces] for pieces in by_role(seen) if pieces[-1] in found)
        completed = any(sum(each[:-1]) < size <= sum(each) for each in sizes if len(each) > 1)
        if completed and (whole := in_pieces()).output in whole.found:
            return whole, False
    program.require_an_orderly_end()
    return in_pieces() if captured.in_pieces else matcher, False
