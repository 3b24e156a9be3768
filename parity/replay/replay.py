"""Each step of the reference, run on the engine's own input to that step."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from dumps import Dump
from dumps.format import Array
from dumps.reference.steps import Recorded
from dumps.spool import Spool
from parity.replay.passes import Passes
from parity.verdict.align import Aligned, TapNames
from parity.verdict.blocks import WorkError, room, work, work_floor
from parity.verdict.describe import unusable
from parity.verdict.judge import Expected, Untapped, judge
from parity.verdict.limits import Floor, distance, floors_of, limit_of
from parity.verdict.precision import Precision, in_16_bits
from parity.verdict.result import Case, Row
from parity.verdict.rows import identical, measured

_NEARLY_ALL = 0.8
_OF_ITS_LIMIT = 0.02  # an error under this share of a precision's limit is not that precision's rounding
_WITH_ROOM = 0.5  # bf16's rounding can just fit under f16's limit, and would not on another input


class Replay(Expected):
    """Two passes give the verdict: the reference in float64, and an honest run beside it."""

    replays = True
    _honest: list[Recorded]
    rows: list[Row]  # the verdict on each tap, for the search for causes

    def __init__(self, passes: Passes, precision: Precision) -> None:
        self.passes, self.precision, self.model = passes, precision, passes.model
        self.table, self.taps, self.notes = passes.table, passes.model.taps, passes.model.notes

    def judged(
        self, dump: Dump, names: TapNames, untapped: Untapped | None, leave_out: Sequence[str] = ()
    ) -> Case:
        case = judge(self, dump, names, untapped, leave_out)
        self.rows, self._honest = case.rows[: len(self.taps)], []
        return case

    def meet(self, engine: Aligned) -> Aligned:
        request = replace(self.passes.request, given=engine.tensors)
        self.expected = self.passes.run(request, "replaying in float64")
        self.shapes, self.masks = self.expected.shapes, self.expected.masks
        self.engine = engine = engine.shaped(self.shapes, self.masks)
        given = engine.tensors
        if flawed := [name for name, value in given.items() if unusable(value, self.shapes[name])]:
            given = Spool((name, given[name]) for name in given if name not in flawed)
        self.request = replace(self.passes.request, given=given, choices=self.expected.choices)
        self._rerouted: dict[str, Array] = {}
        # An engine that keeps its taps in 16 bits shows that in their values. An absent tap may be like any other.
        wide = {name for name, value in given.items() if not in_16_bits(value)}
        wide = set(self.taps) if wide >= given.keys() - self.table.constants - set(self.table.exact) else wide
        self.precision = replace(self.precision, unrounded=frozenset(wide))

        def otherwise(passes: Passes) -> dict[str, Floor]:
            truth = passes.run(replace(passes.request, given=given), "replaying with less allowed")
            return passes.floors_of(self._honest_runs(self.precision, passes), truth)

        self._honest = self._honest_runs(self.precision, self.passes)
        self.floors = self.passes.unwidened(otherwise, self.passes.floors_of(self._honest, self.expected))
        self._inputs = ChainMap[str, Array](given, self.expected)  # type: ignore[arg-type]
        starts = self.table.block_inputs(self.shapes).items()
        # Skipping a block that adds nothing changes nothing.
        self.blocks = {
            name: at for name, at in starts if not np.array_equal(self.expected[name], self._inputs[at])
        }
        return engine

    def _honest_runs(self, precision: Precision, passes: Passes) -> list[Recorded]:
        request = replace(passes.request, given=self.request.given, choices=self.request.choices)
        if {*request.given, *self.table.constants} >= set(self.taps) and not passes.has_few_values:
            return [passes.honest(request, precision)]
        # Error accumulates over the steps between a sparse dump's taps.
        return list(passes.honest_runs(request, precision))

    def row(self, name: str, actual: Array) -> Row:
        expected, given = self.expected[name], self.request.given
        if name in self.table.exact:
            row, inputs = identical(name, actual, expected), self._inputs.new_child({name: expected})
            if row.status == "fail" and row.error:
                return identical(name, actual, expected, self.passes.ties(inputs, name, self.floors.values()))
            return row
        floor, turned = self.floors[name], name in self.table.turned
        row = measured(name, actual, expected, floor, turned=turned)
        if row.status != "pass" and row.error and self.model.chooses(name, given):
            self._rerouted[name] = self.passes.rerouted(self.request, name, actual, expected, floor)
            row = measured(name, actual, self._rerouted[name], floor, turned=turned)
        row.peak = float(np.abs(expected).max())
        if not np.isfinite(row.peak):
            _ = self.passes.truth  # this refuses a checkpoint on which upstream fails by itself
        # A NaN or a wrong shape cannot be replayed, so the step after it is not isolated.
        if row.status == "fail":
            row.follows = any(
                tap in self.engine.tensors and tap not in given for tap in self.model.span(name, given)[:-1]
            )
        return row

    def work(self, block: str, actual: Array) -> tuple[WorkError, WorkError] | None:
        before = self.blocks[block]
        start = {before: self.request.given[before]}
        truth, *runs = (ChainMap(start, taps) for taps in (self.expected, *self._honest))
        error = WorkError.between(actual, work(truth.new_child(self._rerouted), block, start[before]))
        return error, work_floor(runs, truth, block, before)

    def skip_effects(
        self, skipped: Sequence[str], at: Row, rows: Sequence[Row]
    ) -> list[tuple[str, Row, float]]:
        inputs = {block: self.blocks[block] for block in skipped}
        taps = ChainMap({start: self._inputs[start] for start in inputs.values()}, self.expected)
        effects = self.passes.skip_effects(self.request, taps, inputs, at.name, room(at))
        return [(block, at, effect) for block, effect in effects.items()]

    def accumulated_floor(self, name: str) -> Floor:
        return self._accumulated[name]

    @cached_property
    def _accumulated(self) -> dict[str, Floor]:
        def floors(passes: Passes) -> dict[str, Floor]:
            return passes.floors_of(passes.honest_runs(passes.request, self.precision), passes.truth)

        return self.passes.unwidened(floors, floors(self.passes))

    def float32_errors(self) -> dict[str, float]:
        # Our own architectures are known not to stray.
        if self.table.one_stream or self.model.no_floor("f32"):
            return {}
        plain = self._honest[0] if self.precision.name == "f32" else self.passes.unrounded(self.request, ())
        return {name: distance(plain[name], self.expected[name]).tensor for name in self.floors}

    @property
    def failed(self) -> bool:
        return any(row.status == "fail" for row in self.rows)

    def add_accumulated(self) -> None:
        for row in self.rows:
            if row.name in self.request.given and row.name in self.floors:
                row.accumulated = distance(self.engine.tensors[row.name], self.passes.truth[row.name]).tensor

    def finest_precision(self) -> str | None:
        """A finer precision than the declared one at which every row would pass too."""
        nearest = max(self.rows, key=lambda row: row.error.tensor if row.error and row.floor else -1)
        return next((each.name for each in self.precision.finer() if self._passes(each, nearest.name)), None)

    def coarser_precision(self) -> str | None:
        """A precision whose rounding explains the failure: every row passes it, and not by far.

        A small fault would pass it too, so nearly every step must fail.
        """
        failing, given = [row.name for row in self.rows if row.status == "fail"], self.request.given.keys()
        steps = given - self.table.constants - {self.taps[0], *self.table.exact}
        measured = set(failing) <= given & self.floors.keys()
        if not (failing and measured) or len(failing) < _NEARLY_ALL * len(steps):
            return None
        trials = ((each, most) for most in (_WITH_ROOM, 1) for each in self.precision.coarser())
        return next(
            (each.name for each, most in trials if self._passes(each, failing[-1], _OF_ITS_LIMIT, most)), None
        )

    def _passes(self, precision: Precision, first: str, least: float = 0.0, most: float = 1) -> bool:
        """The tap `first` is tried alone before the others."""
        if self.model.no_floor(precision.inputs):
            return False

        def share(name: str, floors: Mapping[str, Floor]) -> float:
            error = floors[name].measure(self.engine.tensors[name], self.expected[name])
            return error.share_of(limit_of(floors[name]))

        alone = self.passes.honest(replace(self.request, only=first), precision)
        if not least <= share(first, floors_of([alone], {first: self.expected[first]})) <= most:
            return False
        floors = self.passes.floors_of(self._honest_runs(precision, self.passes), self.expected)
        return all(share(name, floors) <= 1 for name in floors if name in self.request.given)
