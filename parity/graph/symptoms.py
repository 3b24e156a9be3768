"""Holds a real result against an estimate, and says what an error looks like."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dumps.format import Array
from parity.graph.noise import Estimate, finite
from parity.graph.tensor import Shape

# How many times its noise an error may be. Few values scatter more, so each rises to `_ALONE` for a single one.
_GAIN, _WHOLE, _LINE, _ALONE = 1.25, 2.5, 4.0, 8.0
_TIES = 0.01  # the gain that a tie between two levels of q8 can make, by falling the other way
_FLUSHED = 2.0**-124  # a kernel may take anything smaller for zero
_LARGEST = float(np.finfo(np.float32).max)


def _multiple(usual: float, weights: Array, axis: int | None) -> Array:
    """For a group of values, counting only as many as really carry its weight."""
    shares = finite(weights / weights.sum(axis, keepdims=True))
    return np.asarray(usual + (_ALONE - usual) * np.sqrt((shares * shares).sum(axis)))


@dataclass(frozen=True)
class Excess:
    """An error and its limit, both relative to the size of the values that they are of."""

    error: float
    limit: float


class Comparison:
    """All arrays are [rows, channels]."""

    def __init__(self, actual: Array, estimate: Estimate) -> None:
        width = actual.shape[-1]
        exact, self.actual = (
            each.reshape(-1, width).astype(np.float64) for each in (estimate.values, actual)
        )
        noise = 0 if estimate.noise is None else finite(estimate.noise).reshape(-1, width)
        # Where the function itself gives NaN, kernels give all sorts. Past float32's range, only the sign counts.
        huge = np.abs(exact) > _LARGEST * 0.999
        as_huge = huge & (self.actual * np.sign(exact) > _LARGEST * 0.99)
        judged = ~np.isnan(exact) & ~as_huge
        self.broken = judged & (huge | ~np.isfinite(self.actual))
        self.wanted, usable = exact, judged & ~self.broken
        self.exact, self.off = np.where(usable, exact, 0), np.where(usable, self.actual - exact, 0)
        self.errors = (
            self.off if estimate.bias is None else self.off - usable * estimate.bias.reshape(-1, width)
        )
        self.likely = None if estimate.likely is None else usable * estimate.likely.reshape(-1, width)
        self.variance = np.where(usable, noise, 0) ** 2 + _FLUSHED**2

    def _groups(self, errors: Array, usual: float, axis: int | None) -> tuple[Array, Array]:
        """The size of each one's error, and its limit."""
        limit = _multiple(usual, self.variance, axis) * np.sqrt(self.variance.sum(axis))
        return np.sqrt((errors * errors).sum(axis)), limit

    @cached_property
    def _size(self) -> float:
        return float(np.linalg.norm(self.exact)) or 1.0

    @cached_property
    def _value_limits(self) -> Array:
        return np.asarray(_ALONE * np.sqrt(np.maximum(self.variance, self.variance.mean(1, keepdims=True))))

    @cached_property
    def whole(self) -> Excess:
        _, limit = self._groups(self.errors, _WHOLE, None)
        known = np.linalg.norm(self.off - self.errors)
        return Excess(float(np.linalg.norm(self.off) / self._size), float((limit + known) / self._size))

    def _gain(self, errors: Array) -> float:
        return float(np.vdot(errors, self.exact) / self._size / self._size)

    @cached_property
    def _gain_over_emulation(self) -> float:
        """Outliers make q8 noisy enough to hide a gain. But noise that has the emulation's pattern is known."""
        if self.likely is None or self.likely.size < 32:
            return 0
        emulated, rest = self.exact + self.likely, self.errors - self.likely
        gain = float(np.vdot(rest, emulated) / (np.vdot(emulated, emulated) or 1))
        pattern = self.likely - self._gain(self.likely) * self.exact
        return gain if np.linalg.norm(rest - gain * emulated) < 0.2 * np.linalg.norm(pattern) else 0

    def _excess(self, errors: Array) -> Excess | None:
        for usual, axis in ((_WHOLE, None), (_LINE, 1), (_LINE, 0)):
            error, limit = (np.atleast_1d(each) for each in self._groups(errors, usual, axis))
            if (error > limit).any():
                worst = np.argmax(error / limit)
                size = np.atleast_1d(np.linalg.norm(self.exact, axis=axis))[worst] or error[worst]
                return Excess(float(error[worst] / size), float(limit[worst] / size))
        limit = (
            _multiple(_GAIN, self.variance * self.exact**2, None) * np.sqrt(self.variance.sum()) / self._size
        )
        if (gain := abs(self._gain(errors))) > limit:
            return Excess(gain, float(limit))
        if (ratios := np.abs(errors) / self._value_limits).max() > 1:
            error = abs(errors.flat[ratios.argmax()])
            relative = error / (abs(self.exact.flat[ratios.argmax()]) or error)
            return Excess(float(relative), float(relative / ratios.max()))
        return None

    @cached_property
    def excess(self) -> Excess | None:
        """The first of these that is over its limit: the whole, a row, a channel, the scale, a value."""
        if self.broken.any():
            return Excess(np.inf, self.whole.limit)
        gain = abs(self._gain_over_emulation)
        return self._excess(self.errors) or (Excess(gain, _TIES) if gain > _TIES else None)

    def describe(self, rows: Array, shape: Shape) -> str:
        """`rows` has the number of each row, in a tensor of this shape."""
        if self.broken.any():
            found = self.actual[self.broken]
            what = "NaN" if np.isnan(found).any() else "infinite" if np.isinf(found).any() else "finite"
            where = _place(rows[self.broken.any(1)], np.flatnonzero(self.broken.any(0)), shape, len(rows))
            return f"values are {what} that should not be, in {where}"
        gain = self._gain_over_emulation or self._gain(self.errors)
        if gain and not self._excess(self.errors - gain * self.exact):
            return (
                "every value is zero"
                if not self.actual.any()
                else f"every value is {_times(gain)} what it should be"
            )
        lines, channels = self._culprits()
        actual, exact, errors = (
            each[np.ix_(lines, channels)] for each in (self.actual, self.exact, self.errors)
        )
        where = _place(rows[lines], np.flatnonzero(channels), shape, len(rows))
        if not actual.any():
            return f"values are zero in {where}"
        if actual.size == 1:
            return f"one value is {actual.item():.6g} and should be {exact.item():.6g}, in {where}"
        gain = float(np.vdot(errors, exact) / (np.vdot(exact, exact) or 1))
        if (
            actual.size >= 8
            and np.linalg.norm(errors - gain * exact) < 0.3 * np.linalg.norm(errors)
            and gain > -0.7
        ):
            return f"values are {_times(gain)} what they should be in {where}"
        return f"values are wrong in {where}"

    def _is_off(self, lines: Array, channels: Array) -> bool:
        block = np.ix_(lines, channels)
        return bool((self.errors[block] ** 2).sum() > _WHOLE**2 * self.variance[block].sum())

    def _culprits(self) -> tuple[Array, Array]:
        """The rows and channels that hold the error. One wrong row is also a little of every channel."""
        lines, channels = (np.greater(*self._groups(self.errors, _LINE, axis)) for axis in (1, 0))
        values = np.abs(self.errors) > self._value_limits
        every_line, every_channel = np.ones_like(lines), np.ones_like(channels)
        if values.any() and values[np.ix_(values.any(1), values.any(0))].mean() > 0.7:
            lines, channels = (np.asarray(values.any(axis)) for axis in (1, 0))
            # It may be only the largest errors of whole rows, or of whole channels.
            if self._is_off(lines, ~channels) or channels.mean() > 0.9 > lines.mean():
                return lines, every_channel
            if self._is_off(~lines, channels) or lines.mean() > 0.9 > channels.mean():
                return every_line, channels
            return lines, channels
        if channels.any() and (not lines.any() or channels.mean() < lines.mean()):
            return every_line, channels
        return (lines if lines.any() else every_line), every_channel


