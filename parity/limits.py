"""How far a tensor is from the truth, and how far it may be. One rule for every tap and model."""

import math
from dataclasses import dataclass

import numpy as np

from dumps.format import Array

PRECISIONS = ("f32", "f16", "bf16", "q8")  # finest first
TENSOR_FACTOR = 10
SLICE_FACTOR = 30
FLOAT32_ROUNDING = 2.0**-24
# A frame or channel is measured against its own size, but against no less than this share of the median
# one: a dead channel holds only rounding noise, and would otherwise set the floor for all the others.
QUIET = 0.05


@dataclass(frozen=True)
class Distance:
    """Relative L2 error of a whole tensor, of its worst frame and of its worst channel."""

    tensor: float
    frame: float
    channel: float

    def share_of(self, limit: "Distance") -> float:
        """The largest of the three as a multiple of its limit; infinite if any is not a number."""
        shares = [
            error / allowed if allowed else math.inf if error else 0.0
            for error, allowed in zip(self.parts, limit.parts, strict=True)
        ]
        return max(shares) if all(map(math.isfinite, (*shares, *limit.parts))) else math.inf

    def within(self, limit: "Distance") -> bool:
        return self.share_of(limit) <= 1

    def at_least(self, other: "Distance") -> "Distance":
        return Distance(*np.maximum(self.parts, other.parts).tolist())

    @property
    def parts(self) -> tuple[float, float, float]:
        return self.tensor, self.frame, self.channel


def as_rows(value: Array) -> Array:
    """[frames, channels], whatever axes come before the last."""
    return value.reshape(-1, value.shape[-1] if value.ndim else 1)


def relative(errors: Array, sizes: Array) -> Array:
    """The norms of the slices' errors over the norms of the slices."""
    typical = np.median(sizes) or sizes.mean()
    with np.errstate(all="ignore"):
        return np.where(errors == 0, 0.0, errors / np.maximum(sizes, QUIET * typical))


def slice_errors(actual: Array, expected: Array) -> tuple[float, Array, Array]:
    """Relative error of the whole, of each frame and of each channel. The shapes must be equal."""
    assert actual.shape == expected.shape
    with np.errstate(all="ignore"):
        truth = as_rows(expected).astype(np.float64, copy=False)
        error = as_rows(actual) - truth
        frames, channels = (
            (np.sqrt(np.einsum(axes, error, error)), np.sqrt(np.einsum(axes, truth, truth)))
            for axes in ("ij,ij->i", "ij,ij->j")
        )
        whole = relative(*(np.sqrt([np.square(norms).sum()]) for norms in frames))
    return float(whole[0]), relative(*frames), relative(*channels)


def distance(actual: Array, expected: Array) -> Distance:
    whole, frames, channels = slice_errors(actual, expected)
    return Distance(whole, float(frames.max()), float(channels.max()))


def floor_of(honest: Array, truth: Array) -> Distance:
    """How far an honest implementation lands from the truth; never less than float32's own rounding."""
    return distance(honest, truth).at_least(Distance(*[FLOAT32_ROUNDING] * 3))


def limit_of(floor: Distance) -> Distance:
    return Distance(TENSOR_FACTOR * floor.tensor, SLICE_FACTOR * floor.frame, SLICE_FACTOR * floor.channel)


@dataclass(frozen=True)
class Precision:
    """The rounding that an engine is allowed in what enters its products; with `stored`, in its taps too."""

    name: str = "f32"
    stored: bool = False

    def finer(self) -> list["Precision"]:
        return [Precision(name, self.stored) for name in PRECISIONS[: PRECISIONS.index(self.name)]]


def precision_for(weight_type: str) -> str:
    """What plain ggml rounds activations to before a product with weights of this type."""
    return weight_type if weight_type in PRECISIONS else "q8"
