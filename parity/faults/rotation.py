"""RoPE: upstream's rotation of the queries and keys is undone, and the angles that the engine had are put in its place."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dumps.reference.ops import Attention, Norm, Proceed
from parity.faults.fault import Clues, Fault

Places = Callable[[Tensor], Tensor]  # from each row's number to the position that it is turned for


def _own(op: Attention) -> Tensor:
    assert op.rates is not None
    return op.rates


def _turned(
    x: Tensor, rates: Tensor, adjacent: bool, places: Places = lambda rows: rows, held: Any = None
) -> Tensor:
    """`held` is the type that the sines and cosines are rounded to."""
    angles = places(torch.arange(x.shape[-2], dtype=x.dtype))[:, None] * rates.to(x.dtype)
    part, rest = x[..., : 2 * len(rates)], x[..., 2 * len(rates) :]
    a, b = (part[..., 0::2], part[..., 1::2]) if adjacent else part.chunk(2, dim=-1)
    cos, sin = (each.to(held or x.dtype).to(x.dtype) for each in (angles.cos(), angles.sin()))
    pairs = [a * cos - b * sin, b * cos + a * sin]
    return torch.cat([torch.stack(pairs, -1 if adjacent else -2).flatten(-2), rest], dim=-1)


def _redone(
    op: Attention,
    run: Proceed,
    rates: Tensor | None = None,
    queries: Places = lambda rows: rows,
    keys: Places | None = None,
    other_pairs: bool = False,
    held: Any = None,
) -> Any:
    rates, adjacent = _own(op) if rates is None else rates, op.adjacent != other_pairs

    def redo(x: Tensor, places: Places) -> Tensor:
        return _turned(_turned(x, -_own(op), op.adjacent), rates, adjacent, places, held)

    q, k = redo(op.q, queries), redo(op.k, keys or queries)
    return run(replace(op, q=q, k=k, rates=rates, adjacent=adjacent))


def _falling(base: float, pairs: int) -> Tensor:
    """In float32, as engines and upstream have them."""
    return (max(base, 1.0) ** -(torch.arange(pairs, dtype=torch.float64) / pairs)).float().double()


def _base(op: Attention) -> float:
    """No scaling bends the first frequencies."""
    rates = _own(op)
    return float(f"{float(rates[0] / rates[1]) ** len(rates):.4g}")


def _scaling(op: Attention) -> Tensor:
    """What upstream makes of each plain frequency."""
    ratio = _own(op) / _falling(_base(op), len(_own(op)))
    return ratio.where((ratio - 1).abs() > 1e-4, 1.0)


def _has_rope(op: Attention) -> bool:
    rates = op.rates
    return (
        rates is not None
        and rates.ndim == 1
        and 2 < 2 * len(rates) <= op.q.shape[-1]
        and 0 < float(rates[1]) < float(rates[0])
    )


def _head_norms(op: Attention) -> list[Norm]:
    return [each for each in op.context.earlier if isinstance(each, Norm) and each.x.ndim == 4]


def _normed_late(op: Attention, _: None, run: Proceed) -> Any:
    q, k = (
        replace(norm, x=_turned(norm.x.transpose(1, 2), _own(op), op.adjacent)).run()
        for norm in _head_norms(op)
    )
    return run(replace(op, q=q, k=k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)))


def _widths(op: Attention) -> list[int]:
    size = op.q.shape[-1]
    widths = (size, size // 2, size // 4, 3 * size // 4, size // 8, len(_own(op)), 4 * len(_own(op)))
    return [
        each
        for each in dict.fromkeys(widths)
        if 2 <= each <= size and not each % 2 and each != 2 * len(_own(op))
    ]


def _slow_pairs_still(op: Attention, channels: int, run: Proceed) -> Any:
    return _redone(op, run, _own(op) * (2 * torch.arange(len(_own(op))) < channels))


def _paired_across_head(op: Attention, own_rates: bool, run: Proceed) -> Any:
    pairs, turned = op.q.shape[-1] // 2, len(_own(op))
    rates = _own(op) if own_rates else _falling(_base(op), pairs)[:turned]
    return _redone(op, run, torch.nn.functional.pad(rates, (0, pairs - turned)))


def _slowed_by(op: Attention, factor: float, run: Proceed) -> Any:
    """Llama 3 and YaRN blend each plain frequency with the slowed one."""
    ratio = _scaling(op)
    slowed = (1 - ratio) / (1 - ratio.min())
    return _redone(op, run, _own(op) / ratio * (1 - slowed + slowed / factor))


def _slows_some(op: Attention) -> bool:
    if not _has_rope(op) or not _own(op).all():
        return False
    return not math.isclose(*map(float, _scaling(op).aminmax()), rel_tol=1e-3)


def _one_side(op: Attention, side: str, run: Proceed) -> Any:
    if side == "queries":
        return _redone(op, run, keys=torch.zeros_like)
    return _redone(op, run, queries=torch.zeros_like, keys=torch.clone)


def _last_right_position(op: Attention, clues: Clues) -> list[int]:
    """Under a causal mask, every row before the first wrong position is right."""
    if op.causal:
        return [row for row in [clues.first_wrong_row - 1] if row > 0]
    return [row - 1 for row in (1 << n for n in range(3, 13)) if row < op.k.shape[-2]]


def _scales(op: Attention, clues: Clues) -> list[float]:
    """Angles wrap round, so a fit must start near its end."""
    return [clues.nearest([2 ** (n / 2) for n in range(-6, 11) if n] + [3.0, 1 / 3])]


def _fault(
    name: str, says: str | Callable[[Any, Any], str], change: Callable[[Any, Any, Proceed], Any], **more: Any
) -> Fault:
    return Fault(name, Attention, says, change, **{"when": _has_rope, **more})


_PAIRS = {True: "adjacent channels", False: "the two halves"}

FAULTS = [
    _fault(
        "norm after RoPE",
        "the queries and keys are normed after RoPE, not before it",
        _normed_late,
        when=lambda op: _has_rope(op) and len(_head_norms(op)) == 2,
    ),
    _fault(
        "RoPE base",
        lambda op, base: f"the RoPE base is {base:.10g}, not {_base(op):.10g}",
        lambda op, base, run: _redone(op, run, _falling(base, len(_own(op))) * _scaling(op)),
        values=(1e4, 1e5, 5e5, 1e6, 5e6, 1e7),
        neutral=_base,
    ),
    _fault(
        "RoPE pairing",
        lambda op, _: f"RoPE pairs {_PAIRS[not op.adjacent]}, not {_PAIRS[op.adjacent]}",
        lambda op, _, run: _redone(op, run, other_pairs=True),
    ),
    _fault("RoPE missing", "RoPE is missing", lambda op, _, run: _redone(op, run, queries=torch.zeros_like)),
]

MEASURED = [
    _fault(
        "RoPE scaling missing",
        lambda op, _: (
            f"RoPE's frequencies are not scaled; upstream slows them by up to {1 / _scaling(op).min():.4g} times"
        ),
        lambda op, _, run: _redone(op, run, _own(op) / _scaling(op)),
        when=lambda op: _has_rope(op) and bool(_own(op).all() and (_scaling(op) != 1).any()),
    ),
    _fault(
        "RoPE scaling",
        lambda op, factor: (
            f"RoPE's positions are divided by {factor / _scaling(op)[0]:.5g}, not by {1 / _scaling(op)[0]:.5g}"
        ),
        lambda op, factor, run: _redone(op, run, _own(op) / factor),
        values=(2.0,),
        guess=_scales,
        neutral=lambda op: 1.0,
    ),
    _fault(
        "RoPE scaling linear",
        "RoPE slows all its frequencies alike, where upstream slows only the low ones",
        lambda op, _, run: _redone(op, run, _own(op) / _scaling(op) * _scaling(op).min()),
        when=_slows_some,
    ),
    _fault(
        "RoPE scaling factor",
        lambda op, factor: (
            f"RoPE slows its low frequencies {factor:.5g} times, not {1 / _scaling(op).min():.5g}"
        ),
        _slowed_by,
        when=_slows_some,
        values=(8.0, 2.0, 4.0, 16.0, 32.0),
        neutral=lambda op: float(f"{1 / _scaling(op).min():.5g}"),
    ),
    _fault(
        "RoPE pairs across the head",
        lambda op, own_rates: (
            f"RoPE pairs the halves of the whole head, not of the {2 * len(_own(op))} channels that it turns"
            + ("" if own_rates else ", and takes its frequencies from the whole head too")
        ),
        _paired_across_head,
        when=lambda op: _has_rope(op) and 2 * len(_own(op)) < op.q.shape[-1],
        values=(True, False),
    ),
    _fault(
        "RoPE pairs within a part",
        lambda op, _: (
            f"RoPE pairs channels within the first {2 * _own(op).count_nonzero()}, not the halves of the whole head"
        ),
        lambda op, _, run: _redone(op, run, _own(op)[_own(op) != 0]),
        when=lambda op: _has_rope(op) and not _own(op).all(),
    ),
    _fault(
        "RoPE tables rounded",
        "RoPE's sines and cosines are rounded to {v}",
        lambda op, name, run: _redone(op, run, held={"f16": torch.float16, "bf16": torch.bfloat16}[name]),
        values=("f16", "bf16"),
        subtle=True,
        rounds=True,
    ),
    _fault(
        "RoPE width",
        lambda op, width: (
            f"RoPE turns {width} of a head's {op.q.shape[-1]} channels, not {2 * len(_own(op))}"
        ),
        lambda op, width, run: _redone(op, run, _falling(_base(op), width // 2)),
        values=_widths,
    ),
    _fault(
        "RoPE cut short",
        lambda op, width: (
            f"RoPE turns only the fastest {width // 2} of its {len(_own(op))} pairs of channels"
        ),
        _slow_pairs_still,
        values=lambda op: [each for each in _widths(op) if each < 2 * len(_own(op))],
    ),
    _fault(
        "RoPE sign",
        "RoPE turns the wrong way: the sign of its sine is lost",
        lambda op, _, run: _redone(op, run, -_own(op)),
    ),
    _fault(
        "RoPE of one side",
        "RoPE is applied to the {v} alone",
        _one_side,
        values=("queries", "keys"),
    ),
    _fault(
        "RoPE offset",
        "RoPE's positions of the queries are {v:+} from those of the keys",
        lambda op, offset, run: _redone(op, run, queries=lambda rows: rows + offset, keys=torch.clone),
        values=(1, -1, 2, -2),
    ),
    _fault(
        "RoPE stuck",
        "RoPE's position is stuck at {v}",
        lambda op, last, run: _redone(op, run, queries=lambda rows: rows.clamp(max=last)),
        values=(1,),
        guess=_last_right_position,
    ),
    _fault(
        "RoPE restarts",
        "RoPE's position starts again at 0 after {v}",
        lambda op, last, run: _redone(op, run, queries=lambda rows: rows % (last + 1)),
        values=(1,),
        guess=_last_right_position,
    ),
]
