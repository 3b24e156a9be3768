"""How far a tensor is from the truth, and how far it may be. One rule for every tap and model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dumps.format import Array

TENSOR_FACTOR = 10
SLICE_FACTOR = 30
CEILING = 0.25  # no tensor may be further off than this, however coarse the precision and long the span
SLICE_CEILING = CEILING * SLICE_FACTOR / TENSOR_FACTOR
FLOAT32_ROUNDING = 2.0**-24
# A frame or channel is measured against its own size, but against no less than this share of the median
# one: a dead channel holds only rounding noise, and would otherwise set the floor for all the others.
QUIET = 0.05
_ALIKE = 1.5  # two floors whose ratio is under this differ by chance
_MOST_STRAYS = 0.1  # of a tap's frames
CHANCE = 3  # one slice's measured error can be this many times under what is usual for it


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


Sensitive = tuple[tuple[int, float], ...]  # a slice's index, and how many times the others' floor it has


@dataclass(frozen=True)
class Floor(Distance):
    """How far an honest implementation lands from the truth.

    A few frames or channels amplify rounding far more than the rest. They have floors of their own, so
    that they loosen no other's limit.
    """

    frames: Sensitive = ()
    channels: Sensitive = ()
    widened: float = 1.0  # how many times it is the floor with no rounding that --allow names
    withheld: float = 1.0  # how many times wider the other departures would make it; that gives only doubt
    lenient: bool = False  # its limits may pass the ceiling, as honest runs need; that too gives only doubt
    median: float = 0.0  # the floor of the median frame, where a few frames stray; see `with_strays`

    def weigh(self, frames: Array, channels: Array) -> tuple[Array, Array]:
        """Slice errors, with each sensitive one's scaled down to stand beside the others'."""
        weighed = frames.copy(), channels.copy()
        limits = limit_of(self).parts[1:]
        for errors, sensitive, floor, limit in zip(
            weighed, (self.frames, self.channels), self.parts[1:], limits, strict=True
        ):
            for index, factor in sensitive:
                most = max(SLICE_CEILING, 2 * floor * factor * self.lenient)
                own = SLICE_FACTOR * floor * factor / limit if self.median else min(factor, most / limit)
                errors[index : index + 1] /= max(own, 1)
        return weighed

    def weigh_whole(self, whole: float, frames: Array) -> float:
        """Frames that stray widen the floor of the whole, so the median frame is held to its own too."""
        if not self.median:
            return whole
        return max(whole, float(np.median(frames)) * limit_of(self).tensor / (TENSOR_FACTOR * self.median))

    def measure(self, actual: Array, expected: Array) -> Distance:
        whole, frames, channels = slice_errors(actual, expected)
        worst = (float(errors.max()) for errors in self.weigh(frames, channels))
        return Distance(self.weigh_whole(whole, frames), *worst)

    @property
    def turned(self) -> "Floor":
        """For the tap's transpose."""
        return replace(
            self,
            frame=self.channel,
            channel=self.frame,
            frames=self.channels,
            channels=self.frames,
            median=0.0,
        )

    def stored(self) -> list[Any]:
        more = [round(self.widened, 2), round(self.withheld, 2), float(f"{self.median:.4g}")]
        count = 3 if self.median else 2 if self.widened * self.withheld > 1 else 0
        return [*(float(f"{part:.4g}") for part in self.parts), self.frames, self.channels, *more[:count]]

    @classmethod
    def restored(cls, stored: Any) -> "Floor":
        """From JSON; a ValueError if it is not what `stored` wrote."""
        try:
            tensor, frame, channel, *slices = stored
            frames, channels = (tuple((int(i), float(factor)) for i, factor in part) for part in slices[:2])
            widened, withheld = map(float, slices[2:4] or (1, 1))
            (median,) = map(float, slices[4:] or [0])
            floor = cls(
                float(tensor),
                float(frame),
                float(channel),
                frames,
                channels,
                widened,
                withheld,
                median=median,
            )
        except (TypeError, OverflowError) as error:
            raise ValueError("not a floor") from error
        if not all(
            0 < x < math.inf
            for x in (*floor.parts, median or 1, *(factor for _, factor in frames + channels))
        ):
            raise ValueError("not a floor")
        return floor


