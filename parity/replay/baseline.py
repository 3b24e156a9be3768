"""Upstream on one input: the truth, and the honest runs that give its floors."""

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
from parity.verdict.limits import FLOAT32_ROUNDING, Floor, distance, floors_of
from parity.verdict.precision import Precision

# Upstream's front end may be this many float32 floors from ours before ours counts as wrong.
_FRONT_END_SLACK = 100


class Baseline:
    def __init__(self, model: HookedModel, source: Array, options: Options) -> None:
        self.model = model
        self.request = Pass(source, options)

    @cached_property
    def truth(self) -> dict[str, Array]:
        """Upstream in float64, running free."""
        truth = self.model.run(self.request)
        for name, value in truth.items():
            if flaw := unusable(value, value.shape):
                raise ParityError(
                    f"upstream itself fails at {name}: {flaw}.\nCheck the checkpoint and the input."
                )
        self._check_front_end()
        return truth

    def _check_front_end(self) -> None:
        """A front end of ours that did not match upstream's would give a floor that lets anything pass."""
        if (spec := self.model.upstream.spec) is None:
            return
        source = self.request.source
        theirs, ours = self.model.features(source), self.model.features(source, upstream=False)
        allowed = _FRONT_END_SLACK * max(distance(spec(source, np.float32), ours).tensor, FLOAT32_ROUNDING)
        if theirs.shape != ours.shape or not distance(theirs, ours).tensor <= allowed:
            raise ParityError(
                "no floor can be derived for the front end: upstream's does something that our float64 one "
                "does not.\nCheck the checkpoint's front-end settings against the published model's."
            )

    def honest(self, request: Pass, precision: Precision, variant: Sequence[Edit] = ()) -> dict[str, Array]:
        """The same pass in float32, with activations rounded as the engine declares."""
        edits = (*request.edits, *rounding.declared(precision.name, precision.stored), *variant)
        return self.model.run(replace(request, float64=False, edits=edits))

    def honest_runs(self, request: Pass, precision: Precision) -> Iterator[dict[str, Array]]:
        """Runs that round in different places. Accumulated error is too much a matter of chance for one."""
        for edits in rounding.REORDERINGS:
            yield self.honest(request, precision, edits)

    def accumulated_floors(self, precision: Precision) -> dict[str, Floor]:
        """The floors for an engine that cannot be replayed."""
        return floors_of(self.honest_runs(self.request, precision), self.truth)
