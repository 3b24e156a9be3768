"""Wrong handling of where the input ends."""

from dataclasses import replace
from typing import Any

from dumps.reference.ops import Conv, FrontEnd, Proceed, Result, Trim
from parity.replay.fault import Fault


def _chunk_frames(op: Conv) -> int:
    first = next((earlier for earlier in op.context.earlier if isinstance(earlier, Conv)), op)
    return first.x.shape[-1]


def _ragged(op: Conv, _: None, run: Proceed) -> Any:
    """A convolution over a short chunk sees zeros where one over a padded chunk sees activations."""
    real = op.context.frames % _chunk_frames(op) or _chunk_frames(op)
    for _earlier in (earlier for earlier in op.context.earlier if isinstance(earlier, Conv)):
        real = (real + 1) // 2
    x = op.x.clone()
    x[-1, ..., real:] = 0
    return run(replace(op, x=x))


def _has_own_rows(op: Result) -> bool:
    """Rows that are the front end's frames are the business of its own frame count."""
    frames = any(isinstance(earlier, FrontEnd) and earlier.spec.stack == 1 for earlier in op.context.earlier)
    return len(op.value) > 1 and not frames


FAULTS = [
    Fault(
        "ragged chunk",
        Conv,
        "the last chunk is convolved at its own length, not padded to a whole chunk",
        _ragged,
        when=lambda op: op.weight.ndim == 4,
    ),
    Fault(
        "padding not trimmed",
        Trim,
        "the last chunk's padding rows are not trimmed",
        lambda op, _, run: op.x,
        when=lambda op: len(op.rows) < len(op.x),
        reshapes=True,
    ),
    Fault(
        "row lost",
        Result,
        "the row count is off by one: the {v} row is lost",
        lambda op, end, run: run(op)[:-1] if end == "last" else run(op)[1:],
        when=_has_own_rows,
        values=("last", "first"),
        reshapes=True,
    ),
]
