"""Wrong tables of positions."""

import math

import torch
from torch import Tensor

from dumps.reference.ops import Positions
from parity.faults.fault import Fault


def sinusoids(op: Positions, first: int, chunks: int = 1, steps_less: int = 1, base: float = 10000) -> Tensor:
    rows, half = len(op.table), op.table.shape[1] // 2
    rates = torch.exp(torch.arange(half, dtype=op.table.dtype) * (-math.log(base) / (half - steps_less)))
    angles = torch.arange(first, first + rows * chunks, dtype=op.table.dtype)[:, None] * rates
    table = torch.cat([angles.sin(), angles.cos()], dim=1)
    return table if chunks == 1 else table.reshape(chunks, rows, -1)


def _interleave(x: Tensor) -> Tensor:
    return torch.stack(x.chunk(2, dim=-1), dim=-1).flatten(-2)


def _is_stored(op: Positions) -> bool:
    return bool((op.table - sinusoids(op, op.first)).abs().max() > 1e-4)


def is_sinusoids(op: Positions) -> bool:
    """A traced model's table may be learned, or be made in another way."""
    if not op.context.traced:
        return True
    width = op.table.shape[1]
    return width > 2 and not width % 2 and bool((op.table - sinusoids(op, op.first)).abs().max() < 1e-2)


FIRST_POSITION = Fault(
    "first position",
    Positions,
    "positions start at {v}, not {op.first}",
    lambda op, first, run: sinusoids(op, first),
    values=lambda op: [1 - op.first],
    when=is_sinusoids,
    guess=lambda op, clues: [
        first for first in (0, 1, 2) if first != op.first
    ],  # where no tap shows the rows
)

FAULTS = [
    FIRST_POSITION,
    Fault(
        "sinusoids interleaved",
        Positions,
        "sine and cosine are interleaved, not concatenated",
        lambda op, _, run: _interleave(run(op)),
        when=is_sinusoids,
    ),
    Fault(
        "cosines first",
        Positions,
        "the cosines come before the sines, not after them",
        lambda op, _, run: run(op).roll(op.table.shape[1] // 2, dims=-1),
        when=is_sinusoids,
    ),
    Fault(
        "sinusoid base",
        Positions,
        "the sinusoids' longest timescale is {v:g}, not 10000",
        lambda op, base, run: sinusoids(op, op.first, base=base),
        values=(1e3, 1e5, 1e6, 1500.0),
        when=is_sinusoids,
    ),
    Fault(
        "positions run on",
        Positions,
        "positions run on across chunks, and should restart in each",
        lambda op, _, run: sinusoids(op, op.first, op.chunks),
        when=lambda op: op.chunks > 1,
    ),
    Fault(
        "sinusoid rates",
        Positions,
        "the sinusoids' exponent is divided by D/2, not D/2 - 1",
        lambda op, _, run: sinusoids(op, op.first, steps_less=0),
        when=is_sinusoids,
    ),
    Fault(
        "positions recomputed",
        Positions,
        "the position table is recomputed from the formula, not read from the weights",
        lambda op, _, run: sinusoids(op, op.first),
        when=lambda op: is_sinusoids(op) and _is_stored(op),
        subtle=True,
    ),
    Fault(
        "positions missing",
        Positions,
        "no positions are added",
        lambda op, _, run: torch.zeros_like(op.table),
    ),
    Fault(
        "positions scaled",
        Positions,
        lambda op, v: "the positions are added twice" if v == 2 else f"the positions are scaled by {v:.7g}",
        lambda op, factor, run: run(op) * factor,
        values=(2.0,),
        neutral=lambda op: 1.0,
    ),
]
