"""Wrong padding, cutting, chunking and counting of rows."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dumps.reference.ops import Conv, Proceed, Result, Trim
from parity.faults.fault import Clues, Fault
from parity.faults.formula import is_fsmn
from parity.verdict.limits import as_rows

_MODES = {
    "reflect": "by reflection",
    "replicate": "with copies of the edge",
    "circular": "with the other end",
}


def _convolutions_before(op: Conv) -> list[Conv]:
    return [earlier for earlier in op.context.earlier if isinstance(earlier, Conv)]


def _is_over_chunks(op: Conv) -> bool:
    return op.weight.ndim == 4 and not op.context.traced


def _starts_chunks(op: Conv) -> bool:
    return _is_over_chunks(op) and not _convolutions_before(op)


def _real_frames(op: Conv) -> int:
    """In the last chunk."""
    chunk = next(iter(_convolutions_before(op)), op).x.shape[-1]
    return op.context.frames % chunk or chunk


def _ragged(op: Conv, fill: str | None, run: Proceed) -> Any:
    """A convolution over a short chunk sees zeros where one over a padded chunk sees activations."""
    real = _real_frames(op)
    for _earlier in _convolutions_before(op):
        real = (real + 1) // 2
    x = op.x.clone()
    x[-1, ..., real:] = 0
    y = run(replace(op, x=x))
    if fill:  # the short chunk has no padding rows of its own, so a port that dumps them adds zeros
        y[-1, ..., (real + 1) // 2 :] = 0
    return y


def _chunk_filled(op: Conv, value: float, run: Proceed) -> Any:
    x = op.x.clone()
    x[-1, ..., _real_frames(op) :] = value
    return run(replace(op, x=x))


def _chunk_repeated(op: Conv, _: None, run: Proceed) -> Any:
    x, real = op.x.clone(), _real_frames(op)
    x[-1, ..., real:] = x[-1, ..., real - 1 : real]
    return run(replace(op, x=x))


def _rechunked(op: Conv, size: int, run: Proceed) -> Any:
    frames = torch.cat(list(op.x), dim=-1)[..., : op.context.frames]
    return run(
        replace(op, x=torch.stack(torch.split(pad(frames, (0, -frames.shape[-1] % size)), size, dim=-1)))
    )


def _bare(op: Conv) -> tuple[Tensor, list[int]]:
    """The input without its padding, and how much that was on each side of each axis, time first."""
    if not is_fsmn(op):
        return op.x, [each for size in reversed(op.padding) for each in (size, size)]
    half = op.weight.shape[-1] // 2  # upstream pads this one itself
    return op.x[..., half:-half], [half, half]


def _repadded(op: Conv, run: Proceed, mode: str = "constant", shift: int = 0, axes: int = 1) -> Any:
    x, sides = _bare(op)
    sides = [size + (shift, -shift)[index % 2] * (index < 2 * axes) for index, size in enumerate(sides)]
    return run(replace(op, x=pad(x, sides, mode), padding=(0,) * len(op.padding)))


def _is_padded(op: Conv) -> bool:
    return is_fsmn(op) or any(op.padding)


def _rows_too_many(clues: Clues) -> int:
    return len(as_rows(clues.actual)) - len(as_rows(clues.expected))


def _lost(op: Result, how: tuple[int, str], run: Proceed) -> Any:
    return run(op)[: -how[0]] if how[1] == "last" else run(op)[how[0] :]


def _added(op: Result, how: tuple[int, str, str], run: Proceed) -> Any:
    (count, end, fill), value = how, run(op)
    edge = value[-1:] if end == "end" else value[:1]
    rows = edge.expand(count, *value.shape[1:]) * (fill == "copies")
    return torch.cat([value, rows] if end == "end" else [rows, value])


def _blanked(op: Result, how: tuple[int, str], run: Proceed) -> Any:
    value = run(op).clone()
    value[slice(-how[0], None) if how[1] == "last" else slice(how[0])] = 0
    return value


def _blank_ends(op: Result, clues: Clues) -> list[tuple[int, str]]:
    filled = np.flatnonzero(clues.actual.any(axis=1))
    ends = [(len(clues.actual) - 1 - filled[-1], "last"), (filled[0], "first")] if len(filled) else []
    return [(int(count), end) for count, end in ends if count]


def _rows(count: int) -> str:
    return "row" if count == 1 else f"{count} rows"


FAULTS = [
    Fault(
        "ragged chunk",
        Conv,
        "the last chunk is convolved at its own length, not padded to a whole chunk",
        _ragged,
        values=(None, "zeros"),
        when=_is_over_chunks,
        common=True,
    ),
    Fault(
        "chunk padding value",
        Conv,
        "the last chunk is padded with {v:.6g}, not with zeros",
        _chunk_filled,
        when=_starts_chunks,
        values=(-1.5,),
        neutral=lambda op: 0.0,
    ),
    Fault(
        "chunk padding repeated",
        Conv,
        "the last chunk is padded with copies of the last frame, not with zeros",
        _chunk_repeated,
        when=_starts_chunks,
    ),
    Fault(
        "not chunked",
        Conv,
        lambda op, v: f"the convolutions run over the whole clip, not over chunks of {op.x.shape[-1]} frames",
        lambda op, how, run: _rechunked(
            op, op.context.frames if how == "bare" else len(op.x) * op.x.shape[-1], run
        ),
        when=lambda op: _starts_chunks(op) and len(op.x) > 1,
        values=("bare", "padded"),
        reshapes=True,
    ),
    Fault(
        "chunk size",
        Conv,
        lambda op, v: f"the convolutions run over chunks of {v} frames, not {op.x.shape[-1]}",
        _rechunked,
        when=_starts_chunks,
        values=lambda op: [op.x.shape[-1] // 2, op.x.shape[-1] * 2, op.x.shape[-1] * 8],
        reshapes=True,
    ),
    Fault(
        "convolution padding",
        Conv,
        lambda op, v: f"the convolution's input is padded {_MODES[v]}, not with zeros",
        lambda op, mode, run: _repadded(op, run, mode),
        when=lambda op: _is_padded(op) and _bare(op)[0].shape[-1] > _bare(op)[1][0],
        values=tuple(_MODES),
        scope="any",
    ),
    Fault(
        "convolution shifted",
        Conv,
        lambda op, v: (
            f"the convolution has {abs(v)} more of its padding {'before' if v > 0 else 'after'} the input, "
            f"so it sees {'earlier' if v > 0 else 'later'} frames"
        ),
        lambda op, shift, run: _repadded(op, run, shift=shift),
        when=_is_padded,
        values=lambda op: list(dict.fromkeys([_bare(op)[1][0], -_bare(op)[1][0], 1, -1])),
        scope="any",
    ),
    Fault(
        "SAME padding",
        Conv,
        "the convolution is padded at the end of an axis alone, as TensorFlow's SAME does",
        lambda op, _, run: run(
            replace(
                op,
                x=pad(op.x, [each for size in op.x.shape[:1:-1] for each in (size % 2, 1)]),
                padding=(0, 0),
            )
        ),
        when=lambda op: op.weight.ndim == 4 and (op.stride, op.padding) == ((2, 2), (1, 1)),
    ),
    Fault(
        "convolution unpadded",
        Conv,
        "the convolution's input is not padded",
        lambda op, _, run: run(replace(op, padding=(*op.padding[:-1], 0))),
        when=lambda op: any(op.padding),
        reshapes=True,
    ),
    Fault(
        "padding not trimmed",
        Trim,
        "the last chunk's padding rows are not trimmed",
        lambda op, _, run: op.x,
        when=lambda op: len(op.rows) < len(op.x),
        common=True,
        reshapes=True,
    ),
    Fault(
        "padding partly trimmed",
        Trim,
        lambda op, v: f"the last chunk keeps {v} {'row' if v == 1 else 'rows'} too many, from its padding",
        lambda op, count, run: op.x[: len(op.rows) + count],
        when=lambda op: len(op.rows) + 1 < len(op.x),
        values=(1,),
        guess=lambda op, clues: [count for count in [_rows_too_many(clues)] if count > 0],
        reshapes=True,
    ),
    Fault(
        "rows lost",
        Result,
        lambda op, v: (
            f"the row count is off by {v[0]}: the {v[1]} {_rows(v[0])} {'is' if v[0] == 1 else 'are'} lost"
        ),
        _lost,
        when=lambda op: op.value.ndim == 2 and len(op.value) > 2,
        values=((2, "last"),),
        guess=lambda op, clues: [
            (-_rows_too_many(clues), end) for end in ("last", "first") if _rows_too_many(clues) < 0
        ],
        reshapes=True,
    ),
    Fault(
        "rows added",
        Result,
        lambda op, v: (
            f"the row count is off by {v[0]}: the {v[1]} is padded with "
            + ("zeros" if v[2] == "zeros" else "copies of the row beside it")
        ),
        _added,
        when=lambda op: op.value.ndim == 2,
        values=((3, "end", "zeros"),),
        guess=lambda op, clues: [
            (count, end, fill)
            for end in ("end", "start")
            for fill in ("zeros", "copies")
            if (count := _rows_too_many(clues)) > 0
        ],
        reshapes=True,
    ),
    Fault(
        "rows zeroed",
        Result,
        lambda op, v: f"the {v[1]} {_rows(v[0])} {'is' if v[0] == 1 else 'are'} left as zeros",
        _blanked,
        when=lambda op: op.value.ndim == 2 and len(op.value) > 2,
        values=((2, "last"),),
        guess=_blank_ends,
    ),
]
