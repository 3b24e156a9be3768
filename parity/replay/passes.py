"""Upstream on one input: the truth, and the honest runs that give its floors."""

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from dumps.format import Array
from dumps.reference import HookedModel, Pass, rounding
from dumps.reference.ops import Activation, Edit
from dumps.reference.steps import Recorded
from dumps.taps import TapTable
from dumps.upstream import Options
from parity.errors import ParityError
from parity.faults import allowances
from parity.progress import waiting
from parity.verdict import blocks
from parity.verdict.describe import unusable
from parity.verdict.limits import (
    FLOAT32_ROUNDING,
    Floor,
    as_rows,
    distance,
    floors_of,
    limit_of,
    no_wider,
    slice_errors,
)
from parity.verdict.precision import Precision

# Upstream's front end may be this many float32 floors from ours before ours counts as wrong.
_FRONT_END_SLACK = 100
# The error of a tap of so few values, such as a classifier's scores, may be small by chance, so it gets more runs.
_FEW_VALUES, _MORE_RUNS = 32, 5
_TIE_TRIALS = 32


class Passes:
    def __init__(
        self,
        model: HookedModel,
        source: Array,
        options: Options,
        allow: Sequence[str] = (),
        types: Mapping[str, str] | None = None,
    ) -> None:
        """`allow` names known departures, which change upstream alike. `types` are those of the file's weights."""
        self.model, self.allow, self._types = model.on(source), allow, types or {}
        edits = [allowances.edit(each) for each in allow]
        self.request = Pass(source, options, edits=edits, skip=not any(edit.reshapes for edit in edits))
        self._nudges = [
            replace(rounding.NUDGED, where=edit.where)
            for each, edit in zip(allow, edits, strict=True)
            if edit.kind is Activation and allowances.rounds(each)
        ]
        self._check_front_end()

    def allowing(self, allow: Sequence[str]) -> "Passes":
        return Passes(self.model, self.request.source, self.request.options, allow, self._types)

    @property
    def table(self) -> TapTable:
        return self.model.architecture.taps

    def run(self, request: Pass, doing: str) -> Recorded:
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
    def truth(self) -> Recorded:
        """Upstream in float64, running free."""
        truth = self.run(self.request, "computing the truth in float64")
        for name, value in truth.items():
            if name not in self.table.exact and (flaw := unusable(value, value.shape)):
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
        shapes = (self.model.shapes or {}).items()
        return any(math.prod(shape) < _FEW_VALUES for name, shape in shapes if name not in self.table.exact)

    def floors_of(self, runs: Iterable[Mapping[str, Array]], truth: Mapping[str, Array]) -> dict[str, Floor]:
        return floors_of(runs, truth, [name for name in truth if name not in self.table.exact])

    def rounded(
        self, precision: Precision, vary: Callable[[rounding.Rounding], rounding.Rounding] = lambda same: same
    ) -> tuple[Edit, ...]:
        """What an honest engine rounds."""
        if why := self.model.no_floor(precision.inputs):
            raise ParityError(why)
        if precision.least and not self.model.matrices:
            self.run(replace(self.request, float64=False), "finding each step's weights")
        steps = dict.fromkeys(self.model.taps, precision.inputs)
        for step, matrices in self.model.matrices.items():
            steps[step] = precision.of_step(self._types.get(each, precision.inputs) for each in matrices)

        def within(taps: Collection[str], edit: Edit) -> Edit:
            return replace(edit, where=lambda op, place: place[0] in taps)

        edits = [
            within({step for step in steps if steps[step] == name}, edit)
            for name in dict.fromkeys(steps.values())
            for edit in rounding.declared(name, vary, self.model.rounds_weights)
        ]
        if precision.stored and precision.inputs != "f32":
            edits.append(within(steps.keys() - precision.unrounded, rounding.stored(precision.inputs, vary)))
        return (*edits, rounding.F16_SUMS) if precision.f16_sums else tuple(edits)

    def honest(self, request: Pass, precision: Precision, way: Iterable[Edit] | None = None) -> Recorded:
        """The same pass in float32, with activations rounded as the engine declares."""
        return self._honest(request, precision, self.rounded(precision), way)

    def unrounded(self, request: Pass, edits: Iterable[Edit]) -> Recorded:
        """The same pass in plain float32, with these edits too."""
        return self._honest(request, Precision(), (), edits)

    def _honest(
        self, request: Pass, precision: Precision, rounded: Iterable[Edit], way: Iterable[Edit] | None
    ) -> Recorded:
        way = rounding.HONEST_WAYS[0] if way is None else way
        way = [each for each in way if not (precision.interpreted and each is rounding.PLAIN_NORMS)]
        edits = (*self._nudges, *request.edits, *rounded, *way)
        request = replace(request, float64=False, edits=edits)
        doing = f"deriving limits for {precision.name}"
        return self.model.run(request) if request.only else self.run(request, doing)

    def honest_runs(self, request: Pass, precision: Precision) -> Iterator[Recorded]:
        """Runs that round in different places. Accumulated error is too much a matter of chance for one."""
        for way in rounding.HONEST_WAYS:
            yield self.honest(request, precision, way)
        for seed in range(1, 1 + _MORE_RUNS * self.has_few_values):
            yield self.varied(request, precision, seed)

    def varied(self, request: Pass, precision: Precision, seed: int) -> Recorded:
        """An honest run with noise of the same size and another direction."""
        rounded = self.rounded(precision, rounding.shifted(seed))
        return self._honest(request, precision, rounded, rounding.reordered(seed))

    def unwidened(
        self, floors_of_passes: Callable[["Passes"], dict[str, Floor]], own: dict[str, Floor]
    ) -> dict[str, Floor]:
        """`own` floors, which an allowance may widen only if it is a rounding. Each then says how far."""
        reshaping = [each for each in self.allow if allowances.edit(each).reshapes]
        roundings = [each for each in self.allow if each in reshaping or allowances.rounds(each)]
        found = own if len(roundings) == len(self.allow) else floors_of_passes(self.allowing(roundings))
        if len(reshaping) < len(roundings):
            plain = floors_of_passes(self.allowing(reshaping))
            ratios = {name: max(each.tensor / plain[name].tensor, 1) for name, each in found.items()}
            found = {name: replace(each, widened=ratios[name]) for name, each in found.items()}
        return {name: no_wider(floor, found[name]) for name, floor in own.items()}

    def ties(self, given: Mapping[str, Array], name: str, floors: Iterable[Floor]) -> Array:
        """The other values that noise within the limits gives a result of integers, each after its flat index."""
        size, usual = max(limit_of(floor).tensor for floor in floors), given[name].ravel()
        found = set[tuple[int, float]]()
        for seed in range(_TIE_TRIALS if usual.size else 0):
            request = replace(self.request, given=given, only=name, jitter=(seed, size))
            other = self.model.run(request)[name].ravel()
            other = other if other.shape == usual.shape else usual
            places = np.flatnonzero((other != usual) & np.isfinite(other))
            found.update(zip(places.tolist(), other[places].tolist(), strict=True))
        return np.array(sorted(found), np.float64).reshape(-1, 2)

    def rerouted(self, request: Pass, name: str, actual: Array, expected: Array, floor: Floor) -> Array:
        """`expected`, where each frame has made the choice that the engine made, if that was a near tie."""
        limit, nearest = limit_of(floor), as_rows(expected).copy()
        for seed in range(_TIE_TRIALS):
            errors = slice_errors(as_rows(actual), nearest)[1]
            if (
                floor.measure(actual, nearest.reshape(actual.shape)).within(limit)
                or np.median(errors) > limit.tensor
            ):
                break
            other = self.model.run(replace(request, only=name, jitter=(seed, limit.tensor), choices={}))[name]
            nearer = slice_errors(actual, other)[1] < errors / 2
            nearest[nearer] = as_rows(other)[nearer]
        return nearest.reshape(expected.shape)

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
            return blocks.skip_effects(
                sizes, measure, needed, None if self.table.one_stream else blocks.stacks_of(inputs)
            )