def floors_of(
    runs: Iterable[Mapping[str, Array]], truth: Mapping[str, Array], taps: Iterable[str] = ()
) -> dict[str, Floor]:
    """Each tap's floor, from the farthest of some honest runs; never less than float32's own rounding."""
    runs = list(runs)

    def floor(name: str) -> Floor:
        value = truth[name]
        whole, *slices = (
            np.max(part, axis=0, initial=FLOAT32_ROUNDING)
            for part in zip(*(slice_errors(run[name], value) for run in runs), strict=True)
        )
        rows = as_rows(value)
        frame, frames = _common_and_sensitive(slices[0], _well_sampled(rows.T))
        channel, channels = _common_and_sensitive(slices[1], _well_sampled(rows))
        return Floor(float(whole), frame, channel, frames, channels)

    return {name: floor(name) for name in taps or truth}


def strays(floor: Floor) -> bool:
    """Whether honest runs put a few frames so far off that another could pass the ceiling there."""
    worst = floor.frame * max((factor for _, factor in floor.frames), default=0)
    return CHANCE * worst > SLICE_CEILING >= CHANCE * floor.frame


def with_strays(runs: Sequence[Mapping[str, Array]], truth: Mapping[str, Array], name: str) -> Floor:
    """A trained model may pick a few of many like frames, such as padding, to hold huge values, and rounding decides
    which. So the frames and channels that are sensitive in any run keep their own limits, with no ceiling.
    """
    floor = floors_of(runs, truth, [name])[name]
    if not strays(floor) or len(floor.frames) > _MOST_STRAYS * len(as_rows(truth[name])):
        return floor
    return replace(
        floor, median=max(float(np.median(slice_errors(run[name], truth[name])[1])) for run in runs)
    )


def no_wider(floor: Floor, than: Floor) -> Floor:
    """A departure that is no rounding may make the model more sensitive. That must loosen no limit."""
    ratio = floor.tensor / than.tensor
    if ratio > _ALIKE:
        return replace(than, withheld=ratio)
    return replace(floor, tensor=min(floor.tensor, than.tensor), widened=than.widened)


def _well_sampled(rows: Array) -> bool:
    """Whether a column's own error is more than chance. Equal rows, as in silence, round alike."""
    distinct = len(np.unique(rows.sum(axis=1).astype(np.float32)))
    return distinct >= max(32, len(rows) / 10)


def _common_and_sensitive(errors: Array, well_sampled: bool) -> tuple[float, Sensitive]:
    """No slice's floor is ever above the worst one's error."""
    worst = errors.max()
    if not (well_sampled and np.isfinite(worst)):
        return float(worst), ()
    common = np.minimum(worst, CHANCE * np.quantile(errors, 0.75))
    factors = np.minimum(worst, CHANCE * errors) / common
    return float(common), tuple(
        (int(i), math.floor(100 * factors[i]) / 100) for i in np.flatnonzero(errors > common)
    )


def limit_of(floor: Distance, ceiling: float = CEILING) -> Distance:
    factors = np.array([TENSOR_FACTOR, SLICE_FACTOR, SLICE_FACTOR])
    usable = np.where(np.isfinite(floor.parts), floor.parts, np.nan)  # a floor that overflowed allows nothing
    limits = np.minimum(factors * usable, factors * (ceiling / TENSOR_FACTOR))
    if isinstance(floor, Floor) and floor.lenient:
        limits = np.maximum(limits, CHANCE * usable)
    return Distance(*limits.tolist())


def too_coarse(floor: Floor) -> bool:
    """Whether honest implementations land so far from the truth that they could pass a ceiling."""
    worst = [
        part * max((factor for _, factor in sensitive), default=1)
        for part, sensitive in ((floor.frame, floor.frames), (floor.channel, floor.channels))
    ]
    worst = list(floor.parts[1:]) if floor.median else worst
    return CHANCE * floor.tensor > CEILING or CHANCE * max(worst) > SLICE_CEILING
