"""Say what an error looks like. A description claims no cause."""

from itertools import groupby

import numpy as np

from dumps.format import Array
from parity.verdict.limits import Distance, Floor, as_rows, slice_errors
from parity.verdict.sketch import Estimate, band_width

_EDGE = 8  # frames
_EXPLAINS = 0.9  # a pattern is mentioned when it holds this share of the error's energy


def unusable(actual: Array, shape: tuple[int, ...]) -> str | None:
    """Why a tensor cannot be measured, if it cannot."""
    if actual.shape != shape:
        return f"shape is {list(actual.shape)}, not {list(shape)}"
    if not actual.size:
        return "holds no values"
    if np.isfinite(actual).all():
        return None
    rows = as_rows(actual)
    counts = {"NaN": int(np.isnan(rows).sum()), "Inf": int(np.isinf(rows).sum())}
    frame, channel = np.unravel_index(np.argmin(np.isfinite(rows)), rows.shape)
    found = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    return f"{found} of {rows.size} values; first at frame {frame}, channel {channel}"


def describe(actual: Array, expected: Array, floor: Floor, limit: Distance) -> str:
    frames, channels = floor.weigh(*slice_errors(actual, expected)[1:])
    truth = as_rows(expected).astype(np.float64)
    error = as_rows(actual) - truth
    bad_frames, bad_channels = np.flatnonzero(frames > limit.frame), np.flatnonzero(channels > limit.channel)
    places = [_where("frame", bad_frames, frames), _where("channel", bad_channels, channels)]
    local = [place for place in places if place]
    if places[0] and _only_edges(bad_frames, len(frames)):
        local[:1] = [f"only the edges ({_ranges('frame', bad_frames)})"]
    frame, channel = np.unravel_index(np.argmax(np.abs(error)), error.shape)
    if len(bad_frames) == 0 and len(bad_channels) > 0:  # a quiet channel, under louder rounding noise
        channel = channels.argmax()
        frame = np.argmax(np.abs(error[:, channel]))
    elif len(bad_frames) == 1:  # or a quiet frame
        frame = bad_frames[0]
        channel = np.argmax(np.abs(error[frame]))
    spread = (
        "all frames"
        if len(bad_frames) in (0, len(frames))
        else f"spread over the frames, {len(bad_frames)} of {len(frames)} of them over their limit"
    )
    parts = [", ".join(local) or spread, _pattern(error, truth), f"worst at frame {frame}, channel {channel}"]
    return "; ".join(part for part in parts if part)


def describe_estimate(found: Estimate, limit: Distance) -> str:
    """`describe`, where only sketches are known."""
    width = len(found.channels)
    band = band_width(width)
    first = int(found.channels.argmax())
    channel = f"channel {first}" if band == 1 else f"channels {first}-{min(first + band, width) - 1}"
    over = [
        _how_many(found.frames > limit.frame, "frames"),
        _how_many(found.channels > limit.channel, "channels"),
    ]
    places = " and ".join(filter(None, over))
    worst = [f"frame {found.frames.argmax()}"] if over[0] or not places else []
    worst += [channel] if over[1] or not places else []
    parts = [
        f"over the limit in {places}" if places else "spread over the whole tensor",
        found.scale is not None and f"close to a constant scale of {found.scale:.6g}",
        f"worst in {' and in '.join(worst)}",
    ]
    return "; ".join(part for part in parts if part)


def _how_many(bad: Array, unit: str) -> str:
    count = int(np.count_nonzero(bad))
    return f"all {unit}" if count == len(bad) else f"{count} of {len(bad)} {unit}" if count else ""


def _where(unit: str, bad: Array, errors: Array) -> str | None:
    """The few slices that are over their limit, unless the others are nearly as wrong."""
    if not 0 < len(bad) <= len(errors) // 2:
        return None
    stands_out = np.square(errors[bad]).mean() > 25 * np.square(np.delete(errors, bad)).mean()
    return _ranges(unit, bad) if stands_out else None


def _only_edges(bad: Array, count: int) -> bool:
    at_an_edge = (bad < _EDGE) | (bad >= count - _EDGE)
    return 0 < len(bad) <= count // 2 and count > 4 * _EDGE and bool(at_an_edge.all())


def _ranges(unit: str, indices: Array) -> str:
    runs = [
        [index for _, index in run] for _, run in groupby(enumerate(indices), lambda item: item[1] - item[0])
    ]
    shown = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs[:6])
    more = f" and {sum(map(len, runs[6:]))} more" if len(runs) > 6 else ""
    return f"{unit}{'s' if len(indices) > 1 else ''} {shown}{more}"


def _pattern(error: Array, truth: Array) -> str | None:
    energy, size = np.square(error).sum(), np.square(truth).sum()
    scale = (error * truth).sum() / size if size else 0.0
    if scale**2 * size > _EXPLAINS * energy:
        return f"close to a constant scale of {1 + scale:.6g}"
    if error.mean() ** 2 * error.size > _EXPLAINS * energy:
        return f"close to a constant offset of {error.mean():.3g}"
    if len(error) > _EDGE and np.square(error.mean(axis=0)).sum() * len(error) > _EXPLAINS * energy:
        return "close to the same offset in every frame, as from a bias"
    return None
