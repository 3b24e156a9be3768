"""The ways in which a leaf may be laid out from upstream's tensors: one in any order of its axes, or rows of several."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from dumps.format import Array
from parity.graph.tensor import Shape, decoded
from parity.graph.values import Leaf

NEAR = 0.6  # a relative error that no weight type reaches
_RUN, _RUNS = 256, 4  # a sample is runs of whole blocks
_COLUMNS, _NARROWEST = 64, 16  # by which a row is known
_ALIKE = 0.7  # a cosine
_MOST_PAIRS = 1 << 24  # of rows, compared at once
_MOST_SEARCHED = 1 << 29


@dataclass(frozen=True)
class Derived:
    """What upstream computes from its weights alone, or from nothing, and the plain numbers that it multiplies by."""

    tensors: Mapping[str, Array] = field(default_factory=dict)
    factors: Sequence[float] = ()


class Pool:
    """Upstream's tensors. Those that it derives are sought only when they are asked for, as that runs it."""

    def __init__(
        self, shapes: Mapping[str, Shape], read: Callable[[str], Array], derive: Callable[[], Derived]
    ) -> None:
        self._shapes, self._read, self._derive = shapes, read, derive

    @cached_property
    def derived(self) -> Derived:
        return self._derive()

    def shapes(self, derived: bool) -> Mapping[str, Shape]:
        more = {name: each.shape for name, each in self.derived.tensors.items()} if derived else {}
        return {**self._shapes, **more}

    def __getitem__(self, name: str) -> Array:
        return self._read(name) if name in self._shapes else self.derived.tensors[name]


@dataclass(frozen=True, eq=False)
class Part:
    """Some of a leaf's rows."""

    name: str
    order: tuple[int, ...]  # of the tensor's axes
    at: Array | None = None  # the leaf's rows, and the tensor's; None is all of them, in their order
    found: Array | None = None
    change: Callable[[Array], Array] | None = None  # what is folded into it

    def rows(self, pool: Pool, width: int) -> Array:
        rows = pool[self.name].transpose(self.order).reshape(-1, width)
        rows = rows if self.found is None else rows[self.found]
        return self.change(rows.astype(np.float64)) if self.change else rows


@dataclass(frozen=True)
class Arrangement:
    parts: Sequence[Part]
    how: str = ""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(part.name for part in self.parts))

    def values(self, pool: Pool, leaf: Leaf) -> Array:
        """As rows. Those that are in no part are the leaf's own if it is an input, and else zeros."""
        width = leaf.shape[-1]
        if self.parts[0].at is None:
            return self.parts[0].rows(pool, width)
        found = [part.rows(pool, width) for part in self.parts]
        whole = np.zeros(
            (math.prod(leaf.shape[:-1]), width),
            np.result_type(np.float32, *(np.float64 for each in found if each.itemsize > 4)),
        )
        if sum(map(len, found)) < len(whole) and (
            leaf.stored.type == "f32" or self.names[0] not in pool.shapes(False)
        ):
            whole[...] = leaf.compute().reshape(whole.shape)
        for part, rows in zip(self.parts, found, strict=True):
            whole[part.at] = rows
        return whole


@np.errstate(all="ignore")
def distance(found: Array, wanted: Array) -> float:
    wanted = wanted.astype(np.float32)
    return float(
        np.nan_to_num(np.linalg.norm(found - wanted) / np.linalg.norm(wanted), nan=np.inf, posinf=np.inf)
    )


def _directions(rows: Array) -> Array:
    rows = np.nan_to_num(rows.astype(np.float32), posinf=0, neginf=0)
    return np.asarray(rows / (np.linalg.norm(rows, axis=-1, keepdims=True) + np.float32(1e-30)))


