"""An operation's exact result, and beside each value the size of the error that an honest kernel may make there.

That size is a standard deviation from a model of the rounding. Equal inputs round alike, so their errors add up
faster than the model says. So it is never less than the error that an emulation of the kernel really makes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dumps.format import Array
from parity.graph import operations
from parity.graph.operations.attention import Head, heads_of
from parity.graph.operations.elementwise import GATES, UNARY, halves
from parity.graph.operations.rope import Rope
from parity.graph.operations.table import repeated
from parity.graph.rounding import (
    BILINEAR,
    PRODUCTS,
    UNITS,
    Rounding,
    attention_with_f16_sums,
    beyond,
    from_a_table,
    operands,
    rounded,
    slip_of_block_sums,
    variance_of_rounding,
)
from parity.graph.tensor import FLOATS, INTEGERS, Tensor

F32, F16 = UNITS["f32"], UNITS["f16"]
GATED = (*GATES, "SWIGLU_OAI", "SWIGLU_CLAMP")
ELEMENTWISE = frozenset(
    {*UNARY, *GATED, "XIELU", "LEAKY_RELU", "CLAMP", "SCALE", "SQR", "SQRT", "LOG", "SIN", "COS"}
    | {"ADD", "ADD1", "SUB", "MUL", "DIV"}
)
_SUMS = ("SUM", "SUM_ROWS", "MEAN", "CUMSUM", "POOL_1D", "POOL_2D", "COL2IM_1D")
_NORMS = ("NORM", "RMS_NORM", "L2_NORM", "GROUP_NORM")
# Kernels work these out as a difference from 1, so the error does not shrink with the result.
_NEAR_ONE = ("TANH", "SIGMOID", "HARDSIGMOID", "ELU", "EXPM1", "SOFTPLUS", "LOG")
_NEAR_X = ("GELU", "GELU_ERF", "GELU_QUICK", "SILU", "HARDSWISH")
_LONGEST_RUN = 4096  # terms that any kernel adds one after another
_PIECE = 1 << 18  # values of a weight


@dataclass(frozen=True)
class Estimate:
    values: Array
    noise: Array | None = None  # None: these are given, or are integers
    bias: Array | None = None  # an error that the kernel is known to make
    likely: Array | None = None  # the error that it makes if it is the kernel that was emulated

    def each(self, change: Callable[[Array], Array]) -> "Estimate":
        others = (None if each is None else change(each) for each in (self.noise, self.bias, self.likely))
        return Estimate(change(self.values), *others)


def _exactly(tensor: Tensor, *sources: Any) -> Array:
    return operations.compute(tensor, sources, np.float64)


def finite(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0)


def _row_size(x: Array) -> Array:
    return np.asarray(np.sqrt(np.mean(x * x, -1, keepdims=True)))


def _of_a_sum(total: Array, squares: Array, terms: int, lanes: int = 0) -> Array:
    """Of adding terms in sequence, given the sum of their squares. With `lanes`, in that many sums of f16."""
    size, alike = np.abs(total), finite(total * total / squares)  # as many equal terms would give the same
    # Partial sums may outgrow the total, and equal terms are all rounded the same way.
    noise = F32 * (2 + math.sqrt(terms) + min(terms, _LONGEST_RUN) / 6) * np.sqrt(squares)
    noise += F32 * (math.sqrt(terms) + alike / 2) * size
    if lanes:
        steps = 1 + terms / lanes
        noise += F16 * np.sqrt(steps * (squares + size * size) / 2) + F16 * alike / lanes / 4 * size
        noise += 2.0**-25 * math.sqrt(terms)  # f16's finest step
    return np.asarray(noise)


def _of_positive_terms(terms: int) -> float:
    """The relative error of their sum in float32, kept in several lanes."""
    return F32 * (4 + math.sqrt(terms) + min(terms, _LONGEST_RUN) / 16)


def _depth(op: str, weight: Array, x: Array) -> int:
    """How many terms make up one value."""
    if op in PRODUCTS or op == "OUT_PROD":
        return int(weight.shape[3 if op in PRODUCTS else 2])
    if op == "SSM_CONV":
        return int(x.shape[3])
    return int(weight.size // weight.shape[{"CONV_TRANSPOSE_1D": 2, "CONV_TRANSPOSE_2D": 1}.get(op, 0)])


def _product(tensor: Tensor, sources: Sequence[Any], rounding: Rounding) -> Estimate:
    weight, x, *rest = sources
    stored = tensor.sources[0]
    inputs, weights = beyond(rounding.inputs, tensor.sources[1]), beyond(rounding.weights, stored)
    x = x.astype(np.float64)
    squares, variance = x * x, variance_of_rounding(x, inputs, rounding.on_gpu)
    taken = rounded(x, inputs).astype(np.float64)
    if rounding.on_gpu and stored and stored.type not in (*FLOATS, "q8_0"):
        variance *= 6  # it multiplies by the codes, and takes their offset away with an unrounded sum
    if tensor.op == "MUL_MAT_ID":
        used = np.unique(rest[0][(rest[0] >= 0) & (rest[0] < weight.shape[1])])
        if 0 < len(used) <= weight.shape[1] // 4:
            weight, rest = (
                weight[:, used],
                [np.where(np.isin(rest[0], used), np.searchsorted(used, rest[0]), -1)],
            )
    # A scale, or a conversion that truncates, moves all terms alike.
    drift = max((UNITS.get(each, F16) for each in inputs + weights), default=0) * (
        4 if rounding.on_gpu else 0.5
    )
    terms = _depth(tensor.op, weight, x)
    slip = slip_of_block_sums(x) if stored and stored.type in ("q4_1", "q5_1") and "q8_0" in inputs else None

    def of_piece(piece: Array, part: Tensor) -> tuple[Array, Array, Array]:
        def times(left: Array, right: Array) -> Array:
            return _exactly(part, left, right, *rest)

        wide = piece.astype(np.float64, order="C")
        made = exact = times(wide, x)
        spread = (drift * exact) ** 2
        if weights:
            made = times(rounded(piece, weights), taken)
            spread += times(variance_of_rounding(wide, weights, rounding.on_gpu), squares)
        elif inputs:
            made = times(wide, taken)
        if slip is not None:
            offsets = np.repeat(wide.reshape(-1, 32).min(-1), 32).reshape(wide.shape)
            spread += finite(times(offsets, slip)) ** 2
        peak = np.abs(exact)
        if rounding.lanes and tensor.op in PRODUCTS:  # an f16 sum is as coarse as it ever gets large
            for eighths in range(1, 8):
                peak = np.maximum(peak, np.abs(times(wide, x * (np.arange(terms) < terms * eighths / 8))))
        wide *= wide
        if inputs:
            spread += times(wide, variance)
        summing, error = _of_a_sum(peak, times(wide, squares), terms, rounding.lanes), finite(made - exact)
        return exact, np.hypot(np.maximum(np.sqrt(spread), np.abs(error)), summing), error

    if tensor.op not in PRODUCTS:
        return Estimate(*of_piece(weight, tensor)[:2])
    step = max(64, _PIECE * weight.shape[2] // max(weight.size, 1))
    pieces = (weight[:, :, start : start + step] for start in range(0, weight.shape[2], step))
    found = [of_piece(each, replace(tensor, shape=(*tensor.shape[:3], each.shape[2]))) for each in pieces]
    exact, noise, error = (np.concatenate(each, -1) for each in zip(*found, strict=True))
    return Estimate(exact, noise, likely=error if inputs and not rounding.on_gpu else None)


def _of_rounded_queries(variance: Array, shares: Array, k: Array, v: Array) -> Array:
    """A query's error moves all its scores at once, so it acts through the covariance of keys and values."""
    k, v, shares = (
        np.asarray(each, np.float32) for each in ((k - k.mean(0)).T.copy(), v - v.mean(0), shares)
    )
    found = np.empty((len(shares), v.shape[1]))
    for row, share in enumerate(shares):
        covariance = (k * share) @ v - np.outer(k @ share, share @ v)
        found[row] = variance[row] @ np.square(covariance, dtype=np.float64)
    return found


