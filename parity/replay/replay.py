"""Each step of the reference, run on the engine's own input to that step."""

from dataclasses import replace

import numpy as np

from parity.replay.baseline import Baseline
from parity.verdict.align import Aligned
from parity.verdict.describe import unusable
from parity.verdict.limits import Floor, distance, floors_of, limit_of
from parity.verdict.precision import Precision
from parity.verdict.result import Row
from parity.verdict.rows import measured, tabulate


class Replay:
    """Each step of the reference, run on the engine's own input to that step."""

    def __init__(self, baseline: Baseline, engine: Aligned, precision: Precision) -> None:
        self.baseline, self.engine, self.precision = baseline, engine, precision
        usable = {
            name: v for name, v in engine.tensors.items() if not unusable(v, baseline.truth[name].shape)
        }
        self.request = replace(baseline.request, given=usable)
        self.expected = baseline.model.run(self.request)
        self.floors = self._floors(precision)
        self.rows = tabulate(
            baseline.model.taps,
            engine.tensors,
            engine.required,
            baseline.model.architecture.taps,
            lambda name: measured(name, engine.tensors[name], self.expected[name], self.floors[name]),
        )
        for row in self.rows:
            self._annotate(row)

    def _floors(self, precision: Precision) -> dict[str, Floor]:
        if all(name in self.request.given for name in self.expected):
            return floors_of([self.baseline.honest(self.request, precision)], self.expected)
        # Error accumulates over the steps between a sparse dump's taps.
        return floors_of(self.baseline.honest_runs(self.request, precision), self.expected)

    def _annotate(self, row: Row) -> None:
        truth = self.baseline.truth[row.name]
        row.peak = float(np.abs(truth).max())
        if row.name in self.request.given:
            row.accumulated = distance(self.engine.tensors[row.name], truth).tensor
        if row.status == "fail" and row.name in self.engine.tensors:
            # A NaN or a wrong shape cannot be replayed, so the step after it is not isolated.
            before = self.baseline.model.span(row.name, self.request.given)[:-1]
            row.follows = any(name in self.engine.tensors for name in before)

    def finest_precision(self) -> str | None:
        """A finer precision than the declared one at which every row would pass too."""
        if any(row.status == "fail" for row in self.rows):
            return None
        for precision in self.precision.finer():
            floors = self._floors(precision)
            if all(
                floors[name].measure(value, self.expected[name]).within(limit_of(floors[name]))
                for name, value in self.request.given.items()
            ):
                return precision.name
        return None
