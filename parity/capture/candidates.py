"""Tensors that may be taps, and the ways in which one can hold a tap's rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dumps.format import Array
from parity.graph.values import Leaf, Value

Shape = tuple[int, ...]

_LOST_ROWS = 2  # a tensor this much too short is still the tap, and fails for it
_SAMPLED_ROWS = 96


class Role(NamedTuple):
    """Where in a model a value is. It has no node's number, since a graph for another piece may have a node more."""

    family: Leaf | None = None  # its graph's first weight
    weight: Leaf | None = None  # the latest that it is computed from
    kind: str = ""
    nth: int = 0  # of those that have all these alike


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    value: Array  # in the engine's own layout and type; it may lie on disk
    of: tuple[Value, ...] = ()  # in a program's graphs; one for each piece of the input
    role: Role = field(default_factory=Role)  # the same for its like in a graph of another piece
    axis: int = 0  # along which its pieces are joined: 0 as rows, or -1

    @property
    def graphs(self) -> tuple[int, ...]:
        return tuple(each.graph for each in self.of)

    def holding(self, pieces: Sequence[Array]) -> "Candidate":
        """With these arrays in place of those of its values."""
        rows = (each.reshape(-1, each.shape[-1]) if self.axis == 0 else each for each in pieces)
        return replace(self, value=np.concatenate(list(rows), self.axis) if pieces[1:] else pieces[0])


def row_count(shape: Shape) -> int:
    return math.prod(shape[:-1])


def row_range(shape: Shape) -> tuple[int, int]:
    """How many rows a tensor that holds this tap may have. Short audio may be padded to a whole window."""
    return max(1, row_count(shape) - _LOST_ROWS), max(2 * row_count(shape), 4096)


@dataclass(frozen=True, eq=False)
class View:
    """A candidate, read as the rows of a tap of this shape."""

    candidate: Candidate
    shape: Shape
    transposed: bool = False

    @property
    def extra(self) -> int:
        """Its rows beyond the tap's; negative if it lacks some."""
        return self.candidate.value.size // self.shape[-1] - row_count(self.shape)

    @property
    def rows(self) -> Array:
        value = self.candidate.value
        return (value.squeeze().swapaxes(-1, -2) if self.transposed else value).reshape(-1, self.shape[-1])

    def sample(self) -> tuple[Array, Array]:
        """Row numbers that it shares with the tap, and those rows. They are enough to tell what it is."""
        count = row_count(self.shape)
        at = np.linspace(0, max(0, count - 1 - _LOST_ROWS), min(count, _SAMPLED_ROWS)).round().astype(int)
        return at, self.rows[at].astype(np.float64)

    def tensor(self, cropped: bool = True) -> Array:
        """In the tap's shape if its rows allow that."""
        rows = self.rows[: row_count(self.shape) + self._unpadded_extra()] if cropped else self.rows
        rows = np.ascontiguousarray(rows, np.float64 if rows.itemsize == 8 else np.float32)
        return rows.reshape(self.shape) if len(rows) == row_count(self.shape) else rows

    def _unpadded_extra(self) -> int:
        """An input that is padded with zeros shows where it ends, which may be a frame or two late."""
        if self.extra <= 0 or not any(isinstance(each, Leaf) for each in self.candidate.of):
            return 0
        filled = np.flatnonzero(self.rows[row_count(self.shape) :].any(axis=1))
        count = int(filled[-1]) + 1 if len(filled) else 0
        return count if count <= _LOST_ROWS and count < self.extra else 0


def views(candidate: Candidate, shape: Shape) -> Iterator[View]:
    """Channels last or next to last, with any axes of chunks before them; or the very count of values, flat."""
    width, size = shape[-1], candidate.value.size
    sizes, (fewest, most) = [each for each in candidate.value.shape if each != 1], row_range(shape)
    if not fewest * width <= size <= most * width:
        return
    if sizes[-1:] == [width] or (len(sizes) < 2 and size == math.prod(shape)):
        yield View(candidate, shape)
    if sizes[-2:-1] == [width]:
        yield View(candidate, shape, transposed=True)