def _of_a_head(head: Head, rounding: Rounding) -> tuple[Array, Array]:
    scores, v = head.scores(), head.v
    if not scores.size:
        return np.zeros((len(scores), v.shape[1])), np.zeros((len(scores), v.shape[1]))
    q, k, width = head.q.astype(np.float64), head.k, head.q.shape[1]
    size = finite(scores) ** 2
    total = head.weights(scores)
    shares = scores / total
    exact, terms = shares @ v, (q * head.scale) ** 2 @ (k * k).T
    # Of each score, apart from the others.
    relative = sum(UNITS[each] ** 2 for each in rounding.weights) * (4 if rounding.on_gpu else 1)
    wobble = F32**2 * (4 * width * terms + (width + 16) * size + 16 * (1 + head.soft_cap**2)) + relative * (
        terms + 1
    )
    if rounding.lanes and (rounding.on_gpu or rounding.lanes > 1):  # the scores are f16 sums too
        wobble += F16**2 * (2 + width / rounding.lanes / 2) * (terms + size)
    wobble *= shares * shares
    variance = 2 * (wobble @ (v * v) + wobble.sum(-1, keepdims=True) * exact * exact)
    if rounding.inputs:
        moved = variance_of_rounding(q, rounding.inputs, rounding.on_gpu) * head.scale**2
        variance += _of_rounded_queries(moved, shares, k, v) * (4 if rounding.on_gpu else 1)
    keys, squares = len(v), (shares * shares) @ (v * v)
    summing = _of_a_sum(exact, squares, keys, min(rounding.lanes, 1)) + F32 * min(
        keys, _LONGEST_RUN
    ) / 4 * np.abs(exact)
    return exact, np.sqrt(variance + summing**2 + 4 * relative * exact * exact)


