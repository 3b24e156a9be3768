"""A tensor in a few numbers per frame and per channel, which keep an error's size and its place.

Each slice is stored as its projections on random directions, and its norm. Projecting is linear, so the
difference of two sketches is the sketch of the error, and its length estimates the error's length.
"""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from dumps.format import Array
from parity.verdict.blocks import WorkError
from parity.verdict.limits import Distance, Floor, as_rows, relative

PROJECTIONS = 4
MOST_CHANNELS = 4096  # a wider tap, such as a vocabulary, is sketched in bands of neighbouring channels
_WORK_PROJECTIONS = 16
WORK_SKETCH = (_WORK_PROJECTIONS**2 + 1,)
_BANDS = 1024
_CHUNK_VALUES = 1 << 17


@dataclass(frozen=True)
class Sketch:
    shape: tuple[int, ...]
    frames: Array  # [frames, PROJECTIONS + 1]; the last column is the norm
    channels: Array  # [bands, PROJECTIONS + 1]


def band_width(channels: int) -> int:
    return 1 if channels <= MOST_CHANNELS else math.ceil(channels / _BANDS)


def sketch_shapes(shape: tuple[int, ...]) -> tuple[tuple[int, int], tuple[int, int]]:
    bands = math.ceil(shape[-1] / band_width(shape[-1]))
    return (math.prod(shape[:-1]), PROJECTIONS + 1), (bands, PROJECTIONS + 1)


def directions(label: str, count: int) -> Array:
    """[count, PROJECTIONS] with rows of length 1, so that an error in one value is measured exactly.

    They come from SHAKE-128, which no library version can change."""
    data = hashlib.shake_128(label.encode()).digest(2 * count * PROJECTIONS)
    values = np.frombuffer(data, "<i2").reshape(count, PROJECTIONS) + 0.5
    return np.asarray(values / np.linalg.norm(values, axis=1, keepdims=True))


def sketch(name: str, value: Array) -> Sketch:
    """In float64, a piece at a time."""
    rows = as_rows(value)
    count, width = rows.shape
    across, along = directions(f"{name} channels", width), directions(f"{name} frames", count)
    frames, channels = np.empty((count, PROJECTIONS + 1)), np.zeros((width, PROJECTIONS + 1))
    step = max(1, _CHUNK_VALUES // width)
    for start in range(0, count, step):
        part = slice(start, start + step)
        piece = rows[part].astype(np.float64)
        frames[part, :-1] = piece @ across
        frames[part, -1] = np.einsum("ij,ij->i", piece, piece)
        channels[:, :-1] += piece.T @ along[part]
        channels[:, -1] += np.einsum("ij,ij->j", piece, piece)
    if (band := band_width(width)) > 1:
        channels[:, :-1] *= np.sign(across)  # or errors in neighbouring channels could always cancel
        channels = np.add.reduceat(channels, np.arange(0, width, band))
    for table in (frames, channels):
        table[:, -1] = np.sqrt(table[:, -1])
    return Sketch(value.shape, frames, channels)


def work_sketch(name: str, work: Array) -> Array:
    """What a block adds to its stream, as projections on random directions in both axes, and then its norm."""
    rows = as_rows(work)
    sets = range(_WORK_PROJECTIONS // PROJECTIONS)
    along, across = (
        np.hstack([directions(f"{name} work {i} {n}", rows.shape[i]) for n in sets]) for i in (0, 1)
    )
    return np.append(along.T @ (rows @ across), np.linalg.norm(rows))


def estimate_work(actual: Array, expected: Array) -> WorkError:
    size = abs(float(actual[-1]) / float(expected[-1]) - 1)
    return WorkError(max(WorkError.between(actual[:-1], expected[:-1].astype(np.float64)).error, size), size)


@dataclass(frozen=True)
class Estimate:
    """What `Floor.measure` would measure, as far as sketches tell."""

    distance: Distance
    frames: Array
    channels: Array  # each has the error of its band
    scale: float | None  # the factor that explains nearly all of the error, if one does

    @property
    def turned(self) -> "Estimate":
        whole, frame, channel = self.distance.parts
        return Estimate(Distance(whole, channel, frame), self.channels, self.frames, self.scale)


def estimate(actual: Sketch, expected: Sketch, floor: Floor) -> Estimate:
    with np.errstate(all="ignore"):
        pairs = ((actual.frames, expected.frames), (actual.channels, expected.channels))
        truth = np.concatenate([frozen for _, frozen in pairs]).astype(np.float64)
        change = np.concatenate([found for found, _ in pairs]) - truth
        error, sizes = change[:, :-1], truth[:, -1]
        # No error is smaller than the change that it makes to a norm.
        lengths = np.maximum(np.linalg.norm(error, axis=1), np.abs(change[:, -1]))
        split = len(expected.frames)
        frames, channels = (relative(lengths[part], sizes[part]) for part in (np.s_[:split], np.s_[split:]))
        whole = relative(*(np.sqrt([np.square(each).sum()]) for each in (lengths, sizes)))
        size = np.square(truth[:, :-1]).sum()
        slope = (error * truth[:, :-1]).sum() / size
        scale = float(1 + slope) if slope**2 * size > 0.9 * np.square(error).sum() else None
    width = expected.shape[-1]
    band = band_width(width)
    tensor = floor.weigh_whole(float(whole[0]), frames)
    frames, channels = floor.weigh(frames, channels.repeat(band)[:width])
    # A band is as sensitive as its most sensitive channel.
    channels = np.minimum.reduceat(channels, np.arange(0, width, band)).repeat(band)[:width]
    distance = Distance(tensor, float(frames.max()), float(channels.max()))
    return Estimate(distance, frames, channels, scale)
