"""Softmax and attention, with masks, ALiBi, soft caps and sinks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dumps.format import Array
from parity.graph.operations.table import Result, operation, real

_SCORES = 1 << 18  # that are held at a time


def slope(head: int, heads: int, max_bias: float) -> float:
    """ALiBi's factor on the mask. Heads beyond a power of two fall between the others."""
    if not max_bias > 0:
        return 1.0
    whole = 1 << (heads.bit_length() - 1)
    steps = head + 1 if head < whole else head - whole + 0.5
    return float(2 ** (-max_bias * steps / whole))


def _exponentials(scores: Array, sink: float) -> Array:
    """They replace the scores, and the sum of each row's is given. A sink takes a share and has no value."""
    top = scores.max(-1, keepdims=True, initial=sink)
    top[top == -np.inf] = 0
    scores -= top
    np.exp(scores, out=scores)
    return np.asarray(scores.sum(-1, keepdims=True) + np.exp(sink - top))


def _plane(mask: Array, batch: int, head: int) -> Array:
    return np.asarray(mask[batch % mask.shape[0], head % mask.shape[1]])


@operation("SOFT_MAX", scale=real(0), max_bias=real(1, neutral=0))
def soft_max(
    out: Result,
    x: Array,
    mask: Array | None = None,
    sinks: Array | None = None,
    *,
    scale: float,
    max_bias: float,
) -> Array:
    """A row that is wholly masked is NaN. The mask may have rows to spare."""
    result, (batches, heads, rows, width) = out.empty(), out.shape
    step = max(1, _SCORES // 4 // width)
    for batch, head, number in np.ndindex(batches, heads, -(-rows // step)):
        block = slice(number * step, min(rows, (number + 1) * step))
        scores = np.multiply(x[batch, head, block], scale, out=result[batch, head, block], dtype=out.dtype)
        if mask is not None:
            bias = _plane(mask, batch, head)[block]
            scores += out.wide(bias) * slope(head, heads, max_bias) if max_bias > 0 else bias
        scores /= _exponentials(scores, -np.inf if sinks is None else float(sinks.flat[head]))
    return result


@dataclass(frozen=True)
class Head:
    """One head of attention. Each array is a matrix."""

    q: Array
    k: Array
    v: Array
    mask: Array | None
    scale: float
    slope: float
    soft_cap: float
    sink: float

    def seen_by(self, rows: slice) -> "Head":
        """Only these queries, and the keys that any of them sees."""
        if self.mask is None:
            return replace(self, q=self.q[rows])
        mask = self.mask[: len(self.q)][rows]
        seen = (mask != -np.inf).any(0)
        keys = slice(None) if seen.all() else seen
        return replace(self, q=self.q[rows], k=self.k[keys], v=self.v[keys], mask=mask[:, keys])

    def scores(self) -> Array:
        dtype, mask = self.k.dtype, self.mask
        scores: Array = np.multiply(self.q, self.scale, dtype=dtype) @ self.k.T
        if self.soft_cap:
            scores = self.soft_cap * np.tanh(scores / self.soft_cap)
        if mask is not None:
            scores += mask if self.slope == 1 else np.multiply(mask, self.slope, dtype=dtype)
            np.copyto(scores, -np.inf, where=mask == -np.inf)
        return scores

    def weights(self, scores: Array) -> Array:
        """Exponentials replace the scores, and this is what to divide each row by."""
        total = _exponentials(scores, self.sink)
        total[total == 0] = 1  # a query that sees nothing gives zeros
        return total

    def attend(self) -> Array:
        scores = self.scores()
        total = self.weights(scores)
        return np.asarray(scores @ self.v / total)

    def blocks(self, queries: int = 0) -> Iterator[tuple[slice, "Head"]]:
        step = queries or max(16, _SCORES // max(len(self.k), 1))
        for rows in (slice(start, start + step) for start in range(0, len(self.q), step)):
            yield rows, self.seen_by(rows)


def heads_of(
    dtype: type,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    sinks: Array | None = None,
    cells: Array | None = None,
    *,
    scale: float,
    max_bias: float,
    soft_cap: float,
) -> Iterator[tuple[int, int, Head]]:
    """Each with its batch and number. `cells` gives each batch its own rows of a shared cache."""
    batches, heads = q.shape[:2]

    def shared(cache: Array, batch: int, head: int) -> Array:
        rows = cache[batch * cache.shape[0] // batches, head * cache.shape[1] // heads]
        return np.ascontiguousarray(rows if cells is None else rows[np.maximum(cells[0, 0, batch], 0)], dtype)

    for batch, head in np.ndindex(batches, heads):
        bias = None if mask is None else _plane(mask, batch, head)
        if cells is not None and bias is not None:
            bias = np.where(cells[0, 0, batch] < 0, -np.inf, bias)
        sink = -np.inf if sinks is None else float(sinks.flat[head])
        keys, values, factor = shared(k, batch, head), shared(v, batch, head), slope(head, heads, max_bias)
        yield batch, head, Head(q[batch, head], keys, values, bias, scale, factor, soft_cap, sink)


# The words that are ignored hold a precision, and a bound on the keys that a query sees.
@operation(
    "FLASH_ATTN_EXT", ignores=[3, 4], scale=real(0), max_bias=real(1, neutral=0), soft_cap=real(2, neutral=0)
)
def flash_attention(
    out: Result,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    sinks: Array | None = None,
    cells: Array | None = None,
    **parameters: float,
) -> Array:
    """`q` is [batch, heads, queries, width], and the result [batch, queries, heads, width]."""
    result = out.empty()
    for batch, number, head in heads_of(out.dtype, q, k, v, mask, sinks, cells, **parameters):
        for rows, block in head.blocks():
            result[batch, rows, number] = block.attend()
    return result
