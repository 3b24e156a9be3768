"""Upstream on one input: the truth, and the honest runs that give its floors."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from dumps.format import Array
from dumps.reference import HookedModel, Pass, rounding
from dumps.reference.ops import Activation, Edit
from dumps.spool import Spool
from dumps.upstream import Options
from parity.errors import ParityError
from parity.progress import waiting
from parity.replay import allowances
from parity.verdict import blocks
from parity.verdict.describe import unusable
from parity.verdict.limits import FLOAT32_ROUNDING, distance
from parity.verdict.precision import Precision

# Upstream's front end may be this many float32 floors from ours before ours counts as wrong.
_FRONT_END_SLACK = 100
# The error of a tap of so few values, such as a classifier's scores, may be small by chance, so it gets more runs.
_FEW_VALUES, _MORE_RUNS = 32, 5


class Baseline:
    def __init__(
        self, model: HookedModel, source: Array, options: Options, allow: Sequence[str] = ()
    ) -> None:
        """`allow` names known departures, which change upstream in the same way."""
        self.model, self.allow = model.on(source), allow
        edits = [allowances.edit(each) for each in allow]
        self.request = Pass(source, options, edits=edits, skip=not any(edit.reshapes for edit in edits))
        self._nudges = [
            replace(rounding.NUDGED, where=edit.where)
            for each, edit in zip(allow, edits, strict=True)
            if edit.kind is Activation and allowances.rounds(each)
        ]
        self._check_front_end()

    def run(self, request: Pass, doing: str) -> Spool:
        """A whole pass, with its progress shown."""
        with waiting(doing, len(self.model.taps)) as advance:
            taps = self.model.run(request, advance)
        if len(taps) < len(self.model.taps):
            raise ParityError(
                f"upstream cannot go on after {[*taps, 'its start'][len(taps) - 1]} with the rows that --allow gives it.\n"
                "A departure that changes the number of rows there cannot be allowed; mend the engine."
            )
        return taps

    @cached_property
    def truth(self) -> Spool:
        """Upstream in float64, running free."""
        truth = self.run(self.request, "computing the truth in float64")
        for name, value in truth.items():
            if flaw := unusable(value, value.shape):
                raise ParityError(
                    f"upstream itself fails at {name}: {flaw}.\nCheck the checkpoint and the input."
                )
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

    @property
    def has_few_values(self) -> bool:
        return any(math.prod(shape) < _FEW_VALUES for shape in (self.model.shapes or {}).values())

    def rounded(
        self, precision: Precision, vary: Callable[[rounding.Rounding], rounding.Rounding] = lambda same: same
    ) -> tuple[Edit, ...]:
        """What an honest engine rounds."""
        if why := self.model.no_floor(precision.inputs):
            raise ParityError(why)
        edits = rounding.declared(precision.inputs, precision.stored, vary, self.model.rounds_weights)
        return (*edits, rounding.F16_SUMS) if precision.f16_sums else edits

    def honest(self, request: Pass, precision: Precision, way: Iterable[Edit] | None = None) -> Spool:
        """The same pass in float32, with activations rounded as the engine declares."""
        return self._honest(request, precision, self.rounded(precision), way)

    def unrounded(self, request: Pass, edits: Iterable[Edit]) -> Spool:
        """The same pass in plain float32, with these edits too."""
        return self._honest(request, Precision(), (), edits)

    def _honest(
        self, request: Pass, precision: Precision, rounded: Iterable[Edit], way: Iterable[Edit] | None
    ) -> Spool:
        edits = (*self._nudges, *request.edits, *rounded, *(rounding.HONEST_WAYS[0] if way is None else way))
        request = replace(request, float64=False, edits=edits)
        return (
            self.model.run(request)
            if request.only
            else self.run(request, f"deriving limits for {precision.name}")
        )

    def honest_runs(self, request: Pass, precision: Precision) -> Iterator[Spool]:
        """Runs that round in different places. Accumulated error is too much a matter of chance for one."""
        for way in rounding.HONEST_WAYS:
            yield self.honest(request, precision, way)
        for seed in range(1, 1 + _MORE_RUNS * self.has_few_values):
            yield self.varied(request, precision, seed)

    def varied(self, request: Pass, precision: Precision, seed: int) -> Spool:
        """An honest run with noise of the same size and another direction."""
        rounded = self.rounded(precision, rounding.shifted(seed))
        return self._honest(request, precision, rounded, rounding.reordered(seed))

    def skip_effects(
        self, request: Pass, expected: Mapping[str, Array], inputs: Mapping[str, str], tap: str, needed: float
    ) -> dict[str, float]:
        """How far skipping each block of `inputs` moves `tap` from `expected`, or a lower bound."""
        with waiting("finding what a skipped block would do") as advance:

            def measure(block: str) -> float:
                skipped, _ = expected[inputs[block]], advance()
                if block != tap:
                    given = ChainMap[str, Array]({block: skipped}, request.given)  # type: ignore[arg-type]
                    skipped = self.model.run(replace(request, float64=False, given=given, only=tap))[tap]
                return distance(skipped, expected[tap]).tensor

            sizes = {
                block: distance(expected[before], expected[block]).tensor for block, before in inputs.items()
            }
            return blocks.skip_effects(sizes, measure, needed, self.model.architecture.taps.one_stream)