def _attention(tensor: Tensor, sources: Sequence[Any], rounding: Rounding) -> Estimate:
    exact, noise = np.empty(tensor.shape), np.empty(tensor.shape)
    for batch, number, head in heads_of(np.float64, *sources[:6], **operations.arguments(tensor)):
        for rows, block in head.blocks():
            exact[batch, rows, number], noise[batch, rows, number] = _of_a_head(block, rounding)
    taken = operands(tensor, sources, rounding)
    if not rounding.lanes:
        made = operations.compute(tensor, taken, np.float32) if rounding.inputs else exact
        return Estimate(exact, np.maximum(noise, finite(np.abs(made - exact))))
    # An f16 sum drops terms that are small beside it, which is no noise. On the CPU their order is known,
    # unless a single query's keys are shared among threads.
    lost = finite(attention_with_f16_sums(tensor, taken) - exact)
    q, _, v = (each for each in tensor.sources[:3] if each)
    if not rounding.on_gpu and not rounding.weights and q.shape[2] > 1 and v.type == "f16":
        return Estimate(exact, noise, lost)
    return Estimate(exact, np.maximum(noise, np.maximum(np.abs(lost), _row_size(lost))))


def _of_a_norm(tensor: Tensor, x: Array, y: Array, on_gpu: bool) -> Array:
    if tensor.op in ("RMS_NORM", "L2_NORM"):
        return np.asarray(_of_positive_terms(x.shape[3]) * np.abs(y))
    settings, noise = operations.arguments(tensor), np.empty(y.shape)
    step = -(-x.shape[1] // settings.get("groups", 1))
    axes = (1, 2, 3) if tensor.op == "GROUP_NORM" else (3,)
    for group in (np.s_[:, start : start + step] for start in range(0, x.shape[1], step)):
        values = x[group].astype(np.float64)
        mean, variance = values.mean(axes, keepdims=True), values.var(axes, keepdims=True)
        offset = np.abs(mean) / np.sqrt(variance + settings["eps"])
        unit, size = _of_positive_terms(values.size // mean.size), np.abs(y[group])
        # A GPU takes the variance as the mean square less the squared mean.
        noise[group] = unit * (offset + size) + 4 * F32 * (_row_size(y[group]) + on_gpu * offset**2 * size)
    return noise


def _of_a_softmax(tensor: Tensor, sources: Sequence[Any], y: Array) -> Array:
    size = np.abs(finite(sources[0]) * tensor.real(0), dtype=np.float64)
    if len(sources) > 1 and (mask := sources[1]) is not None:
        places = (np.arange(wanted) % had for wanted, had in zip(y.shape, mask.shape, strict=True))
        size += np.abs(finite(mask[np.ix_(*places)]))
    size += (size * y).sum(-1, keepdims=True)
    return np.asarray(y * (_of_positive_terms(y.shape[3]) + 4 * F32 * size))


def _of_a_rotation(tensor: Tensor, sources: Sequence[Any], y: Array, on_gpu: bool) -> Array:
    rope, noise = Rope(**operations.arguments(tensor)), np.zeros(y.shape)
    angles = rope.angles(sources[1], y.shape[1], sources[2] if len(sources) > 2 else None, np.float64)
    # Each frequency is a power of one rounded ratio.
    turn = F32 * (4 + np.abs(angles) * (4 + 2 * rope.ladder()[1])) * (8 if on_gpu else 1)
    first, second = rope.halves
    noise[..., first] = noise[..., second] = turn * np.hypot(y[..., first], y[..., second])
    return noise


def _of_an_activation(tensor: Tensor, sources: Sequence[Any], y: Array) -> Array:
    x, up, name = sources[0], np.ones((), np.float32), tensor.op
    if name in GATED:
        x, up = halves(x, sources[1] if len(sources) > 1 else None, operations.arguments(tensor)["swapped"])
        up, name = np.abs(up) + (name == "SWIGLU_OAI"), GATES.get(name, "SILU")
    x, y = np.abs(x, dtype=np.float64), np.abs(y)
    if name in ("EXP", "EXPM1"):
        y = y * (1 + x / 2)
    if name in ("SIN", "COS", "XIELU"):
        return np.asarray(8 * F32 * (y + 2 + x))
    if name == "SCALE":
        return np.asarray(2 * F32 * (y + abs(tensor.real(1))))
    return np.asarray(8 * F32 * (y + up * (x if name in _NEAR_X else name in _NEAR_ONE)))


def _of_row_sums(tensor: Tensor, x: Array, y: Array) -> Array:
    mode, size = (operations.arguments(tensor).get(name) for name in ("mode", "size"))
    if mode == "max":
        return np.zeros(y.shape)
    terms = int(np.prod(size)) if size else x.size if tensor.op == "SUM" else x.shape[3]
    squares = _exactly(tensor, np.square(x, dtype=np.float64))
    return _of_a_sum(y, squares / terms if mode or tensor.op == "MEAN" else squares, terms)


def _of_anything_else(tensor: Tensor, sources: Sequence[Any], y: Array, rounding: Rounding) -> Array:
    op, first = tensor.op, tensor.sources[0] if tensor.sources else None
    if op in ELEMENTWISE:
        noise = _of_an_activation(tensor, sources, y)
        if not rounding.table:
            return noise
        # The table is made in float32, so an entry near a tie may be either neighbour.
        errors = (np.abs(from_a_table(tensor, sources, slip) - y) for slip in (-4 * F32, 4 * F32))
        return np.asarray(noise + finite(np.maximum(*errors)))
    if op in _NORMS:
        return _of_a_norm(tensor, sources[0], y, rounding.on_gpu)
    if op == "NORM_AFFINE":
        x, weight, bias = sources[:3]
        plain = _exactly(tensor, x, np.ones_like(weight), np.zeros_like(bias))
        scaled = np.abs(weight) * (_of_a_norm(tensor, x, plain, rounding.on_gpu) + 2 * F32 * np.abs(plain))
        return np.asarray(scaled + 2 * F32 * np.abs(y))
    if op in _SUMS:
        return _of_row_sums(tensor, sources[0], y)
    if op == "SOFT_MAX":
        return _of_a_softmax(tensor, sources, y)
    if op == "ROPE":
        return _of_a_rotation(tensor, sources, y, rounding.on_gpu)
    if op == "TIMESTEP_EMBEDDING":
        return np.broadcast_to(16 * F32 * (1 + np.abs(sources[0]).reshape(-1, 1)), y.shape)
    if op == "UPSCALE" and operations.arguments(tensor)["mode"] != "nearest":  # its places are float32
        reach = np.abs(sources[0]).max((2, 3), keepdims=True).max((0, 1), keepdims=True)
        return np.broadcast_to(2 * F32 * (4 + max(sources[0].shape[2:])) * reach, y.shape)
    if op == "ARANGE":
        return np.asarray(4 * F32 * (np.abs(y) + abs(tensor.real(0))))
    if first and first.type not in (*FLOATS, *INTEGERS):  # decoding is a product and a sum
        return np.asarray((F16 if rounding.on_gpu else 4 * F32) * (np.abs(y) + _row_size(y)))
    is_exact = op in operations.MOVES and not (first and first.type in INTEGERS)
    return np.zeros(y.shape) if is_exact else np.asarray(2 * F32 * np.abs(y))


def of_arithmetic(tensor: Tensor, sources: Sequence[Any], rounding: Rounding) -> Estimate:
    """Before the result is stored in its type."""
    if tensor.type in INTEGERS or not tensor.size:
        return Estimate(_exactly(tensor, *sources))
    if tensor.op in BILINEAR:
        return _product(tensor, sources, rounding)
    if tensor.op == "FLASH_ATTN_EXT":
        return _attention(tensor, sources, rounding)
    exact = _exactly(tensor, *sources)
    return Estimate(exact, _of_anything_else(tensor, sources, exact, rounding))


def stored(estimate: Estimate, tensor: Tensor, rounding: Rounding) -> Estimate:
    if rounding.result == "f32" or not estimate.values.size:
        return estimate
    exact, formats = estimate.values, (rounding.result,)
    noise = np.sqrt(variance_of_rounding(finite(exact), formats, rounding.on_gpu))
    if rounding.result in FLOATS and (rounding.on_gpu or tensor.op not in (*operations.MOVES, "SET_ROWS")):
        noise *= 2  # it may truncate, or round twice
    noise = np.maximum(noise, finite(np.abs(rounded(exact, formats) - exact)))
    return replace(estimate, noise=noise if estimate.noise is None else np.hypot(noise, estimate.noise))


def inherited(tensor: Tensor, sources: Sequence[Estimate | None], exact: Array) -> Array:
    """What the noise of its sources becomes in an operation's result."""
    values: list[Any] = [each and each.values for each in sources]
    noisy = {slot: each.noise for slot, each in enumerate(sources) if each and each.noise is not None}
    if tensor.op in (*operations.MOVES, *_SUMS, "ACC", "ADD_ID", "DIAG_MASK_INF"):
        return finite(_exactly(tensor, *noises(sources)))

    def change(slot: int, step: Array) -> Array:
        moved = [each if place != slot else each + step for place, each in enumerate(values)]
        return finite(np.abs(_exactly(tensor, *moved) - exact))

    variance, rng = np.zeros(exact.shape), np.random.default_rng(0)
    for slot, noise in noisy.items():
        if tensor.op in ELEMENTWISE:  # far enough to each side to meet any kink that the kernel may have met
            variance += (np.maximum(change(slot, 8 * noise), change(slot, -8 * noise)) / 8) ** 2
        else:  # errors that are apart, and errors that are all of one sign
            apart = change(slot, noise * rng.choice([-1.0, 1.0], noise.shape))
            variance += apart**2 + _row_size(apart) ** 2 + change(slot, noise * np.sign(values[slot])) ** 2
    if tensor.op == "MUL" and len(noisy) == 2:  # both may be off at once, as in x * STEP(x) near zero
        variance += (8 * repeated(noisy[1], exact.shape) * noisy[0]) ** 2
    return np.asarray(np.sqrt(variance))


def noises(sources: Sequence[Estimate | None]) -> list[Any]:
    """To be moved as the values are. Indices stay."""

    def noise_of(source: Estimate) -> Array:
        if source.noise is not None or source.values.dtype.kind == "i":
            return source.values if source.noise is None else source.noise
        return np.broadcast_to(0.0, source.values.shape)

    return [each and noise_of(each) for each in sources]
