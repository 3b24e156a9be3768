"""The verdict on one input: truth, floor and replay."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from dumps.format import Array
from dumps.reference import HookedModel, Pass, rounding
from dumps.reference.ops import Edit
from dumps.upstream import Options
from parity.errors import ParityError
from parity.verdict.describe import unusable
from parity.verdict.limits import FLOAT32_ROUNDING, Floor, Precision, distance, floors_of, limit_of
from parity.verdict.result import Row
from parity.verdict.rows import Aligned, measured, tabulate

# Upstream's front end may be this many float32 floors from our spec before the spec counts as wrong.
_FRONT_END_SLACK = 100


class Baseline:
    def __init__(self, reference: HookedModel, source: Array, options: Options) -> None:
        self.reference = reference
        self.request = Pass(source, options)

    @cached_property
    def truth(self) -> dict[str, Array]:
        """Upstream in float64, running free."""
        truth = self.reference.run(self.request)
        for name, value in truth.items():
            if flaw := unusable(value, value.shape):
                raise ParityError(
                    f"upstream itself fails at {name}: {flaw}.\nCheck the checkpoint and the input."
                )
        self._check_front_end()
        return truth

    def _check_front_end(self) -> None:
        """A spec that did not match upstream's front end would give a floor that lets anything pass."""
        if (spec := self.reference.upstream.spec) is None:
            return
        source = self.request.source
        theirs, ours = self.reference.features(source), self.reference.features(source, upstream=False)
        allowed = _FRONT_END_SLACK * max(distance(spec(source, np.float32), ours).tensor, FLOAT32_ROUNDING)
        if theirs.shape != ours.shape or not distance(theirs, ours).tensor <= allowed:
            raise ParityError(
                "no floor can be derived for the front end: upstream's does something that the float64 spec "
                "does not.\nCheck the checkpoint's front-end settings against the published model's."
            )

    def honest(self, request: Pass, precision: Precision, variant: Sequence[Edit] = ()) -> dict[str, Array]:
        """The same pass in float32, with activations rounded as the engine declares."""
        edits = (*request.edits, *rounding.declared(precision.name, precision.stored), *variant)
        return self.reference.run(replace(request, float64=False, edits=edits))

    def honest_runs(self, request: Pass, precision: Precision) -> Iterator[dict[str, Array]]:
        """Runs that round in different places. Accumulated error is too much a matter of chance for one."""
        for edits in rounding.REORDERINGS:
            yield self.honest(request, precision, edits)

    def accumulated_floors(self, precision: Precision) -> dict[str, Floor]:
        """The floors for an engine that cannot be replayed."""
        return floors_of(self.honest_runs(self.request, precision), self.truth)

    def replay(self, engine: Aligned, precision: Precision) -> "Replay":
        return Replay(self, engine, precision)


class Replay:
    """Each step of the reference, run on the engine's own input to that step."""

    def __init__(self, judge: Baseline, engine: Aligned, precision: Precision) -> None:
        self.judge, self.engine, self.precision = judge, engine, precision
        usable = {name: v for name, v in engine.tensors.items() if not unusable(v, judge.truth[name].shape)}
        self.request = replace(judge.request, given=usable)
        self.expected = judge.reference.run(self.request)
        self.floors = self._floors(precision)
        self.rows = tabulate(
            judge.reference.taps,
            engine.tensors,
            engine.required,
            judge.reference.architecture.taps,
            lambda name: measured(name, engine.tensors[name], self.expected[name], self.floors[name]),
        )
        for row in self.rows:
            self._annotate(row)

    def _floors(self, precision: Precision) -> dict[str, Floor]:
        if all(name in self.request.given for name in self.expected):
            return floors_of([self.judge.honest(self.request, precision)], self.expected)
        # Error accumulates over the steps between a sparse dump's taps.
        return floors_of(self.judge.honest_runs(self.request, precision), self.expected)

    def _annotate(self, row: Row) -> None:
        truth = self.judge.truth[row.name]
        row.peak = float(np.abs(truth).max())
        if row.name in self.request.given:
            row.accumulated = distance(self.engine.tensors[row.name], truth).tensor
        if row.status == "fail" and row.name in self.engine.tensors:
            # A NaN or a wrong shape cannot be replayed, so the step after it is not isolated.
            before = self.judge.reference.span(row.name, self.request.given)[:-1]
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
