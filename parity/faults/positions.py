"""Wrong positions: sinusoid tables and RoPE."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dumps.reference.ops import Attention, Norm, Positions, Proceed
from parity.faults.fault import Fault


def _sinusoids(
    op: Positions, first: int, chunks: int = 1, steps_less: int = 1, base: float = 10000
) -> Tensor:
    rows, half = len(op.table), op.table.shape[1] // 2
    rates = torch.exp(torch.arange(half, dtype=op.table.dtype) * (-math.log(base) / (half - steps_less)))
    angles = torch.arange(first, first + rows * chunks, dtype=op.table.dtype)[:, None] * rates
    table = torch.cat([angles.sin(), angles.cos()], dim=1)
    return table if chunks == 1 else table.reshape(chunks, rows, -1)


def _interleave(x: Tensor) -> Tensor:
    return torch.stack(x.chunk(2, dim=-1), dim=-1).flatten(-2)


def _is_stored(op: Positions) -> bool:
    return bool((op.table - _sinusoids(op, op.first)).abs().max() > 1e-4)


def _is_sinusoids(op: Positions) -> bool:
    """A traced model's table may be learned, or be made in another way."""
    if not op.context.traced:
        return True
    width = op.table.shape[1]
    return width > 2 and not width % 2 and bool((op.table - _sinusoids(op, op.first)).abs().max() < 1e-2)


def _rotate(x: Tensor, base: float, direction: int = 1) -> Tensor:
    """RoPE that pairs channel i with i + half."""
    half = x.shape[-1] // 2
    rates = (base ** -(torch.arange(half, dtype=torch.float64) / half)).float().to(x.dtype)
    angles = direction * torch.arange(x.shape[-2], dtype=x.dtype)[:, None] * rates
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], dim=-1)


def _rope(op: Attention, run: Proceed, base: float | None, adjacent: bool = False) -> Any:
    """Undo upstream's rotation of q and k, and apply another, or none."""

    def redo(x: Tensor) -> Tensor:
        assert op.context.rope_base
        x = _rotate(x, op.context.rope_base, -1)
        x = torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1) if adjacent else x
        return x if base is None else _rotate(x, max(base, 1.0))

    return run(replace(op, q=redo(op.q), k=redo(op.k)))


def _head_norms(op: Attention) -> list[Norm]:
    return [each for each in op.context.earlier if isinstance(each, Norm) and each.x.ndim == 4]


def _normed_late(op: Attention, _: None, run: Proceed) -> Any:
    assert op.context.rope_base
    q, k = (
        replace(norm, x=_rotate(norm.x.transpose(1, 2), op.context.rope_base)).run()
        for norm in _head_norms(op)
    )
    return run(replace(op, q=q, k=k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)))


def _has_rope(op: Attention) -> bool:
    return op.context.rope_base is not None


FAULTS = [
    Fault(
        "first position",
        Positions,
        "positions start at {v}, not {op.first}",
        lambda op, first, run: _sinusoids(op, first),
        values=lambda op: [first for first in (0, 1, 2, -3, 5) if first != op.first],
        when=_is_sinusoids,
    ),
    Fault(
        "sinusoids interleaved",
        Positions,
        "sine and cosine are interleaved, not concatenated",
        lambda op, _, run: _interleave(run(op)),
        when=_is_sinusoids,
    ),
    Fault(
        "cosines first",
        Positions,
        "the cosines come before the sines, not after them",
        lambda op, _, run: run(op).roll(op.table.shape[1] // 2, dims=-1),
        when=_is_sinusoids,
    ),
    Fault(
        "sinusoid base",
        Positions,
        "the sinusoids' longest timescale is {v:g}, not 10000",
        lambda op, base, run: _sinusoids(op, op.first, base=base),
        values=(1e3, 1e5, 1e6, 1500.0),
        when=_is_sinusoids,
    ),
    Fault(
        "positions run on",
        Positions,
        "positions run on across chunks, and should restart in each",
        lambda op, _, run: _sinusoids(op, op.first, op.chunks),
        when=lambda op: op.chunks > 1,
    ),
    Fault(
        "sinusoid rates",
        Positions,
        "the sinusoids' exponent is divided by D/2, not D/2 - 1",
        lambda op, _, run: _sinusoids(op, op.first, steps_less=0),
        when=_is_sinusoids,
    ),
    Fault(
        "positions recomputed",
        Positions,
        "the position table is recomputed from the formula, not read from the weights",
        lambda op, _, run: _sinusoids(op, op.first),
        when=lambda op: _is_sinusoids(op) and _is_stored(op),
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
    Fault(
        "norm after RoPE",
        Attention,
        "the queries and keys are normed after RoPE, not before it",
        _normed_late,
        when=lambda op: _has_rope(op) and len(_head_norms(op)) == 2,
    ),
    Fault(
        "RoPE base",
        Attention,
        "the RoPE base is {v:.10g}, not {op.context.rope_base:.10g}",
        lambda op, base, run: _rope(op, run, base),
        when=_has_rope,
        values=(1e4, 1e5, 5e5, 1e6, 5e6, 1e7),
        neutral=lambda op: op.context.rope_base,
    ),
    Fault(
        "RoPE pairing",
        Attention,
        "RoPE pairs adjacent channels, not the two halves",
        lambda op, _, run: _rope(op, run, op.context.rope_base, adjacent=True),
        when=_has_rope,
    ),
    Fault(
        "RoPE missing", Attention, "RoPE is missing", lambda op, _, run: _rope(op, run, None), when=_has_rope
    ),
]
