"""Finds each weight of a graph among upstream's by its values, and judges it against its type's error."""

import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from convert.formats import weight_types
from convert.formats.weight_check import compare_stored
from dumps.format import Array
from dumps.masks import HIDING
from parity.graph.arrangements import NEAR, Arrangement, Derived, Finder, Pool, distance
from parity.graph.folds import folded
from parity.graph.tensor import FLOATS, INTEGERS
from parity.graph.values import Leaf

_FEW_ROWS = 4
_FLOAT32 = 2.0**-22  # what computing a value in float32 may cost
_NOTICEABLE = 1e-3  # of a tensor's usual value


@dataclass(frozen=True)
class Bound:
    """What stands in for a leaf. It serves later runs too, so it holds no leaf, whose values end with their run."""

    read: Callable[[Leaf], Array]
    names: tuple[str, ...] = ()  # upstream's; with none, the leaf is used as it is
    how: str = ""  # how it differs from a plain copy of one
    type: str = "f32"  # what it was rounded to
    fault: str | None = None


class Binder:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._finder = pool, Finder(pool)
        self._bound: dict[object, Bound] = {}
        self.tables = weakref.WeakSet[Leaf]()  # those of which a graph reads only some rows

    def __call__(self, leaf: Leaf) -> Bound:
        if leaf.of_state or leaf.stored.type in INTEGERS:
            return Bound(Leaf.compute)
        if (key := (leaf.stored, leaf.shape)) not in self._bound:
            # A file's tensor is met again in the program that has loaded it.
            same = (
                leaf.stored.digest(),
                leaf.stored.type,
                leaf.shape,
                leaf in self.tables,
                leaf.tensor.is_weight,
            )
            self._bound[key] = self._bound[same] = self._bound.get(same) or self._bind(leaf)
        return self._bound[key]

    def recognises(self, leaf: Leaf) -> bool:
        """Whether it looks like one of upstream's, at a glance."""
        return self._finder.resembles(leaf)

    def _bind(self, leaf: Leaf) -> Bound:
        type, rows = leaf.stored.type, leaf.compute().reshape(-1, leaf.shape[-1])
        if type in FLOATS and is_plain(rows):
            return Bound(Leaf.compute)
        # Float32 is as sharp as the verdict, so such a leaf needs no stand-in, however it was folded.
        sharp, nearest = type in ("f32", "f64"), list[tuple[float, Bound]]()
        for way in self._ways(leaf, rows, sharp):
            values = way.values(self._pool, leaf)
            rounding, fault = _judged(leaf, rows, values)
            read = partial(_shaped, way, self._pool)
            if not fault:
                return Bound(Leaf.compute if rounding == "f32" else read, way.names, way.how, rounding)
            if not sharp or ((way.parts[0].at is None or leaf in self.tables) and _is_damaged(rows, values)):
                nearest.append((distance(rows, values), Bound(read, way.names, way.how, type, fault)))
        gap, bound = min(nearest, key=lambda each: each[0], default=(np.inf, None))
        if bound and (gap < NEAR or sharp):
            return bound
        unknown = not sharp and (leaf.tensor.is_weight or type not in FLOATS)
        return Bound(
            Leaf.compute, type=type, fault="is none of the checkpoint's tensors" if unknown else None
        )

    def _ways(self, leaf: Leaf, rows: Array, sharp: bool) -> Iterator[Arrangement]:
        """The cheap ones first. Upstream is run to see what it computes of its weights only if none of them fits."""
        plain, is_table = list[Arrangement](), leaf in self.tables
        for way in self._finder.arrangements(leaf, rows, False, is_table):
            plain.append(way)
            yield way
        # In float32 only a matrix that is like one of upstream's is worth that.
        if not leaf.tensor.lasting or (sharp and (len(rows) == 1 or all(way.how for way in plain))):
            return
        for way in self._finder.arrangements(leaf, rows, True, is_table):
            yield way
            yield from folded(way, self._pool, leaf, rows)


class AsLoaded(Binder):
    """With no checkpoint: each weight stands for itself. `foreign` are the digests of another model's matrices."""

    def __init__(self, foreign: Collection[str] = ()) -> None:
        super().__init__(Pool({}, dict[str, Array]().__getitem__, Derived))
        self._foreign = foreign

    def __call__(self, leaf: Leaf) -> Bound:
        return Bound(Leaf.compute)

    def recognises(self, leaf: Leaf) -> bool:
        return not (self._foreign and leaf.stored.digest() in self._foreign)


def is_plain(values: Array) -> bool:
    """A constant, or a mask."""
    return bool(
        (values == values.flat[0]).all() or ((values == 0) | (values == 1) | (values <= HIDING)).all()
    )


def _shaped(way: Arrangement, pool: Pool, leaf: Leaf) -> Array:
    values = way.values(pool, leaf)
    return (values if values.itemsize >= 4 else values.astype(np.float32)).reshape(leaf.shape)


def _judged(leaf: Leaf, rows: Array, values: Array) -> tuple[str, str | None]:
    """The type that explains the leaf as a rounding of `values`, or else what is wrong with it."""
    type = leaf.stored.type
    if type in ("f32", "f64") and _equal(rows, values, _FLOAT32):
        return "f32", None
    data = (rows.astype(np.float32).view(np.uint8) if type == "f64" else leaf.stored.data()).reshape(
        len(rows), -1
    )
    if not (fault := compare_stored(values, data, type.replace("64", "32")).fault):
        return type, None
    # A program may widen a weight as it loads it, and a value that was computed may round the other way.
    play = {"f16": 2.0**-10, "bf16": 2.0**-7}.get(type, _FLOAT32)
    for source in weight_types.ALL_TYPES if type in FLOATS else ():
        if source == "f32" and values.itemsize < 8:
            continue
        if (
            rows.shape[1] % weight_types.block_size(source) == 0
            and all(
                _equal(rows[part], _rounded(values[part], source), play)
                for part in (slice(_FEW_ROWS), slice(None))
            )
            and source != type
        ):
            return type if source == "f32" else source, None
    return type, fault


def _rounded(values: Array, type: str) -> Array:
    return weight_types.decode(weight_types.encode(np.nan_to_num(values), type), type).reshape(values.shape)


def _equal(rows: Array, values: Array, play: float) -> bool:
    values = values if values.itemsize >= 4 else values.astype(np.float32)
    return np.array_equal(rows, values) or bool(
        (np.abs(rows - values) <= play * np.abs(values) + 2.0**-24 * (play > _FLOAT32)).all()
    )


def _is_damaged(rows: Array, values: Array) -> bool:
    """A fold changes nearly every value. A few wrong ones may lie where this input never reaches."""
    values = values.astype(np.float64)
    wrong = ~(np.abs(rows - values) <= _NOTICEABLE * np.sqrt(np.square(values).mean()))
    return bool(wrong.any() and (np.abs(rows - values) <= _FLOAT32 * np.abs(values)).mean() > 0.5)
