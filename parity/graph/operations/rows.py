"""Norms, sums and rankings, most of them along each row."""

import numpy as np

from dumps.format import Array
from parity.graph.operations.table import Result, choice, integer, operation, real
from parity.graph.tensor import Tensor


def _squares(x: Array) -> Array:
    return np.asarray(np.vecdot(x, x))[..., None]


def _standardized(x: Array, eps: float) -> Array:
    """It works in `x`."""
    x -= x.mean(-1, keepdims=True)
    x *= 1 / np.sqrt(_squares(x) / x.shape[-1] + eps)
    return x


@operation("NORM", eps=real(0))
def norm(out: Result, x: Array, *, eps: float) -> Array:
    return _standardized(out.copy(x), eps)


def _takes_single_rows(tensor: Tensor) -> bool:
    return all(each and each.shape == (1, 1, 1, tensor.shape[3]) for each in tensor.sources[1:3])


@operation("NORM_AFFINE", eps=real(0), accepts=_takes_single_rows)  # of CrispASR's ggml alone
def norm_affine(out: Result, x: Array, weight: Array, bias: Array, *, eps: float) -> Array:
    return np.asarray(_standardized(out.copy(x), eps) * weight + bias)


@operation("RMS_NORM", eps=real(0))
def rms_norm(out: Result, x: Array, *, eps: float) -> Array:
    x = out.copy(x)
    x *= 1 / np.sqrt(_squares(x) / x.shape[-1] + eps)
    return x


@operation("L2_NORM", eps=real(0))
def l2_norm(out: Result, x: Array, *, eps: float) -> Array:
    x = out.copy(x)
    x /= np.maximum(np.sqrt(_squares(x)), eps)
    return x


@operation("GROUP_NORM", groups=integer(0, least=1), eps=real(1))
def group_norm(out: Result, x: Array, *, groups: int, eps: float) -> Array:
    result, step = out.empty(), -(-x.shape[1] // groups)
    for start in range(0, x.shape[1], step):
        group = out.copy(x[:, start : start + step])
        result[:, start : start + step] = _standardized(group.reshape(len(x), -1), eps).reshape(group.shape)
    return result


@operation("SUM")
def total(out: Result, x: Array) -> Array:
    return np.asarray(x.sum(dtype=out.dtype))


@operation("SUM_ROWS")
def sum_rows(out: Result, x: Array) -> Array:
    return np.asarray(x.sum(-1, dtype=out.dtype))


@operation("MEAN")
def mean(out: Result, x: Array) -> Array:
    return np.asarray(x.mean(-1, dtype=out.dtype))


@operation("CUMSUM")
def running_sum(out: Result, x: Array) -> Array:
    return np.cumsum(x, -1, dtype=out.dtype)


@operation("COUNT_EQUAL")
def count_equal(out: Result, a: Array, b: Array) -> Array:
    return np.asarray(np.count_nonzero(a == b))


@operation("ARGMAX")
def argmax(out: Result, x: Array) -> Array:
    """Of equal values the last, as on ggml's CPU."""
    return np.asarray(x.shape[-1] - 1 - x[..., ::-1].argmax(-1))


@operation("ARGSORT", order=choice(0, {0: "ascending", 1: "descending"}))
def argsort(out: Result, x: Array, *, order: str) -> Array:
    return np.argsort(x if order == "ascending" else -x, kind="stable")


@operation("TOP_K")
def top_k(out: Result, x: Array) -> Array:
    """The largest first. ggml promises no order, and its CPU gives another."""
    return argsort(out, x, order="descending")[..., : out.shape[-1]]
