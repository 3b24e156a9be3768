"""One part is off by a factor or an offset while the rest is right."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dumps.format import Array
from dumps.reference.ops import Attention, Proceed, Result, Weighted
from parity.faults.fault import Clues, Fault
from parity.verdict.limits import as_rows, slice_errors


def _factor(actual: Array, expected: Array) -> float:
    """The least-squares factor, in as few digits as tell it from 1."""
    size = float(np.square(expected).sum())
    return 1 + float(f"{float(((actual - expected) * expected).sum()) / size:.4g}") if size else 1.0


def _scale_slice(op: Result, index: Any, factor: float, run: Proceed) -> Any:
    value = run(op).clone().contiguous()
    value.view(-1, value.shape[-1])[index] *= factor
    return value


def _worst_slice(clues: Clues, axis: int) -> list[tuple[int, float]]:
    _, *slices = slice_errors(clues.actual, clues.expected)
    index = int(slices[axis].argmax())
    actual, expected = (as_rows(value).take(index, axis) for value in (clues.actual, clues.expected))
    return [(index, round(_factor(actual, expected), 5))]


def _scale_head(op: Attention, how: tuple[int, float], run: Proceed) -> Any:
    result = run(op).clone()
    result[:, how[0]] *= how[1]
    return result


def _heads(op: Attention, clues: Clues) -> list[tuple[int, float]]:
    """The head whose scaling points most nearly along the error, and the factor that it would take."""
    error, fits = (clues.actual - clues.expected).ravel(), []
    for head in range(op.q.shape[1]):
        probed = clues.probe(lambda op, _, run, head=head: _scale_head(op, (head, 1.001), run))  # type: ignore[misc]
        slope = (probed - clues.expected).ravel() / 0.001
        if size := float(slope @ slope):
            fits.append(((error @ slope) ** 2 / size, head, float(error @ slope) / size))
    _, head, step = max(fits, default=(0.0, 0, 0.0))
    return [(head, 0.0), (head, 1 + float(f"{step:.2g}"))]


def _not_a_number(op: Result, _: None, run: Proceed) -> Any:
    return _scale_slice(op, (-1, -1), math.nan, run)


FAULTS = [
    Fault(
        "output scaled",
        Result,
        "the output is scaled by {v:.7g}",
        lambda op, factor, run: run(op) * factor,
        values=(1.001,),
        neutral=lambda op: 1.0,
        subtle=True,
    ),
    Fault(
        "output offset",
        Result,
        "the output is offset by {v:.6g}",
        lambda op, offset, run: run(op) + offset,
        values=(0.01,),
        neutral=lambda op: 0.0,
        subtle=True,
    ),
    Fault(
        "one frame",
        Result,
        "frame {v[0]} is scaled by {v[1]:g}",
        lambda op, how, run: _scale_slice(op, how[0], how[1], run),
        when=lambda op: op.value.shape[-2] > 1,
        values=lambda op: [(op.value.shape[-2] // 7, 1.001)],
        guess=lambda op, clues: _worst_slice(clues, 0),
        subtle=True,
    ),
    Fault(
        "one channel",
        Result,
        "channel {v[0]} is scaled by {v[1]:g}",
        lambda op, how, run: _scale_slice(op, (slice(None), how[0]), how[1], run),
        values=lambda op: [(op.value.shape[-1] // 3, 1.001)],
        guess=lambda op, clues: _worst_slice(clues, 1),
        subtle=True,
    ),
    Fault("one NaN", Result, "one value is NaN", _not_a_number, provable=False),
    Fault(
        "one head",
        Attention,
        "the output of head {v[0]} is scaled by {v[1]:g}",
        _scale_head,
        when=lambda op: op.q.shape[1] > 1,
        values=((1, 0.0),),
        guess=_heads,
    ),
    Fault(
        "weight scaled",
        Weighted,
        "the weight of {at} is scaled by {v:.7g}",
        lambda op, factor, run: run(replace(op, weight=op.weight * factor)),
        values=(1.001, 0.0),
        neutral=lambda op: 1.0,
        scope="one",
        subtle=True,
    ),
]