def _times(gain: float) -> str:
    digits = max(2, 1 - int(np.floor(np.log10(abs(gain)))))
    return f"{round(1 + gain, digits):.10g} times"


def _some(noun: str, numbers: Array, count: int) -> str:
    first, last = int(numbers[0]), int(numbers[-1])
    if len(numbers) == 1:
        return f"{noun} {first} of {count}"
    if last - first + 1 == len(numbers):
        return (
            f"the last {len(numbers)} of {count} {noun}s"
            if last == count - 1
            else f"{noun}s {first} to {last} of {count}"
        )
    steps = np.unique(np.diff(numbers))
    if len(steps) == 1 and len(numbers) > 3:
        return f"one {noun} in every {steps[0]}, from {first} to {last} of {count}"
    listed = ", ".join(map(str, numbers[:4].tolist())) + ", ..." * (len(numbers) > 4)
    return f"{len(numbers)} of {count} {noun}s ({listed})"


def _place(rows: Array, channels: Array, shape: Shape, judged: int) -> str:
    count, parts = int(np.prod(shape[:3])), list[str]()
    if len(rows) < judged:
        parts.append(_some("row", rows, count))
        planes = np.unravel_index(rows, shape[:3])
        for axis in (axis for axis in range(3) if 1 < shape[axis] < count and not np.ptp(planes[axis])):
            parts[0] += f", at index {planes[axis][0]} of dimension {3 - axis}"
    if len(channels) < shape[3]:
        parts.append(_some("channel", channels, shape[3]))
    return (", and ".join(parts) or "every row") + (f" ({judged} rows were judged)" if judged < count else "")
