"""How honest engines round, as edits to the reference."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dumps.reference.ops import (
    Activation,
    Attention,
    Conv,
    Edit,
    FrontEnd,
    Linear,
    Lookup,
    Norm,
    Op,
    Positions,
    Proceed,
    Product,
    Result,
    TransposedConv,
    Weighted,
)

_Q8_BLOCK = 32
_KEYS_AT_ONCE = 16  # that a tensor core adds up before it rounds
_MOST_KEYS_IN_F16 = 2048  # further on an f16 sum can stop growing, which is a fault and no rounding
_CANCELS = 8  # from this ratio of squared mean to variance on, a one-pass variance loses over three bits


def to_f16(x: Tensor) -> Tensor:
    """f16's precision without its range: overflow is a fault, and never part of a floor."""
    if (rounded := x.half().to(x.dtype)).sum().isfinite():
        return rounded
    mantissa, exponent = torch.frexp(x)
    beyond = torch.ldexp(mantissa.half().to(x.dtype), exponent)
    return torch.where(x.abs() < 65504, rounded, beyond)


def to_bf16(x: Tensor) -> Tensor:
    return x.bfloat16().to(x.dtype)


def to_q8(x: Tensor) -> Tensor:
    """ggml's q8_0: blocks of 32 values share one f16 scale. Rows that no block divides stay in f16."""
    if x.shape[-1] % _Q8_BLOCK:
        return to_f16(x)
    blocks = x.reshape(*x.shape[:-1], -1, _Q8_BLOCK)
    scale = blocks.abs().amax(dim=-1, keepdim=True) / 127
    return ((blocks / scale.where(scale > 0, 1.0)).round_().mul_(to_f16(scale))).reshape(x.shape)


def to_int8(x: Tensor, axes: int | tuple[int, ...] = -1) -> Tensor:
    """One scale for each row, as in CTranslate2."""
    scale = x.abs().amax(dim=axes, keepdim=True) / 127
    return torch.round(x / scale.where(scale > 0, 1.0)) * scale


Rounding = Callable[[Tensor], Tensor]
ROUND: dict[str, Rounding] = {"f16": to_f16, "bf16": to_bf16, "q8": to_q8}


def _edit(kind: type[Op], apply: Callable[[Any, Proceed], Any]) -> Edit:
    return Edit(kind, apply, piecewise=True)


def declared(
    precision: str, vary: Callable[[Rounding], Rounding] = lambda same: same, weights: bool = False
) -> list[Edit]:
    """Round what enters each product, convolution and attention.

    With `weights`, those are rounded too, as no file says how the engine has them.
    """
    if precision == "f32":
        return []
    other = vary(_half(precision))
    product = vary(to_int8 if precision == "int8" else ROUND[precision])
    edits = [
        _edit(Linear, lambda op, run: run(replace(op, x=product(op.x)))),
        _edit(Conv, lambda op, run: run(replace(op, x=other(op.x)))),
        _edit(Attention, lambda op, run: run(replace(op, q=other(op.q), k=other(op.k), v=other(op.v)))),
        _edit(TransposedConv, lambda op, run: run(replace(op, x=other(op.x)))),
        _edit(Product, lambda op, run: run(_rounded_product(op, product if op.stored else other))),
    ]
    if weights:
        edits += [
            _edit(Lookup, lambda op, run: product(run(op))),
            _edit(Positions, lambda op, run: other(run(op))),
            _edit(Weighted, lambda op, run: run(_rounded_weight(op, product, other))),
        ]
    if precision == "int8":  # such an engine quantizes the weights itself, as it loads them
        edits.append(_edit(Weighted, _int8_weights))
    return edits


def stored(precision: str, vary: Callable[[Rounding], Rounding]) -> Edit:
    """Round each tap, as an engine does that keeps them in 16 bits."""
    return _edit(Result, lambda op, run: vary(_half(precision))(run(op)))


def _half(precision: str) -> Rounding:
    return to_bf16 if precision == "bf16" else to_f16


