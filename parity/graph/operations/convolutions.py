"""Convolutions, pools and resizing. An image is [batch, channels, height, width]; a pair is (width, height)."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dumps.format import Array
from parity.graph.operations.products import mul_mat
from parity.graph.operations.table import Parameter, Result, choice, integer, integers, operation
from parity.graph.tensor import Shape, Tensor

Pair = tuple[int, ...]
_PATCHES = 1 << 21  # values that a direct convolution unfolds at a time
_POOL = choice(0, {0: "max", 1: "average"})
_STRIDE, _PADDING = integers(0, 1, neutral=1, least=1), integers(2, 3, neutral=0)
_DILATION = integers(4, 5, neutral=1, least=1)


def _windows(
    x: Array,
    kernel: Shape,
    places: Shape,
    stride: Pair,
    padding: Pair,
    dilation: Pair = (1, 1),
    fill: float = 0,
) -> Array:
    """A view of [batch, channels, *places, *kernel]."""
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation[::-1], strict=True)]
    margins = [
        (before, max(0, (count - 1) * step + span - before - size))
        for count, step, span, before, size in zip(
            places, stride[::-1], spans, padding[::-1], x.shape[2:], strict=True
        )
    ]
    if np.any(margins):
        x = np.pad(x, [(0, 0), (0, 0), *margins], constant_values=fill)
    every = sliding_window_view(x, tuple(spans), (2, 3))
    found = every[:, :, :: stride[1], :: stride[0], :: dilation[1], :: dilation[0]]
    return np.asarray(found[:, :, : places[0], : places[1]])


def _one_or_two(word: int, neutral: int) -> Parameter:
    def read(tensor: Tensor) -> Pair | None:
        found = tuple(tensor.integer(word + axis) for axis in range(2 if tensor.integer(6) else 1))
        return found if min(found) >= neutral else None

    return Parameter([word, word + 1], read, matters=lambda tensor: set(read(tensor) or ()) != {neutral})


@operation(
    "IM2COL",
    ignores=[6],  # it shows in the length of each pair
    accepts=lambda tensor: tensor.integer(6) == 1 or tensor.integer(6) == tensor.integer(3) == 0,
    stride=_one_or_two(0, 1),
    padding=_one_or_two(2, 0),
    dilation=_one_or_two(4, 1),
)
def im2col(out: Result, kernel: Array, x: Array, *, stride: Pair, padding: Pair, dilation: Pair) -> Array:
    """Of the kernel, only its shape counts."""
    if len(stride) == 2:
        windows = _windows(x, kernel.shape[2:], out.shape[1:3], stride, padding, dilation)
    else:
        sizes = (1, kernel.shape[3]), (1, out.shape[2])
        windows = _windows(x[0, :, :, None], *sizes, (*stride, 1), (*padding, 0), (*dilation, 1))
    return out.packed(windows.transpose(0, 2, 3, 1, 4, 5))


@operation("CONV_2D", stride=_STRIDE, padding=_PADDING, dilation=_DILATION)
def conv_2d(out: Result, kernel: Array, x: Array, *, stride: Pair, padding: Pair, dilation: Pair) -> Array:
    windows = _windows(x, kernel.shape[2:], out.shape[2:], stride, padding, dilation).transpose(
        0, 2, 3, 1, 4, 5
    )
    result, weight = out.empty(), out.packed(kernel).reshape(len(kernel), -1)
    step = max(1, _PATCHES // (out.shape[3] * weight.shape[1]))
    for image, number in np.ndindex(len(x), -(-out.shape[2] // step)):
        lines = slice(number * step, (number + 1) * step)
        patches = out.packed(windows[image, lines]).reshape(-1, weight.shape[1])
        result[image, :, lines] = (weight @ patches.T).reshape(len(kernel), -1, out.shape[3])
    return result


@operation("CONV_2D_DW", stride=_STRIDE, padding=_PADDING, dilation=_DILATION)
def depthwise(out: Result, kernel: Array, x: Array, *, stride: Pair, padding: Pair, dilation: Pair) -> Array:
    windows = _windows(out.wide(x), kernel.shape[2:], out.shape[2:], stride, padding, dilation)
    return np.asarray(np.einsum("nchwyx,cyx->nchw", windows, out.wide(kernel[:, 0])))


@operation("SSM_CONV")
def causal_depthwise(out: Result, x: Array, kernel: Array) -> Array:
    """[sequences, channels, times] gives [sequences, times, channels]."""
    windows = sliding_window_view(out.wide(x[0]), kernel.shape[3], 2)
    return np.asarray(np.einsum("sctk,ck->stc", windows, out.wide(kernel[0, 0])))


def _overlapped(columns: Array, stride: int) -> Array:
    """[times, channels, taps], added up into [channels, times]."""
    times, channels, taps = columns.shape
    result = np.zeros((channels, (times - 1) * stride + taps), columns.dtype)
    for tap in range(taps):
        result[:, tap::stride][:, :times] += columns[:, :, tap].T
    return result


@operation("COL2IM_1D", stride=integer(0, 1, least=1), channels=integer(1, least=1), padding=integer(2, 0))
def col2im(out: Result, columns: Array, *, stride: int, channels: int, padding: int) -> Array:
    signal = _overlapped(out.wide(columns).reshape(columns.shape[2], channels, -1), stride)
    return signal[:, padding : padding + out.shape[3]]


@operation(
    "CONV_TRANSPOSE_1D",
    ignores=[2],
    accepts=lambda tensor: tensor.integer(2) == 1 and tensor.shape[:2] == (1, 1),  # no dilation, and no batch
    stride=integer(0, 1, least=1),
)
def conv_transpose_1d(out: Result, kernel: Array, x: Array, *, stride: int) -> Array:
    """The kernel is [inputs, outputs, taps]."""
    columns = mul_mat(out, kernel.reshape(1, 1, kernel.shape[1], -1).swapaxes(2, 3), x.swapaxes(2, 3))
    return _overlapped(columns.reshape(x.shape[3], *kernel.shape[2:]), stride)


@operation("CONV_TRANSPOSE_2D", stride=integer(0, 1, least=1))
def conv_transpose_2d(out: Result, kernel: Array, x: Array, *, stride: int) -> Array:
    """The kernel is [inputs, outputs, height, width]."""
    result, (height, width), x = out.zeros(), x.shape[2:], out.packed(x)
    for down, across in np.ndindex(kernel.shape[2:]):
        share = out.packed(kernel[:, :, down, across].T) @ x.reshape(*x.shape[:2], -1)
        result[:, :, down::stride, across::stride][:, :, :height, :width] += share.reshape(
            len(x), -1, height, width
        )
    return result


@operation(
    "POOL_2D",
    mode=_POOL,
    size=integers(1, 2, least=1),
    stride=integers(3, 4, least=1),
    padding=integers(5, 6, neutral=0),
)
def pool_2d(out: Result, x: Array, *, mode: str, size: Pair, stride: Pair, padding: Pair) -> Array:
    """Padding counts towards an average."""
    fill = float(np.finfo(np.float32).min) if mode == "max" else 0
    windows = _windows(out.wide(x), size[::-1], out.shape[2:], stride, padding, fill=fill)
    return np.asarray(windows.max((4, 5)) if mode == "max" else windows.mean((4, 5)))


@operation("POOL_1D", mode=_POOL, size=integer(1, least=1), stride=integer(2, least=1), padding=integer(3, 0))
def pool_1d(out: Result, x: Array, *, mode: str, size: int, stride: int, padding: int) -> Array:
    """Here padding does not count towards an average."""
    pooled = pool_2d(out, x, mode=mode, size=(size, 1), stride=(stride, 1), padding=(padding, 0))
    if mode == "max":
        return pooled
    starts = np.arange(out.shape[3]) * stride - padding
    inside = np.minimum(starts + size, x.shape[3]) - np.maximum(starts, 0)
    return np.asarray(pooled * out.wide(size / np.maximum(inside, 1)))


def _nearest(x: Array, axis: int, size: int, corners: bool) -> Array:
    """Which value is the nearest is settled in float32, as in ggml."""
    spare = int(corners and min(size, x.shape[axis]) > 1)
    factor = np.float32(size - spare) / np.float32(x.shape[axis] - spare)
    places: Array = (np.arange(size, dtype=np.float32) / factor).astype(np.intp)
    return x.take(places, axis, mode="clip")


def _tent(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - distance, 0))


def _cubic(distance: Array, a: float = -0.75) -> Array:
    near = 1 + distance**2 * ((a + 2) * distance - a - 3)
    return np.asarray(np.where(distance <= 1, near, a * (distance - 1) * (distance - 2) ** 2))


def _resampled(x: Array, size: int, mode: str, corners: bool) -> Array:
    """Along the last axis."""
    was = x.shape[-1]
    spare, centre = int(corners and min(size, was) > 1), 0 if corners else 0.5
    step = (was - spare) / (size - spare)
    places = (np.arange(size) + centre) * step - centre
    stretch = max(step, 1) if mode == "antialiased bilinear" else 1
    curve: Callable[[Array], Array] = _cubic if mode == "bicubic" else _tent
    reach = 2 if mode == "bicubic" else int(np.ceil(stretch))
    taps = np.floor(places).astype(np.intp)[:, None] + np.arange(1 - reach, reach + 1)
    weights = curve(np.abs(taps - places[:, None]) / stretch)
    if (
        mode == "antialiased bilinear"
    ):  # it leaves out what lies beyond the edge, where the others repeat the edge
        weights *= (taps >= 0) & (taps < was)
        weights /= weights.sum(-1, keepdims=True)
    return np.asarray(np.einsum("...pt,pt->...p", x.take(taps, -1, mode="clip"), weights.astype(x.dtype)))


_CORNERS = 1 << 8
_RESIZING = {0: "nearest", 1: "bilinear", 2: "bicubic", 1 | 1 << 9: "antialiased bilinear"}


@operation(
    "UPSCALE",
    accepts=lambda tensor: tensor.integer(0) != 1 | 1 << 9 | _CORNERS,
    mode=Parameter([0], lambda tensor: _RESIZING.get(tensor.integer(0) & ~_CORNERS)),
    align_corners=Parameter([0], lambda tensor: bool(tensor.integer(0) & _CORNERS), False),
)
def resize(out: Result, x: Array, *, mode: str, align_corners: bool) -> Array:
    for axis in range(4 if mode == "nearest" else 2):
        x = _nearest(x, axis, out.shape[axis], align_corners and axis >= 2)
    if mode == "nearest":
        return x
    x = _resampled(out.wide(x), out.shape[3], mode, align_corners)
    return _resampled(x.swapaxes(2, 3), out.shape[2], mode, align_corners).swapaxes(2, 3)
