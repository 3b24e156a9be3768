"""What a tap should hold, as far as is needed to recognise it: by replay, or from a golden's sketches."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from dumps.format import Array
from dumps.masks import blanked, mask_of
from dumps.taps import TapTable
from parity.capture.candidates import Shape, View
from parity.graph.values import Leaf
from parity.verdict.scope import as_far_as
from parity.verdict.sketch import Sketch, sketch

_LEAST_CHANGE = 0.02  # of a row's size; below it, the rounding of a stored tap would hide the match


@dataclass(frozen=True)
class Target:
    errors: Callable[[Array, Array], Array]  # row numbers and rows -> each one's relative error
    value: Array | None = None

    @np.errstate(all="ignore")
    def distance(self, view: View) -> float:
        """From 0 to 1. No row counts for more than 1, so that a few wrong ones do not hide the rest."""
        at, rows = view.sample()
        errors = self.errors(at, blanked(rows, mask_of(rows)))
        return float(np.where(np.isfinite(errors), errors / (1 + errors), 1).mean())


@dataclass(frozen=True)
class Targets:
    table: TapTable
    shapes: Mapping[str, Shape]  # of every tap, in order; the last is the output
    cut_short: bool = field(default=False, kw_only=True)  # the model goes on after the last
    replays: ClassVar[bool] = False  # what it expects depends on the taps that it is given

    @property
    def constants(self) -> Collection[str]:
        return self.table.constants

    @property
    def results(self) -> Mapping[str, Sequence[str]]:
        return {[*self.shapes][-1]: ()} if self.cut_short else self.table.results

    def until(self, tap: str | None) -> Self:
        if tap is None:
            return self
        taps = as_far_as(tap, list(self.shapes), self.table)
        return replace(self, shapes={name: self.shapes[name] for name in taps}, cut_short=True)

    def knows(self, name: str) -> bool:
        """Whether a tensor of this name is judged under it, and so is not to be matched."""
        return bool(self.table.ordered([name])) or name in self.table.keys.values()

    def expect(self, tap: str, given: Mapping[str, Array]) -> Target:
        raise NotImplementedError


def lengths(rows: Array) -> Array:
    return np.asarray(np.linalg.norm(rows, axis=-1) + np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class ReplayedTargets(Targets):
    """Each tap is one step of the reference from those found before it."""

    step: Callable[..., Array]  # a tap, from those given; in float64 if that is asked
    is_inner_tap: Callable[[str], bool] = lambda name: False
    modules: Callable[[str], Collection[str]] = lambda tap: [""]  # those with weights, in its step
    names_of: Callable[[Leaf], Sequence[str]] = lambda leaf: ()  # the tensors of upstream's that it holds
    replays = True

    def knows(self, name: str) -> bool:
        return super().knows(name) or self.is_inner_tap(name)

    def exact_step(self, tap: str, given: Mapping[str, Array]) -> Array:
        return self.step(tap, given, float64=True)

    def expect(self, tap: str, given: Mapping[str, Array]) -> Target:
        value, taps = self.step(tap, given), list(self.shapes)
        earlier = [name for name in taps[: taps.index(tap)] if name in given and name not in self.constants]
        start = given[earlier[-1]] if earlier and tap not in self.constants else None

        def errors(at: Array, found: Array) -> Array:
            rows = value.reshape(-1, value.shape[-1])[at].astype(np.float64)
            scale = lengths(rows)
            # Neighbours on a residual stream are much alike, so an error is measured by what the step changes.
            if start is not None and start.shape == value.shape:
                change = lengths(rows - start.reshape(-1, value.shape[-1])[at])
                scale = change.clip(_LEAST_CHANGE * scale, scale)
            return np.asarray(np.linalg.norm(found - rows, axis=-1) / scale)

        return Target(errors, value)


@dataclass(frozen=True)
class SketchedTargets(Targets):
    """Each tap is what a golden keeps of it."""

    sketches: Mapping[str, Sketch]

    def expect(self, tap: str, given: Mapping[str, Array]) -> Target:
        def errors(at: Array, found: Array) -> Array:
            frozen, now = self.sketches[tap].frames[at], sketch(tap, found).frames
            change = np.linalg.norm(now[:, :-1] - frozen[:, :-1], axis=-1)
            return np.asarray(change / lengths(frozen[:, -1:]))

        return Target(errors)
