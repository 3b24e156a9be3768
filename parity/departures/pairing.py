"""Which of upstream's values a node holds, whatever the order of its axes, and whichever rows it has."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from dumps.format import Array
from dumps.masks import HIDING
from parity.departures.points import Point

_SAMPLED, _WIDEST_HEAD, _MOST_AXES = 64, 512, 5
Crop = tuple[int, int, int] | None  # an axis, a start and an end


@dataclass(frozen=True)
class Rows:
    """Which of upstream's rows a graph computes."""

    start: int
    count: int  # any more that it has are padding
    padded: int
    of: int


@dataclass(frozen=True)
class Way:
    """Of reading an array as a flat run of values."""

    crop: Crop
    order: tuple[int, ...]
    interleaved: bool = False  # the two halves of its last axis, as llama.cpp's rotations have them

    def of(self, array: Array) -> Array:
        """A view, if the array's last axis is packed."""
        view = _cropped(array, self.crop).transpose(self.order)
        return view.reshape(*view.shape[:-1], 2, -1).swapaxes(-1, -2) if self.interleaved else view


@dataclass(frozen=True)
class Pair:
    point: Point
    distance: float  # on a sample
    ours: Way
    theirs: Way

    def error(self, array: Array, factor: float = 1.0) -> float:
        ours = self.ours.of(array)
        theirs = _visible(self.theirs.of(self.point.value).reshape(ours.shape))
        return _relative(_visible(ours) / factor if factor != 1 else _visible(ours), theirs)

    def substituted(self, array: Array) -> Array:
        """The node's array, with upstream's values in it."""
        changed = np.array(array, np.float64, order="C")
        view = self.ours.of(changed)
        view[...] = self.theirs.of(self.point.value).reshape(view.shape)
        return changed


def _visible(values: Array) -> Array:
    return values if values.min(initial=0) > HIDING else np.where(values <= HIDING, 0, values)


@np.errstate(all="ignore")
def _relative(found: Array, wanted: Array) -> float:
    return float(
        np.nan_to_num(
            np.linalg.norm((found - wanted).ravel("K")) / np.linalg.norm(wanted.ravel("K")),
            nan=np.inf,
            posinf=np.inf,
        )
    )


def _cropped(array: Array, crop: Crop) -> Array:
    array = array.squeeze()
    return array[(slice(None),) * crop[0] + (slice(*crop[1:]),)].squeeze() if crop else array


def _crops(array: Array, shares: Iterable[tuple[int, int, int]]) -> list[Crop]:
    """Each axis that a start and a count of so many rows divide evenly."""
    found: list[Crop] = [None]
    for start, count, whole in (each for each in shares if 0 < each[1] < each[2]):
        for axis, size in enumerate(array.squeeze().shape):
            if not (size * start % whole or size * count % whole):
                found.append((axis, size * start // whole, size * (start + count) // whole))
    return list(dict.fromkeys(found))


@cache
def _places(size: int) -> Array:
    return np.random.default_rng(0).integers(size, size=_SAMPLED)


def _samples(
    array: Array, crops: Sequence[Crop], interleaved: bool = False
) -> Iterator[tuple[int, Way, Array]]:
    for crop in crops:
        view = _cropped(array, crop)
        orders = (
            itertools.permutations(range(view.ndim)) if view.ndim <= _MOST_AXES else [tuple(range(view.ndim))]
        )
        ways = [Way(crop, order) for order in orders] if view.size > 1 else []
        if interleaved and view.ndim > 1 and view.shape[-1] % 2 == 0 and view.shape[-1] <= _WIDEST_HEAD:
            ways += [Way(crop, way.order, True) for way in ways if way.order[-1] == view.ndim - 1]
        for way in ways:
            yield (
                view.size,
                way,
                _visible(
                    np.nan_to_num(
                        way.of(array).flat[_places(view.size)], nan=1e30, neginf=HIDING, posinf=1e30
                    )
                ),
            )


class Pairing:
    def __init__(self, points: Sequence[Point]) -> None:
        self._points = points
        self._indexes: dict[tuple[Rows, ...], dict[int, tuple[list[tuple[Point, Way]], Array]]] = {}

    def _index(self, rows: tuple[Rows, ...]) -> dict[int, tuple[list[tuple[Point, Way]], Array]]:
        if rows not in self._indexes:
            found = defaultdict[int, list[tuple[tuple[Point, Way], Array]]](list)
            for point in self._points:
                crops = _crops(point.value, ((each.start, each.count, each.of) for each in rows))
                for size, way, sample in _samples(point.value, crops, interleaved=True):
                    found[size] += [((point, way), sample)] if np.ptp(sample) > 0 else []
            self._indexes[rows] = {
                size: ([key for key, _ in each], np.stack([sample for _, sample in each]))
                for size, each in found.items()
                if each
            }
        return self._indexes[rows]

    def pairs(self, array: Array, rows: tuple[Rows, ...], factor: float = 1.0) -> list[Pair]:
        """For each point of its size, the ways that bring the two nearest. The nearest comes first."""
        index, best = self._index(rows), dict[Point, Pair]()
        for size, ours, sample in _samples(
            array, _crops(array, ((0, each.count, each.padded) for each in rows))
        ):
            keys, samples = index.get(size, ([], np.zeros((0, _SAMPLED))))
            distances = np.linalg.norm(samples - sample / factor, axis=1) / np.linalg.norm(samples, axis=1)
            for (point, theirs), distance in zip(keys, distances.tolist(), strict=True):
                if point not in best or distance < 0.9 * best[point].distance - 1e-9:
                    best[point] = Pair(point, distance, ours, theirs)
        return sorted(best.values(), key=lambda pair: pair.distance)

    def plainly(self, array: Array, rows: tuple[Rows, ...], point: Point) -> list[Pair]:
        """With nothing alike to go by: the ways in which the two have one shape, or else their own orders."""
        found, flat = list[Pair](), list[Pair]()
        for crop in _crops(array, ((0, each.count, each.padded) for each in rows)):
            shape = _cropped(array, crop).shape
            ours = Way(crop, tuple(range(len(shape))))
            for other, theirs in self._index(rows).get(math.prod(shape), ([], None))[0]:
                if other is point and not theirs.interleaved:
                    (found if theirs.of(point.value).shape == shape else flat).append(
                        Pair(point, math.inf, ours, theirs)
                    )
        return (found or flat)[:3]
