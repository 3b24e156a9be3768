"""What the HTML report draws of a tap, pooled to a grid of bytes so that the file stays small."""

import base64
import math
from typing import Any

import numpy as np

from dumps.format import Array
from parity.verdict.limits import as_rows, slice_errors
from parity.verdict.result import Case

# assets/report.js reads these bytes: 0 to TOP is the scale, and NOT_FINITE marks a NaN or an infinity.
TOP, NOT_FINITE = 254, 255
DECADES = 4  # of error that a heat map spans, down from its largest
PROFILE_RANGE = (-10, 2)  # powers of ten
_PROFILE_POINTS = 320
_WORST = 5


def _edges(length: int, most: int) -> Array:
    """Where each of at most `most` cells starts."""
    count = min(length, most)
    return np.arange(count) * length // count


def _encoded(scaled: Array) -> str:
    codes = np.where(np.isnan(scaled), NOT_FINITE, np.rint(np.clip(scaled, 0, 1) * TOP))
    return base64.b64encode(codes.astype(np.uint8).tobytes()).decode()


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, np.nan)


def _logarithmic(errors: Array, low: float, high: float) -> str:
    return _encoded((np.log10(_finite(errors)) - low) / (high - low))


def _profiles(frames: Array, channels: Array) -> dict[str, Any]:
    def profile(errors: Array) -> dict[str, Any]:
        worst = np.maximum.reduceat(errors, _edges(len(errors), _PROFILE_POINTS))
        return {"length": len(errors), "codes": _logarithmic(worst, *PROFILE_RANGE)}

    return {"frames": profile(frames), "channels": profile(channels)}


def _maps(expected: Array, actual: Array, error: Array, cells: int) -> dict[str, Any]:
    """[frames, channels] each. A cell shows the tensors' mean, and the error's largest value."""
    down = _edges(expected.shape[1], max(round(math.sqrt(cells / 1.5)), cells // len(expected)))
    across = _edges(len(expected), cells // len(down))

    def pooled(how: np.ufunc, values: Array) -> Array:
        return how.reduceat(how.reduceat(values, across, axis=0), down, axis=1)

    counts = np.outer(np.diff(across, append=len(expected)), np.diff(down, append=expected.shape[1]))
    means = [_finite(pooled(np.add, values) / counts) for values in (expected, actual)]
    size = float(np.percentile(np.abs(np.nan_to_num(means[0])), 99)) or 1.0
    worst = _finite(pooled(np.maximum, error))
    largest = float(np.nan_to_num(worst).max())
    high = math.log10(largest) if largest else 0.0
    return {
        "grid": [len(across), len(down)],
        "shape": expected.shape,
        "size": size,
        "high": high,
        "expected": _encoded(means[0] / size / 2 + 0.5),
        "actual": _encoded(means[1] / size / 2 + 0.5),
        "error": _logarithmic(worst, high - DECADES, high),
    }


def _worst(expected: Array, actual: Array, error: Array) -> list[list[str]]:
    ranked = np.nan_to_num(error, nan=np.inf, posinf=np.inf).ravel()
    count = min(_WORST, ranked.size)
    top = np.argpartition(ranked, -count)[-count:]
    places = [np.unravel_index(index, error.shape) for index in sorted(top, key=lambda i: (-ranked[i], i))]
    wrong = (at for at in places if error[at])
    return [[*map(str, at), f"{expected[at]:.8g}", f"{actual[at]:.8g}", f"{error[at]:.2g}"] for at in wrong]


def picture(case: Case, name: str, cells: int) -> dict[str, Any] | None:
    """Heat maps of about `cells` cells where both tensors are known; from goldens, the profiles alone."""
    with np.errstate(all="ignore"):
        if name not in case.tensors:
            return _profiles(*case.profiles[name])
        expected, actual = case.tensors[name]
        if expected.shape != actual.shape or not expected.size:
            return None
        errors = case.profiles.get(name) or slice_errors(actual, expected)[1:]
        expected, actual = (as_rows(value).astype(np.float64, copy=False) for value in (expected, actual))
        error = np.abs(actual - expected)
        maps = _maps(expected, actual, error, cells)
        return {**_profiles(*errors), "maps": maps, "worst": _worst(expected, actual, error)}
