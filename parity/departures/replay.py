"""Upstream replayed on the taps of a graph that was run in float64."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dumps.format import Array
from dumps.reference.dispatched import calls_to
from dumps.spool import Spool
from parity.departures.pairing import Rows
from parity.departures.search import MOST_VALUES, Parting, Search, Span
from parity.departures.wording import Worded, worded
from parity.graph.binding import is_plain
from parity.graph.tensor import INTEGERS
from parity.graph.values import Copied, Leaf, Node, Value, ancestry
from parity.match.in_graphs import Located
from parity.match.interpreted import Interpreter
from parity.progress import waiting
from parity.replay.passes import Passes
from parity.replay.replay import Replay
from parity.verdict.blocks import WorkError
from parity.verdict.limits import FLOAT32_ROUNDING, Floor, limit_of
from parity.verdict.precision import OF_A_GRAPH
from parity.verdict.result import Row
from parity.verdict.rows import measured


@dataclass(frozen=True)
class Found:
    """A departure in one step."""

    worded: Worded
    moves: str | None  # the name under which what it adds to the tap is kept; None if that is no number


class GraphReplay(Replay):
    """A failing step passes after all if each departure in it is allowed. One that cannot be interpreted is judged
    by the program's real taps.
    """

    def __init__(
        self,
        passes: Passes,
        interpreter: Interpreter,
        located: Mapping[str, Located],
        allowed: Sequence[str],
        real_row: Callable[[str], Row],
    ) -> None:
        super().__init__(passes, OF_A_GRAPH)
        self.interpreter, self._located, self._allowed, self._real_row = (
            interpreter,
            located,
            allowed,
            real_row,
        )
        self._found: dict[str, list[Found]] = {}
        self._mended, self.moves = Spool(), Spool()
        self.used: set[str] = set()  # of the allowed ids
        self.fell_back: dict[str, str] = {}  # each such step, and why

    def row(self, name: str, actual: Array) -> Row:
        row = super().row(name, actual)
        if row.status == "pass" or name not in self._located:
            return row
        if why := self.why_inexact(name):
            self.fell_back[name] = why
            return self._real_row(name)
        if self._allowed and not row.follows and self.departures(name, row) == [] and name in self._mended:
            return super().row(name, self._mended[name])
        return row

    def work(self, block: str, actual: Array) -> tuple[WorkError, WorkError] | None:
        if block in self.fell_back:
            return None
        if block in self._mended and not self._found[block]:
            actual = actual + self._mended[block] - self.engine.tensors[block]
        return super().work(block, actual)

    def is_excused(self, name: str) -> bool:
        return name in self._mended or name in self.fell_back

    def _known(self, name: str) -> dict[Value, Array]:
        """Where its step starts, on both sides."""
        before, own = self.taps[: self.taps.index(name)], self._located[name].values
        given = [tap for tap in self.request.given if tap in self._located and tap != name]
        # A later step that does nothing has the same values.
        starts = [tap for tap in given if tap in before or self._located[tap].values != own]
        return self.interpreter.flow.taken_as_real | {
            value: array for tap in starts for value, array in self._located[tap].arrays.items()
        }

    def why_inexact(self, name: str) -> str | None:
        """Why what the program really got, with its rounding, enters this step."""
        known = self._known(name)
        values = [each for each in ancestry(self._located[name].values, known) if each not in known]
        if opaque := next((each for each in values if isinstance(each, Node) and each.is_opaque), None):
            return f"its node {opaque.index}, {opaque.tensor.op}, cannot be computed here"
        earlier = [
            tap
            for tap in self.taps[: self.taps.index(name)]
            if tap in self._located and tap not in self.table.constants
        ]
        start = min(
            (value.graph for tap in earlier[-1:] for value in self._located[tap].values), default=math.inf
        )
        copied = {each.reads[0] for each in values if isinstance(each, Copied)}
        graphs = [
            each.graph
            for each in values
            if isinstance(each, Leaf) and each not in copied and self._is_computed(each)
        ]
        return "a value passes through the program's own code" if graphs and min(graphs) > start else None

    def _is_computed(self, leaf: Leaf) -> bool:
        if leaf.of_state or leaf.tensor.is_weight or leaf.stored.type in INTEGERS:
            return False
        return not (self.interpreter.binder(leaf).names or is_plain(leaf.compute()))

    def departures(self, name: str, row: Row) -> list[Found] | None:
        """Those of a failing step that are not allowed. None if they cannot be sought."""
        if (
            name not in self._found
            and name in self._located
            and name in self.floors
            and name not in self.fell_back
        ):
            with waiting(f"pairing the nodes of {name} with upstream's calls"):
                self._seek(name, row)
        return self._found.get(name)

    def _seek(self, name: str, row: Row) -> None:
        located, known, expected, floor = (
            self._located[name],
            self._known(name),
            self.expected[name],
            self.floors[name],
        )
        made = [
            each
            for each in ancestry(located.values, known)
            if each not in known and not isinstance(each, Leaf)
        ]
        if (
            not row.limit
            or sum(math.prod(each.shape) for each in made if isinstance(each, Node)) > MOST_VALUES
        ):
            return
        if not (calls := calls_to(self.model, self.request, name)):
            return
        error = row.error.tensor if row.error else math.inf
        tolerance = min(max(error / 10, 3 * FLOAT32_ROUNDING), row.limit.tensor)
        search = Search(
            Span(located.values, known, self.interpreter.compute, located.tensor, self._rows(name)),
            calls,
            tolerance,
        )
        partings, mended = search.partings(
            expected, lambda tap: measured(name, tap, expected, floor).status == "pass"
        )
        if not partings and expected.shape == mended.shape:  # the step has no node at all
            value = located.values[0]
            reader = next(
                (each for each in self.interpreter.flow.graphs[value.graph].values if value in each.reads),
                value,
            )
            partings = [
                Parting(
                    [reader],
                    calls,
                    reader,
                    (value, None),
                    {},
                    size=error,
                    lacking=calls[0],
                    moves=mended - expected,
                )
            ]
            mended = expected
        found = self._found[name] = []
        for number, parting in enumerate(_that_matter(partings, expected, floor)):
            words = worded(parting, self.interpreter.binder)
            if (
                parting.moves is None
                or parting.moves.shape != expected.shape
                or not np.isfinite(parting.moves).all()
            ):
                found.append(Found(words, None))
            elif allowing := [each for each in self._allowed if words.is_allowed_by(each)]:
                self.used.update(allowing)
            else:
                found.append(Found(words, key := f"{name} {number}"))
                self.moves[key] = parting.moves.astype(np.float32)
        if not found:
            self._mended[name] = mended

    def _rows(self, name: str) -> dict[int, tuple[Rows, ...]]:
        """By this tap and the one before it, which may have other rows."""
        stream = [
            tap
            for tap in self.taps[: self.taps.index(name) + 1]
            if tap in self._located and tap not in self.table.constants
        ]
        found: dict[int, list[Rows]] = {}
        for tap in stream[-2:]:
            located, whole, start = self._located[tap], math.prod(self.shapes[tap][:-1]), 0
            for value in located.values:
                own = math.prod(value.shape) // self.shapes[tap][-1]
                rows = found.setdefault(value.graph, [])
                # A decoder scores only the last rows of its prompt.
                last = [
                    replace(each, start=each.start + each.count - own, count=own, padded=own)
                    for each in rows
                    if own < each.count
                ]
                rows += [Rows(start, max(0, min(own, whole - start)), own, whole), *last]
                start += own
        return {graph: tuple(dict.fromkeys(rows)) for graph, rows in found.items()}


def _that_matter(partings: Sequence[Parting], expected: Array, floor: Floor) -> Sequence[Parting]:
    """Mending what lies within the limit anyway is no finding."""

    def matters(moves: Array | None) -> bool:
        if moves is None or moves.shape != expected.shape:
            return moves is None or bool(moves.any())
        return not floor.measure(expected + moves, expected).within(limit_of(floor))

    return [each for each in partings if matters(each.moves)] or partings[-1:]
