"""The seal by which a calibrated matrix shows that it is whole, and which weights it was made from.

Calibrated rounding does not keep the order of a block's values, so the values alone cannot show that. The seal is 28
bytes, in the two lowest bits of the first 112 scales, so it is there in every format and in a program's memory: a mark,
the number of rows, a CRC-32 of the other bits, and one of the source. Two merges of an adapter differ in their last bits,
so for those, six sums of the source's values under random signs stand in for the second.
"""

import hashlib
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convert.checkpoint.containers import Array
from convert.formats import blocks, weight_types
from convert.spec import row_chunks

_MARK, _SUMS = b"CAL1", 6
_FIELDS = struct.Struct(f"<4sIII{_SUMS}H")
BLOCKS = 4 * _FIELDS.size  # a matrix of fewer has no room for it
_SHIFTS = np.arange(0, 8, 2, dtype=np.uint8)
_UNIT = 2.0**-13  # of a sum, beside the matrix's norm
_SIGMAS = 4  # of a sum, when another reading of the source has rounded it


class Seal(NamedTuple):
    rows: slice
    whole: bool
    source: int  # its checksum; 0 for a merged adapter
    sums: tuple[int, ...]

    def is_of(self, values: Array, data: Array, type: str, play: float) -> bool:
        """`play` is how far another merge of a value may be."""
        if self.source:
            return self.source == _checksum(values)
        gaps = (np.array(self.sums) - _sums(values, _cleared(data, type), type) + 2**15) % 2**16 - 2**15
        return bool((np.abs(gaps) <= 1 + _SIGMAS * play / _UNIT).all())


def _signs(count: int, label: bytes) -> Array:
    drawn = np.frombuffer(hashlib.shake_128(label).digest(count * _SUMS), np.uint8)
    return (drawn & 1).reshape(count, _SUMS) * 2.0 - 1


def _checksum(values: Array) -> int:
    found = 0
    for rows in row_chunks(values):
        found = zlib.crc32(np.ascontiguousarray(rows, "<f4").data, found)
    return found or 1


def _sums(values: Array, data: Array, type: str) -> Array:
    across = _signs(values.shape[1], b"columns")
    by_row = [rows.astype(np.float64) @ across for rows in row_chunks(values)]
    squares = sum(
        np.square(weight_types.decode(rows, type), dtype=np.float64).sum() for rows in row_chunks(data)
    )
    sums = (np.concatenate(by_row) * _signs(len(values), b"rows")).sum(axis=0) / (np.sqrt(squares) or 1)
    return np.asarray(np.rint(np.nan_to_num(sums) / _UNIT).astype(np.int64) % 2**16)


def _cleared(data: Array, type: str) -> Array:
    blocks.low_bytes_of_scales(data := data.copy(), type)[:BLOCKS] &= 0xFC
    return data


def _pairs_of_bits(content: bytes) -> Array:
    return (np.frombuffer(content, np.uint8)[:, None] >> _SHIFTS).ravel() & 3


def sealed(values: Array, data: Array, type: str, merged: bool = False) -> Array:
    data = _cleared(data, type)
    source = (0, *_sums(values, data, type)) if merged else (_checksum(values), *[0] * _SUMS)
    content = _FIELDS.pack(_MARK, len(data), zlib.crc32(data.data), *source)
    blocks.low_bytes_of_scales(data, type)[:BLOCKS] |= _pairs_of_bits(content)
    return data


def seals_in(data: Array, type: str) -> Iterator[Seal]:
    """A tensor may join several matrices, each with its own."""
    if type not in blocks.TYPES:
        return
    pairs = blocks.low_bytes_of_scales(data, type) & 3
    in_a_row = len(pairs) // len(data)
    starts = np.arange(0, len(pairs) - BLOCKS + 1, in_a_row)
    for place, pair in enumerate(_pairs_of_bits(_MARK)):
        starts = starts[pairs[starts + place] == pair]
    for start in starts.tolist():
        content = np.bitwise_or.reduce(pairs[start : start + BLOCKS].reshape(-1, 4) << _SHIFTS, axis=1)
        _, count, checksum, source, *sums = _FIELDS.unpack(content.tobytes())
        rows = slice(start // in_a_row, start // in_a_row + count)
        yield Seal(
            rows, count > 0 and zlib.crc32(_cleared(data[rows], type).data) == checksum, source, tuple(sums)
        )
