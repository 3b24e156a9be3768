"""A front end's settings, solved for together: ports get several wrong at once.

Each stage has a measure that the later settings cannot move. The first sees only the shape of the spectrum in the
loud cells, whatever each channel's scale and offset; the second sees those two; the last sees floors and edges.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from dumps.format import Array
from dumps.front_end import SAMPLE_RATE, FrontEndSpec
from dumps.reference.ops import FrontEnd
from parity.causes.budget import Budget
from parity.faults import front_end
from parity.faults.fault import Hypothesis

Settings = Mapping[str, Any]  # by a fault's id
Measure = Callable[[Settings], float]

_FAULTS = {each.id: each for each in (*front_end.FAULTS, *front_end.MEASURED) if each.provable}
_BANK = ("mel-scale", "mel-triangles", "lowest-frequency", "highest-frequency")
_FRAMES = (
    "frames-not-centred",
    "frames-centred",
    "edges-not-snipped",
    "frame-offset",
    "hop-length",
    "frame-length",
)
_SHAPE = (
    *(*_FRAMES, *_BANK, "window-symmetry", "window-shape", "fft-size", "magnitude-spectrum", "dc-removal"),
    *("pre-emphasis", "pre-emphasis-of-the-signal", "lfr-offset", "lfr-order"),
)
_SCALE = ("filter-area", "sample-scale", "logarithm-base", "rescaling-missing")
_CMVN = ("cmvn-skipped", "cmvn-twice", "cmvn-form")
# Those that are searched by ever finer steps, with the coarsest and the finest.
_STEPS = {
    "lowest-frequency": (40.0, 1),
    "highest-frequency": (400.0, 1),
    "pre-emphasis": (0.04, 0.01),
    "frame-offset": (32, 1),
}
_MORE = {
    "sample-scale": [1 / 32768],
    "frame-offset": [-200, -120, -56, 56, 120, 200],
    "clamp-range": [4.0, 6.0, 10.0],
}
_HEARD, _EDGE, _BETTER, _SAMPLE = 2 * SAMPLE_RATE, 4, 0.9, 6e-8
_UNSET = object()


class Solver:
    def __init__(self, op: FrontEnd, actual: Array, budget: Budget) -> None:
        self._op, self._actual, self._budget = op, actual.astype(np.float64), budget
        self._open = [id for id, fault in _FAULTS.items() if fault.when(op)]

    def solve(self) -> list[Hypothesis]:
        found = self._descended({}, self._shape_error, _SHAPE, [_BANK])
        found = self._descended(found, self._scale_error, (*_SCALE, *_CMVN, "magnitude-spectrum"), [_SCALE])
        rest = [id for id in _FAULTS if id not in (*_SHAPE, *_SCALE, *_CMVN)]
        found = self._descended(found, self._whole_error, rest, [])
        left = self._whole_error(found)
        for id in list(found):
            if _BETTER * self._whole_error(fewer := self._with(found, {id: _UNSET})) <= left:
                found = fewer
        return [Hypothesis(fault, self._op, found[id]) for id, fault in _FAULTS.items() if id in found]

    def _values(self, id: str) -> list[Any]:
        more: Any = [float(f"{self._actual.flat[-1]:.7g}")] if id == "features-padded" else _MORE.get(id, [])
        return [_UNSET, *_FAULTS[id].usual(self._op), *more] if id in self._open else [_UNSET]

    def _with(self, settings: Settings, changes: Settings) -> Settings:
        return {id: value for id, value in {**settings, **changes}.items() if value is not _UNSET}

    def _descended(
        self, found: Settings, error: Measure, ids: Iterable[str], groups: Sequence[Sequence[str]]
    ) -> Settings:
        """The best single change, again and again. Settings that lean on each other change as a group."""
        singles = [{id: value} for id in ids for value in self._values(id)]
        joint = [
            dict(zip(group, each, strict=True))
            for group in groups
            for each in product(*[self._values(id) for id in group])
        ]
        least = error(found)
        while True:
            near = [{id: value} for id in found.keys() & _STEPS.keys() for value in _around(id, found[id])]
            for changes in (singles, joint, near if error == self._shape_error else []):
                tried = [each for change in changes if (each := self._with(found, change)) != found]
                errors = [error(each) * (1 + 0.01 * len(each)) for each in tried]
                if errors and min(errors) < (0.99 if changes is near else _BETTER) * least:
                    found = tried[int(np.argmin(errors))]
                    least = error(found)
                    break
            else:
                return found

    def _features(self, settings: Settings, samples: Array, **fixed: Any) -> Array:
        op = self._op
        for id, value in settings.items():
            op = _FAULTS[id].change(op, value, lambda changed: changed)
        spec: FrontEndSpec = replace(op.spec, **fixed)
        self._budget.spend(_SAMPLE * max(len(samples), spec.at_least))
        with contextlib.suppress(ValueError), np.errstate(all="ignore"):
            return spec(samples)
        return np.zeros((0, 0))

    def _loud(self, settings: Settings) -> tuple[Array, Array, Array] | None:
        """Ours and the engine's in the first seconds, away from the edges; and which cells no floor has touched."""
        ours = self._features(
            settings,
            self._op.samples[:_HEARD],
            at_least=0,
            fill=None,
            decades=self._op.spec.decades and math.inf,
        )
        rows = slice(
            _EDGE // self._op.spec.stack + 1,
            min(len(ours), len(self._actual)) - _EDGE // self._op.spec.stack - 1,
        )
        if (
            ours.shape[1:] != self._actual.shape[1:]
            or not np.isfinite(ours).all()
            or rows.stop - rows.start < _EDGE
        ):
            return None
        theirs = self._actual[rows]
        return ours[rows], theirs, theirs > np.median(theirs, axis=0)

    def _shape_error(self, settings: Settings) -> float:
        if not (cells := self._loud(settings)):
            return math.inf
        *both, loud = cells
        ours, theirs = ((each - (each * loud).sum(0) / loud.sum(0).clip(1)) * loud for each in both)
        slopes = (ours * theirs).sum(0) / (np.square(ours).sum(0) + 1e-30)
        return float(np.linalg.norm(theirs - slopes * ours) / (np.linalg.norm(theirs) + 1e-30)) + 1e-4

    def _scale_error(self, settings: Settings) -> float:
        cells = self._loud(settings)
        return float(np.abs(cells[0] - cells[1])[cells[2]].mean()) + 1e-4 if cells else math.inf

    def _whole_error(self, settings: Settings) -> float:
        ours, theirs = self._features(settings, self._op.samples), self._actual
        if ours.shape[1:] != theirs.shape[1:] or not np.isfinite(ours).all():
            return math.inf
        rows = min(len(ours), len(theirs))
        error = float(np.linalg.norm(ours[:rows] - theirs[:rows]) / np.linalg.norm(theirs))
        return (error + 1e-7) * (1 if len(ours) == len(theirs) else 2)


def _around(id: str, value: float) -> list[Any]:
    coarsest, finest = _STEPS[id]
    steps = {max(round(coarsest / 2**n / finest), 1) * finest for n in range(10)}
    return [type(value)(round(value + sign * step, 2)) for step in sorted(steps) for sign in (1, -1)]
