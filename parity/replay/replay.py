"""Each step of the reference, run on the engine's own input to that step."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dumps.spool import Spool
from parity.replay.baseline import Baseline
from parity.verdict import blocks
from parity.verdict.align import Aligned
from parity.verdict.blocks import Change
from parity.verdict.describe import unusable
from parity.verdict.limits import Floor, distance, floors_of, limit_of
from parity.verdict.precision import Precision
from parity.verdict.result import Row
from parity.verdict.rows import measured, tabulate

_NEARLY_ALL = 0.8
_OF_ITS_LIMIT = 0.02  # an error under this share of a precision's limit is not that precision's rounding
_WITH_ROOM = 0.5  # bf16's rounding can just fit under f16's limit, and would not on another input


class Replay:
    """Two passes give the verdict: the reference in float64, and an honest run beside it."""

    def __init__(self, baseline: Baseline, engine: Aligned, precision: Precision) -> None:
        self.baseline, self.precision, self.model = baseline, precision, baseline.model
        self.expected = baseline.run(replace(baseline.request, given=engine.tensors), "replaying in float64")
        self.engine = engine = engine.shaped(self.expected.shapes)
        flawed = [
            name for name, value in engine.tensors.items() if unusable(value, self.expected.shapes[name])
        ]
        usable = Spool(
            (name, engine.tensors[name]) for name in engine.tensors if flawed and name not in flawed
        )
        self.request = replace(baseline.request, given=usable if flawed else engine.tensors)
        self._honest = self._honest_runs(precision)
        self.floors = floors_of(self._honest, self.expected)
        table = self.model.architecture.taps
        self.rows = tabulate(self.model.taps, engine.tensors, engine.required, table, self._judged)
        self._blocks = table.block_inputs(self.expected.shapes)
        for row in self.rows:
            self._annotate(row)
        del self._honest

    @property
    def failed(self) -> bool:
        return any(row.status == "fail" for row in self.rows)

    def _honest_runs(self, precision: Precision) -> list[Spool]:
        given, constants = self.request.given, self.model.architecture.taps.constants
        if (
            all(name in given or name in constants for name in self.expected)
            and not self.baseline.has_few_values
        ):
            return [self.baseline.honest(self.request, precision)]
        # Error accumulates over the steps between a sparse dump's taps.
        return list(self.baseline.honest_runs(self.request, precision))

    def _judged(self, name: str) -> Row:
        return measured(name, self.engine.tensors[name], self.expected[name], self.floors[name])

    def _annotate(self, row: Row) -> None:
        given, expected = self.request.given, self.expected[row.name]
        row.peak = float(np.abs(expected).max())
        if not np.isfinite(row.peak):
            _ = self.baseline.truth  # this refuses a checkpoint on which upstream fails by itself
        if row.error and self._blocks.get(row.name) in given:
            before = given[self._blocks[row.name]]
            work = expected - before
            if not work.any():
                del self._blocks[row.name]  # skipping it changes nothing
                return
            floor = blocks.least_floor(work, expected)
            for run in self._honest:
                floor = floor.at_least(Change.between(blocks.work(run, row.name, before), work))
            blocks.judge_work(row, Change.between(blocks.work(given, row.name, before), work), floor)
        if row.status == "fail" and row.name in self.engine.tensors:
            # A NaN or a wrong shape cannot be replayed, so the step after it is not isolated.
            earlier = self.model.span(row.name, given)[:-1]
            row.follows = any(name in self.engine.tensors and name not in given for name in earlier)

    def see_spans(self) -> None:
        """Find what would show of each block that has no tap of its own."""
        given = self.request.given
        for at, group in blocks.unseen_blocks(self.rows, self._blocks, self.model.architecture.taps):
            starts = {self._blocks[row.name] for row in group}
            taps = ChainMap({start: given[start] for start in starts if start in given}, self.expected)
            inputs = {
                row.name: self._blocks[row.name]
                for row in group
                if not np.array_equal(taps[row.name], taps[self._blocks[row.name]])
            }
            effects = (
                self.baseline.skip_effects(self.request, taps, inputs, at.name, blocks.room(at))
                if inputs
                else {}
            )
            for row in group:
                if row.name in effects:
                    blocks.see(row, effects[row.name], at)

    def add_accumulated(self) -> None:
        for row in self.rows:
            if row.name in self.request.given:
                row.accumulated = distance(
                    self.engine.tensors[row.name], self.baseline.truth[row.name]
                ).tensor

    def finest_precision(self) -> str | None:
        """A finer precision than the declared one at which every row would pass too."""
        nearest = max(self.rows, key=lambda row: row.error.tensor if row.error else 0)
        return next((each.name for each in self.precision.finer() if self._passes(each, nearest.name)), None)

    def coarser_precision(self, confirmed: bool) -> str | None:
        """A precision whose rounding explains the failure: every row passes it, and not by far.

        A small fault would pass it too. So unless a rounding was `confirmed`, nearly every step must fail.
        """
        failing = [row.name for row in self.rows if row.status == "fail"]
        if not failing or any(name not in self.request.given for name in failing):
            return None
        steps = self.request.given.keys() - self.model.architecture.taps.constants - {self.model.taps[0]}
        if not confirmed and len(failing) < _NEARLY_ALL * len(steps):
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
            return (
                floors[name]
                .measure(self.engine.tensors[name], self.expected[name])
                .share_of(limit_of(floors[name]))
            )

        alone = self.baseline.honest(replace(self.request, only=first), precision)
        if not least <= share(first, floors_of([alone], {first: self.expected[first]})) <= most:
            return False
        floors = floors_of(self._honest_runs(precision), self.expected)
        return all(share(name, floors) <= 1 for name in self.request.given)
