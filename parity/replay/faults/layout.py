"""The right numbers in the wrong places."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from dumps.reference.ops import Attention, Conv, Linear, Proceed, Result, Weighted
from parity.replay.fault import Clues, Fault
from parity.verdict.limits import as_rows


def _interleaved_heads(op: Attention, _: None, run: Proceed) -> Any:
    _batch, heads, time, size = op.q.shape

    def split(x: Tensor) -> Tensor:
        return x.transpose(1, 2).reshape(1, time, size, heads).permute(0, 3, 1, 2).contiguous()

    result = run(replace(op, q=split(op.q), k=split(op.k), v=split(op.v)))
    return result.permute(0, 2, 3, 1).reshape(1, time, heads, size).transpose(1, 2)


def _in_block(op: Weighted, offset: int) -> str | None:
    """The name of the same module `offset` blocks away, if there is one."""
    stack, number, rest = op.in_stack or ("", 0, "")
    name = f"{stack}.{number + offset}.{rest}"
    return name if f"{name}.weight" in op.context.parameters else None


def _other_block(op: Weighted, offset: int, run: Proceed) -> Any:
    name, parameters = _in_block(op, offset) or op.name, op.context.parameters
    return run(replace(op, weight=parameters[f"{name}.weight"], bias=parameters.get(f"{name}.bias")))


def _shifted(op: Result, how: tuple[int, str], run: Proceed) -> Any:
    (frames, fill), value = how, run(op)
    rows = value.reshape(-1, value.shape[-1])
    moved, vacated = rows.roll(frames, 0), slice(0, frames) if frames > 0 else slice(frames, None)
    if fill != "wrapping round":
        moved[vacated] = 0 if fill == "filled with zeros" else rows[0 if frames > 0 else -1]
    return moved.reshape(value.shape)


def _shifts(op: Result, clues: Clues) -> list[tuple[int, str]]:
    actual, expected = as_rows(clues.actual), as_rows(clues.expected)
    reach = min(16, len(actual) - 1)
    shifts = [frames for frames in range(-reach, reach + 1) if frames]
    best = min(shifts, key=lambda frames: float(np.square(actual - np.roll(expected, frames, 0)).sum()))
    return [(best, fill) for fill in ("wrapping round", "filled with zeros", "repeating the edge")]


FAULTS = [
    Fault(
        "weight transposed",
        Linear,
        "the weight of {at} is transposed",
        lambda op, _, run: run(replace(op, weight=op.weight.T.reshape(op.weight.shape))),
        scope="one",
    ),
    Fault(
        "kernel reversed",
        Conv,
        "the convolution kernel is reversed in time",
        lambda op, _, run: run(replace(op, weight=op.weight.flip(-1))),
        scope="any",
    ),
    Fault(
        "kernel axes swapped",
        Conv,
        "the convolution kernel's time and frequency axes are swapped",
        lambda op, _, run: run(replace(op, weight=op.weight.transpose(-1, -2))),
        when=lambda op: op.weight.ndim == 4,
    ),
    Fault(
        "q and k swapped",
        Attention,
        "queries and keys are swapped",
        lambda op, _, run: run(replace(op, q=op.k, k=op.q)),
    ),
    Fault(
        "heads interleaved",
        Attention,
        "heads are split wrongly: interleaved, not in consecutive channels",
        _interleaved_heads,
        when=lambda op: op.q.shape[1] > 1,
    ),
    Fault(
        "layers swapped",
        Weighted,
        lambda op, v: (
            f"layers are swapped: this block has the weights of {(_in_block(op, v) or '').rsplit('.', 1)[0]}"
        ),
        _other_block,
        when=lambda op: any(_in_block(op, offset) for offset in (1, -1)),
        values=lambda op: [offset for offset in (1, -1, 2, -2, 3, -3) if _in_block(op, offset)],
    ),
    Fault(
        "output shifted",
        Result,
        "the output is shifted by {v[0]:+} frames, {v[1]}",
        _shifted,
        when=lambda op: op.value.shape[-2] > 1,
        values=((1, "repeating the edge"),),
        guess=_shifts,
    ),
    Fault(
        "output transposed",
        Result,
        "the output is stored channels first",
        lambda op, _, run: run(op).transpose(-1, -2).reshape(op.value.shape),
        when=lambda op: op.value.shape[-2] > 1,
    ),
]
