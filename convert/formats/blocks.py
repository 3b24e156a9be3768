"""Where ggml's blocks keep their codes, so that other codes can be put under the same scales."""

from typing import NamedTuple

import numpy as np

from convert.checkpoint.containers import Array
from convert.formats import weight_types


class _Bits(NamedTuple):
    """Some bits of each code. Runs of `run` codes fill as many bytes from their low end up, and then the next bytes."""

    at: int  # the first byte
    width: int
    run: int


class _Layout(NamedTuple):
    bits: tuple[_Bits, ...]  # a code's low ones first
    scale_at: int = 0  # the low byte of an f16 scale


_LAYOUTS = {
    "q8_0": _Layout((_Bits(2, 8, 32),)),
    "q5_0": _Layout((_Bits(6, 4, 16), _Bits(2, 1, 1))),
    "q5_1": _Layout((_Bits(8, 4, 16), _Bits(4, 1, 1))),
    "q4_0": _Layout((_Bits(2, 4, 16),)),
    "q4_1": _Layout((_Bits(4, 4, 16),)),
    "q6_k": _Layout((_Bits(0, 4, 64), _Bits(128, 2, 32)), 208),
    "q5_k": _Layout((_Bits(48, 4, 32), _Bits(16, 1, 32))),
    "q4_k": _Layout((_Bits(16, 4, 32),)),
    "q3_k": _Layout((_Bits(32, 2, 32), _Bits(0, 1, 32)), 108),
    "q2_k": _Layout((_Bits(16, 2, 32),), 80),
}
TYPES = tuple(_LAYOUTS)


class Grid(NamedTuple):
    """Each value can be `first + code * step`, for a code from 0 to `top`."""

    first: Array
    step: Array
    top: int


def _blocks(data: Array, type: str) -> Array:
    return data.reshape(-1, weight_types.stored_size([weight_types.block_size(type)], type))


def low_bytes_of_scales(data: Array, type: str) -> Array:
    """A view, with one for each block."""
    return _blocks(data, type)[:, _LAYOUTS[type].scale_at]


def with_codes(data: Array, codes: Array, type: str) -> Array:
    blocks, codes = _blocks(data.copy(), type), np.ascontiguousarray(codes, np.uint8)
    codes = codes ^ 128 if type == "q8_0" else codes  # which alone has a sign
    for at, count, run in _LAYOUTS[type].bits:
        runs = (codes & (2**count - 1)).reshape(len(blocks), -1, 8 // count, run)
        packed = np.bitwise_or.reduce(runs << np.arange(0, 8, count, dtype=np.uint8)[:, None], axis=2)
        blocks[:, at : at + packed[0].size] = packed.reshape(len(blocks), -1)
        codes = codes >> count % 8
    return blocks.reshape(data.shape)


def grid_of(data: Array, type: str) -> Grid:
    top = 2 ** sum(each.width for each in _LAYOUTS[type].bits) - 1
    size = len(_blocks(data, type)) * weight_types.block_size(type)
    first, last = (
        weight_types.decode(with_codes(data, np.full(size, code, np.uint8), type), type) for code in (0, top)
    )
    return Grid(first, (last - first) / top, top)
