"""What a tap should hold, as far as is needed to recognise it: by replay, or from a golden's sketches."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dumps.format import Array
from dumps.taps import TapTable
from parity.capture.candidates import Shape, View
from parity.verdict.sketch import Sketch, sketch

_LEAST_CHANGE = 0.02  # of a row's size; below it, the rounding of a stored tap would hide the match


@dataclass(frozen=True)
class Expected:
    errors: Callable[[Array, Array], Array]  # row numbers and rows -> each one's relative error
    value: Array | None = None

    @np.errstate(all="ignore")
    def distance(self, view: View) -> float:
        """From 0 to 1. No row counts for more than 1, so that a few wrong ones do not hide the rest."""
        errors = self.errors(*view.sample())
        return float(np.where(np.isfinite(errors), errors / (1 + errors), 1).mean())


class Guide(Protocol):
    @property
    def shapes(self) -> Mapping[str, Shape]:
        """Of every tap, in order. The last is the output."""

    @property
    def constants(self) -> Collection[str]: ...

    @property
    def table(self) -> TapTable | None:
        """The taps' names, if the architecture does not say them."""

    def knows(self, name: str) -> bool:
        """Whether a tensor of this name is judged under it, though it is not among `shapes`."""

    @property
    def replays(self) -> bool:
        """Whether what it expects depends on the taps that it is given."""

    def expect(self, tap: str, given: Mapping[str, Array]) -> Expected: ...


def lengths(rows: Array) -> Array:
    return np.asarray(np.linalg.norm(rows, axis=-1) + np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Replayed:
    """Each tap is one step of the reference from those found before it."""

    shapes: Mapping[str, Shape]
    constants: Collection[str]
    step: Callable[[str, Mapping[str, Array]], Array]
    replays: bool = True
    table: TapTable | None = None
    knows: Callable[[str], bool] = lambda name: False

    def expect(self, tap: str, given: Mapping[str, Array]) -> Expected:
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

        return Expected(errors, value)


@dataclass(frozen=True)
class Sketched:
    """Each tap is what a golden keeps of it."""

    sketches: Mapping[str, Sketch]
    constants: Collection[str]
    replays: bool = False
    table: TapTable | None = None

    def knows(self, name: str) -> bool:
        return False

    @property
    def shapes(self) -> Mapping[str, Shape]:
        return {name: each.shape for name, each in self.sketches.items()}

    def expect(self, tap: str, given: Mapping[str, Array]) -> Expected:
        def errors(at: Array, found: Array) -> Array:
            frozen, now = self.sketches[tap].frames[at], sketch(tap, found).frames
            change = np.linalg.norm(now[:, :-1] - frozen[:, :-1], axis=-1)
            return np.asarray(change / lengths(frozen[:, -1:]))

        return Expected(errors)
