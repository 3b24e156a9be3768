"""Operations that copy values to other places, or add them there."""

import numpy as np

from dumps.format import Array
from parity.graph.operations.table import (
    Parameter,
    Result,
    choice,
    flag,
    integer,
    integers,
    operation,
    repeated,
)
from parity.graph.tensor import Layout, Tensor

_ANY = -(1 << 31)


@operation("CONT", "DUP")
def same(out: Result, x: Array) -> Array:
    return out.packed(x)


@operation("CPY")
def copy(out: Result, x: Array, destination: Array | None = None) -> Array:
    return out.packed(x)


@operation("REPEAT")
def repeat(out: Result, x: Array) -> Array:
    return out.packed(np.broadcast_to(repeated(x, out.shape), out.shape))


@operation("CONCAT", dim=choice(0, {dim: dim for dim in range(4)}))
def concat(out: Result, a: Array, b: Array, *, dim: int) -> Array:
    return np.concatenate([a, b], axis=3 - dim, dtype=out.dtype)


def _after(tensor: Tensor) -> tuple[int, ...] | None:
    """From the shapes, as an older ggml has no parameters here."""
    if not tensor.sources or not tensor.sources[0]:
        return None
    sizes = zip(tensor.shape[::-1], tensor.sources[0].shape[::-1], strict=True)
    found = tuple(size - was - tensor.integer(2 * dim) for dim, (size, was) in enumerate(sizes))
    return found if all(tensor.integer(2 * dim + 1) in (0, each) for dim, each in enumerate(found)) else None


@operation(
    "PAD",
    before=integers(0, 2, 4, 6, neutral=0, least=_ANY),
    after=Parameter([1, 3, 5, 7], _after, (0, 0, 0, 0)),
    circular=flag(8),
)
def pad(out: Result, x: Array, *, before: tuple[int, ...], after: tuple[int, ...], circular: bool) -> Array:
    axes = list(zip(before[::-1], x.shape, out.shape, strict=True))
    if circular:
        return x[np.ix_(*((np.arange(size) - start) % was for start, was, size in axes))]
    result = out.zeros()
    target = result[tuple(slice(max(start, 0), max(start + was, 0)) for start, was, _ in axes)]
    target[...] = x[tuple(slice(max(-start, 0), max(size - start, 0)) for start, _, size in axes)]
    return result


@operation("PAD_REFLECT_1D", before=integer(0), after=integer(1))
def pad_reflect(out: Result, x: Array, *, before: int, after: int) -> Array:
    return np.pad(x, [(0, 0)] * 3 + [(before, after)], mode="reflect")


@operation("ROLL", shift=integers(0, 1, 2, 3, least=_ANY))
def roll(out: Result, x: Array, *, shift: tuple[int, ...]) -> Array:
    return np.roll(x, shift[::-1], (0, 1, 2, 3))


def _picked(out: Result, table: Array, planes: tuple[Array | int, ...], rows: Array) -> Array:
    """A row that the table lacks is NaN, or 0 among integers."""
    absent = (rows < 0) | (rows >= table.shape[2])
    result = out.wide(table[(*planes, np.where(absent, 0, rows))])
    result[absent] = np.nan if result.dtype.kind == "f" else 0
    return result


@operation("GET_ROWS")
def get_rows(out: Result, table: Array, rows: Array) -> Array:
    outer, inner = np.arange(out.shape[0])[:, None, None], np.arange(out.shape[1])[:, None]
    return _picked(out, table, (outer % table.shape[0], inner), rows[0])


@operation("ADD_ID")
def add_by_id(out: Result, x: Array, table: Array, rows: Array) -> Array:
    return np.asarray(out.wide(x) + _picked(out, table, (0, 0), rows[0, 0]))


# Both are in values here, and in bytes in ggml.
_STRIDES = Parameter(
    [0, 1, 2], lambda tensor: tuple(tensor.integer(word) // tensor.block[1] for word in range(3))
)
_OFFSET = Parameter([3], lambda tensor: tensor.integer(3) // tensor.block[1], 0)


def _part(whole: Array, like: Array, strides: tuple[int, ...], offset: int) -> Array:
    return Layout(like.shape, (*strides[::-1], 1), offset).within(whole.reshape(-1))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.block[0] == 1 and all(tensor.integer(word) % tensor.block[1] == 0 for word in range(4))


@operation("SET", ignores=[4], accepts=_is_plain, strides=_STRIDES, offset=_OFFSET)
def set_part(out: Result, x: Array, part: Array, *, strides: tuple[int, ...], offset: int) -> Array:
    result = out.copy(x)
    _part(result, part, strides, offset)[...] = part
    return result


@operation("ACC", ignores=[4], accepts=_is_plain, strides=_STRIDES, offset=_OFFSET)
def add_to_part(out: Result, x: Array, part: Array, *, strides: tuple[int, ...], offset: int) -> Array:
    result = out.copy(x)
    _part(result, part, strides, offset)[...] += part
    return result


@operation("DIAG")
def diagonal(out: Result, x: Array) -> Array:
    return np.where(np.eye(x.shape[-1], dtype=bool), x, 0)


@operation(
    "TRI", keep=choice(0, dict(enumerate(["upper with diagonal", "upper", "lower with diagonal", "lower"])))
)
def triangle(out: Result, x: Array, *, keep: str) -> Array:
    gap = 0 if keep.endswith("diagonal") else 1
    return np.triu(x, gap) if keep.startswith("upper") else np.tril(x, -gap)


@operation("DIAG_MASK_ZERO", n_past=integer(0, neutral=0))
def zero_the_future(out: Result, x: Array, *, n_past: int) -> Array:
    return np.tril(x, n_past)


@operation("DIAG_MASK_INF", n_past=integer(0, neutral=0))
def mask_the_future(out: Result, x: Array, *, n_past: int) -> Array:
    return np.where(np.tri(x.shape[2], x.shape[3], n_past, dtype=bool), x, -np.inf)