def _starts(size: int) -> list[int]:
    return sorted({size * n // _RUNS // _RUN * _RUN for n in range(_RUNS)})


class Finder:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._samples: dict[str, dict[tuple[int, ...], Array]] = {}
        self._rows: dict[tuple[str, int], dict[tuple[int, ...], Array]] = {}

    def resembles(self, leaf: Leaf) -> bool:
        first = self._read(leaf, 0, min(leaf.shape[-1] * 4, math.prod(leaf.shape))).reshape(
            -1, leaf.shape[-1]
        )
        return any(self._whole(leaf, False)) or any(self._nearest(row, False) for row in first)

    def arrangements(self, leaf: Leaf, rows: Array, derived: bool, is_table: bool) -> Iterator[Arrangement]:
        yield from self._whole(leaf, derived)
        if parts := self._by_rows(rows, derived, is_table):
            yield Arrangement(parts, "joined" if len(parts) > 1 else "by rows")

    @staticmethod
    def _read(leaf: Leaf, start: int, count: int) -> Array:
        size, stored = math.prod(leaf.shape), leaf.stored
        return decoded(stored.data(start * stored.size // size, count * stored.size // size), stored.type)

    def _whole(self, leaf: Leaf, derived: bool) -> Iterator[Arrangement]:
        """The nearest, and the one that points most nearly its way."""
        size = math.prod(leaf.shape)
        own = np.concatenate([self._read(leaf, start, min(_RUN, size - start)) for start in _starts(size)])
        names = [name for name, shape in self._pool.shapes(derived).items() if math.prod(shape) == size]
        known = [(Part(name, order), each) for name in names for order, each in self._sampled(name).items()]
        if not known:
            return
        samples, own = np.stack([each for _, each in known]), np.nan_to_num(own, posinf=0, neginf=0)
        gaps, cosines = np.linalg.norm(samples - own, axis=1), np.abs(_directions(samples) @ _directions(own))
        for best in dict.fromkeys([gaps.argmin(), cosines.argmax()]):
            if cosines[best] > (_ALIKE / 2 if derived else _ALIKE):
                yield Arrangement([known[best][0]])
        raised = np.linalg.norm(samples + 1 - own, axis=1)
        if raised.min() < gaps.min() / 2:
            part = known[raised.argmin()][0]
            yield Arrangement([Part(part.name, part.order, change=lambda rows: 1 + rows)], "with 1 added")

    def _sampled(self, name: str) -> dict[tuple[int, ...], Array]:
        if name not in self._samples:
            tensor = self._pool[name]
            at = np.concatenate(
                [np.arange(start, min(start + _RUN, tensor.size)) for start in _starts(tensor.size)]
            )
            long = [axis for axis, size in enumerate(tensor.shape) if size > 1]
            short = [axis for axis in range(tensor.ndim) if axis not in long]
            orders = [(*short, *each) for each in itertools.islice(itertools.permutations(long), 120)]
            self._samples[name] = {
                each: np.nan_to_num(tensor.transpose(each).flat[at].astype(np.float32)) for each in orders
            }
        return self._samples[name]

    def _matrices(self, width: int, derived: bool) -> Iterator[tuple[Part, Array]]:
        """Each tensor that has rows or columns of this width, with their first values."""
        for name, shape in self._pool.shapes(derived).items() if width >= _NARROWEST else ():
            if (name, width) not in self._rows:
                plain, orders = tuple(range(len(shape))), []
                if len(shape) > 1:
                    orders += [plain] * (width in (shape[-1], math.prod(shape[1:])))
                    orders += [(*plain[:-2], plain[-1], plain[-2])] * (shape[-2] == width)
                self._rows[name, width] = {
                    each: self._pool[name].transpose(each).reshape(-1, width)[:, :_COLUMNS].astype(np.float32)
                    for each in orders
                }
            yield from ((Part(name, order), each) for order, each in self._rows[name, width].items())

    def _nearest(self, row: Array, derived: bool) -> tuple[Part, Array] | None:
        """The matrix with the row that is most like this one."""
        direction, found, best = _directions(row[:_COLUMNS]), None, _ALIKE
        for part, rows in self._matrices(len(row), derived):
            with np.errstate(all="ignore"):
                cosine = np.nan_to_num(
                    np.abs(rows @ direction) / np.sqrt(np.einsum("ij,ij->i", rows, rows))
                ).max()
            found, best = ((part, rows), cosine) if cosine > best else (found, best)
        return found

    def _by_rows(self, rows: Array, derived: bool, is_table: bool) -> list[Part]:
        """The row that fits worst so far names the next matrix, until that is none or no new one."""
        own = _directions(rows[:, :_COLUMNS])
        best = np.where(own.any(axis=1), np.float32(_ALIKE), np.float32(2))
        owner, found, parts = np.full(len(rows), -1), np.zeros(len(rows), int), list[Part]()
        while best.min() < 2 and (nearest := self._nearest(rows[best.argmin()], derived)):
            part, theirs = nearest[0], _directions(nearest[1])
            if any((each.name, each.order) == (part.name, part.order) for each in parts):
                break
            at = _likeliest(own, theirs, int(best.argmin()))
            cosines = np.abs(np.einsum("ij,ij->i", own, theirs[at]))
            better = cosines > best
            best[better], owner[better], found[better] = cosines[better], len(parts), at[better]
            parts.append(part)
        places = (np.flatnonzero(owner == number) for number in range(len(parts)))
        used = [
            (replace(part, at=at, found=found[at]), self._rows[part.name, rows.shape[1]][part.order])
            for part, at in zip(parts, places, strict=True)
            if len(at)
        ]
        if is_table:
            return [_in_order(part, len(theirs), len(rows)) for part, theirs in used]
        # Rows of zeros are padding only where there are more rows than upstream has.
        lost = (~own.any(axis=1)).sum() > sum((~theirs.any(axis=1)).sum() for _, theirs in used)
        return (
            [] if lost and len(rows) == sum(len(theirs) for _, theirs in used) else [part for part, _ in used]
        )


def _in_order(part: Part, theirs: int, ours: int) -> Part:
    """An input reads few rows of a table, so the graph would not show that the others are out of place."""
    assert part.at is not None and part.found is not None
    shift = int(np.sort(part.at - part.found)[len(part.at) // 2])
    at = np.arange(max(shift, 0), min(theirs + shift, ours))
    return replace(part, at=at, found=at - shift)


def _likeliest(own: Array, theirs: Array, known: int) -> Array:
    """For each of our rows, one of theirs. Those of a large table are taken to lie in order around a `known` one."""
    if len(own) * len(theirs) > _MOST_SEARCHED:
        return (np.arange(len(own)) - known + int(np.abs(theirs @ own[known]).argmax())).clip(
            0, len(theirs) - 1
        )
    step = max(1, _MOST_PAIRS // len(theirs))
    return np.concatenate(
        [np.abs(own[n : n + step] @ theirs.T).argmax(axis=1) for n in range(0, len(own), step)]
    )