@dataclass(frozen=True, eq=False)
class _Flash(Attention):
    """An online softmax whose weights, and whose running sum of values, are in f16."""

    def run(self) -> Tensor:
        mask, keys = self.whole_mask, self.k.shape[-2]
        best = self.q.new_full((*self.q.shape[:-1], 1), torch.finfo(self.q.dtype).min)
        total, summed = torch.zeros_like(best), self.q.new_zeros((*self.q.shape[:-1], self.v.shape[-1]))
        for first in range(0, keys, _KEYS_AT_ONCE):
            some = slice(first, first + _KEYS_AT_ONCE)
            scores = self.q @ self.k[..., some, :].mT * self.scale
            if mask is not None:
                scores += mask.expand(*mask.shape[:-1], keys)[..., some]
            before, best = best, torch.maximum(best, scores.amax(-1, keepdim=True))
            weights, shrink = (scores - best).exp(), (before - best).exp()
            total = total * shrink + weights.sum(-1, keepdim=True)
            summed = to_f16((to_f16(weights) @ self.v[..., some, :]).addcmul_(summed, shrink))
        return summed / total.where(total > 0, 1.0)


def _summing_in_f16(op: Attention, run: Proceed) -> Any:
    """An attention that an allowance has given another way of summing keeps that."""
    plain = type(op) is Attention and op.k.shape[-2] <= _MOST_KEYS_IN_F16
    return run(_Flash(**vars(op)) if plain else op)


F16_SUMS = _edit(Attention, _summing_in_f16)


def _rounded_product(op: Product, rounding: Rounding) -> Product:
    return replace(op, x=rounding(op.x), y=rounding(op.y))


def _rounded_weight(op: Weighted, product: Rounding, other: Rounding) -> Weighted:
    return replace(op, weight=(product if isinstance(op, Linear) else other)(op.weight))


def _int8_weights(op: Weighted, run: Proceed) -> Any:
    if isinstance(op, Norm):
        return run(op)
    x = to_int8(op.x, 1) if isinstance(op, Conv) else op.x
    return run(replace(op, x=x, weight=to_int8(op.weight, tuple(range(1, op.weight.ndim)))))


def shifted(seed: int) -> Callable[[Rounding], Rounding]:
    """The same rounding on a grid that lies elsewhere, for noise of the same size and another direction.

    Each channel is scaled a little, alike in every frame, so frames that are equal still round alike.
    """

    def vary(rounding: Rounding) -> Rounding:
        def varied(x: Tensor) -> Tensor:
            gains = 1 + 0.1 * (torch.rand(x.shape[-1], generator=torch.Generator().manual_seed(seed)) - 0.5)
            return rounding(x * gains) / gains

        return varied

    return vary


def _one_pass_norm(op: Norm, run: Proceed) -> Any:
    """Sums taken one value after another, and the variance as the mean square less the squared mean.

    That loses many digits in a frame whose mean far outweighs its spread. In any other it is a few times the usual
    error, which limits allow already.
    """
    result, variance, mean = run(op), *torch.var_mean(op.x, -1, correction=0, keepdim=True)
    cancels = mean * mean > _CANCELS * variance
    if op.statistics or not (op.centred and cancels.any()):
        return result
    x, bias = op.x.numpy(), 0 if op.bias is None else op.bias
    rough, square = (
        torch.from_numpy(each.cumsum(-1, x.dtype)[..., -1:] / x.shape[-1]) for each in (x, x * x)
    )
    spread = ((square - rough * rough).clamp(min=0) + op.eps).sqrt()
    # As a correction to the norm, which other edits may have changed.
    changed = ((result - bias) * (variance + op.eps).sqrt() + (mean - rough) * op.weight) / spread + bias
    return torch.where(cancels, changed, result)


def _summed(order: Callable[[Tensor], Tensor]) -> Edit:
    return _edit(Linear, lambda op, run: run(replace(op, x=order(op.x), weight=order(op.weight))))


def reordered(seed: int) -> tuple[Edit, ...]:
    return (_summed(lambda x: x.roll(7 * seed, -1)),)


# Where an activation is looked up in a table, another order of sums picks the next entry for a few values. One run
# meets too few of them to give a floor, so this moves every input by 1/32 to 1/64 of an f16 step.
NUDGED = _edit(Activation, lambda op, run: run(replace(op, x=op.x * (1 + 2.0**-16))))
PLAIN_NORMS = _edit(Norm, _one_pass_norm)
# Ways to compute the same thing, the roughest first. An edit of the front end makes it ours, in float32.
HONEST_WAYS: tuple[tuple[Edit, ...], ...] = (
    (PLAIN_NORMS,),
    (_summed(lambda x: x.flip(-1)), _edit(FrontEnd, lambda op, run: run(op))),
    (_summed(lambda x: x.roll(x.shape[-1] // 3, -1)), PLAIN_NORMS),
)
