"""How honest engines round, as edits to the reference."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from dumps.reference.ops import Attention, Conv, Edit, FrontEnd, Linear, Result

_Q8_BLOCK = 32


def to_f16(x: Tensor) -> Tensor:
    """f16's precision without its range: overflow is a fault, and never part of a floor."""
    mantissa, exponent = torch.frexp(x)
    beyond = torch.ldexp(mantissa.half().to(x.dtype), exponent)
    return torch.where(x.abs() < 65504, x.half().to(x.dtype), beyond)


def to_bf16(x: Tensor) -> Tensor:
    return x.bfloat16().to(x.dtype)


def to_q8(x: Tensor) -> Tensor:
    """ggml's q8_0: blocks of 32 values share one f16 scale. Rows that no block divides stay in f16."""
    if x.shape[-1] % _Q8_BLOCK:
        return to_f16(x)
    blocks = x.reshape(*x.shape[:-1], -1, _Q8_BLOCK)
    scale = blocks.abs().amax(dim=-1, keepdim=True) / 127
    return (torch.round(blocks / scale.where(scale > 0, 1.0)) * to_f16(scale)).reshape(x.shape)


ROUND: dict[str, Callable[[Tensor], Tensor]] = {"f16": to_f16, "bf16": to_bf16, "q8": to_q8}


def declared(precision: str, stored: bool) -> tuple[Edit, ...]:
    """Round what enters each product, convolution and attention; with `stored`, each tap as well."""
    if precision == "f32":
        return ()
    product = ROUND[precision]
    other = to_f16 if precision == "q8" else product
    edits = (
        Edit(Linear, lambda op, run: run(replace(op, x=product(op.x)))),
        Edit(Conv, lambda op, run: run(replace(op, x=other(op.x)))),
        Edit(Attention, lambda op, run: run(replace(op, q=other(op.q), k=other(op.k), v=other(op.v)))),
    )
    return (*edits, Edit(Result, lambda op, run: other(run(op)))) if stored else edits


def _summed(order: Callable[[Tensor], Tensor]) -> Edit:
    return Edit(Linear, lambda op, run: run(replace(op, x=order(op.x), weight=order(op.weight))))


# The same sums in other orders. An edit of the front end makes it ours, in float32.
REORDERINGS: tuple[tuple[Edit, ...], ...] = (
    (),
    (_summed(lambda x: x.flip(-1)), Edit(FrontEnd, lambda op, run: run(op))),
    (_summed(lambda x: x.roll(x.shape[-1] // 3, -1)),),
)
