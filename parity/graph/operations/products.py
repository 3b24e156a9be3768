"""Matrix products. A weight is widened in pieces, as a whole head of a language model would take gigabytes."""

import numpy as np

from dumps.format import Array
from parity.graph.operations.table import Result, operation
from parity.graph.tensor import Tensor

_PIECE = 1 << 20  # values
_HINTS = [0, 1, 3]  # the precision of the sums, what the weight is like, and the precision of the input


def _has_known_hint(tensor: Tensor) -> bool:
    return tensor.integer(1) in (0, 1)  # 1 says that the weight is a Hadamard matrix


def _product(out: Result, weight: Array, x: Array) -> Array:
    """[..., outputs, inputs] and [..., rows, inputs] give [..., rows, outputs]."""
    x, outputs = out.packed(x), weight.shape[-2]
    result = np.empty((*x.shape[:-1], outputs), out.dtype)
    step = max(256, _PIECE * outputs // max(weight.size, 1))
    for start in range(0, outputs, step):
        piece = out.packed(weight[..., start : start + step, :])
        np.matmul(x, piece.swapaxes(-1, -2), out=result[..., start : start + step])
    return result


@operation("MUL_MAT", ignores=_HINTS, accepts=_has_known_hint)
def mul_mat(out: Result, weight: Array, x: Array) -> Array:
    """Neighbouring matrices of `x` share one of `weight`, as grouped heads do."""
    outer, inner = weight.shape[:2]
    grouped = (outer, x.shape[0] // outer, inner, x.shape[1] // inner * x.shape[2], x.shape[3])
    return _product(out, weight[:, None], out.packed(x).reshape(grouped))


@operation("OUT_PROD")
def out_prod(out: Result, a: Array, b: Array) -> Array:
    return mul_mat(out, a.swapaxes(-1, -2), b.swapaxes(-1, -2))


@operation("MUL_MAT_ID", ignores=_HINTS, accepts=_has_known_hint)
def mul_mat_id(out: Result, experts: Array, x: Array, ids: Array) -> Array:
    """`ids` is [tokens, slots]. What an absent expert gives is NaN."""
    result: Array = np.full(out.shape[1:], np.nan, out.dtype)
    ids = ids[0, 0]
    for expert in np.unique(ids[(ids >= 0) & (ids < experts.shape[1])]):
        tokens, slots = np.nonzero(ids == expert)
        result[tokens, slots] = _product(out, experts[0, expert], x[0, tokens, slots % x.shape[2]])
    return result
