"""Rounding that the engine did not declare."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import gguf
import torch
from torch import Tensor

from dumps.reference.ops import Activation, Attention, Conv, Linear, Norm, Op, Proceed, Result
from dumps.reference.rounding import ROUND, declared, to_f16
from parity.faults.fault import Fault

# Where upstream scales the queries, most ports scale the scores, and so round other numbers.
_UNSCALED = "-unscaled"
_WITH_QUERIES = ("f16", "bf16", f"f16{_UNSCALED}", f"bf16{_UNSCALED}")
_QUERIES_AT_ONCE = 2048
_KEPT = 12
_recent: dict[bytes, Tensor] = {}  # summing in f16 is slow, and most hypotheses leave attention's input alone


def _with_queries(says: str) -> Callable[[Op, str], str]:
    return lambda op, how: (
        says.format(v=how.removesuffix(_UNSCALED)) + ", with the queries not yet scaled" * (_UNSCALED in how)
    )


def _through_f16(x: Tensor) -> Tensor:
    """With f16's range too."""
    return x.half().to(x.dtype)


def _stored_as(op: Linear, name: str, run: Proceed) -> Any:
    if name in ROUND:
        return run(replace(op, weight=ROUND[name](op.weight)))
    kind = gguf.GGMLQuantizationType[name.upper()]
    values = gguf.dequantize(gguf.quantize(op.weight.float().numpy(), kind), kind)
    return run(replace(op, weight=torch.from_numpy(values).to(op.weight.dtype)))


def _everything(op: Op, how: str, run: Proceed) -> Any:
    precision, unscaled, _ = how.partition(_UNSCALED)
    if unscaled and isinstance(op, Attention) and op.scale == 1 and op.scaled:
        scale = op.q.shape[-1] ** -0.5
        op = replace(op, q=op.q / scale, scale=scale)
    return next(edit for edit in declared(precision) if isinstance(op, edit.kind)).apply(op, run)


def _squares_in_f16(op: Norm, _: None, run: Proceed) -> Any:
    x = op.x - op.x.mean(dim=-1, keepdim=True) if op.centred else op.x
    y = x * torch.rsqrt(_through_f16(_through_f16(x) ** 2).mean(dim=-1, keepdim=True) + op.eps) * op.weight
    return y if op.bias is None else y + op.bias


@dataclass(frozen=True, eq=False)
class _SummedInF16(Attention):
    """Flash attention, one key after another. As a kind of operation, it keeps what other edits change."""

    def run(self) -> Tensor:
        q, k, v = (to_f16(each).float() for each in (self.q, self.k, self.v))
        mask = self.mask if self.bias is None else self.whole_mask
        state = hashlib.sha256(repr((q.shape, k.shape, self.scale, self.causal)).encode())
        for each in (q, k, v) if mask is None else (q, k, v, mask):
            state.update(each.contiguous().numpy().data)
        if state.digest() not in _recent:
            while len(_recent) >= _KEPT:
                del _recent[next(iter(_recent))]
            _recent[state.digest()] = self._computed(q, k, v)
        return _recent[state.digest()].to(self.q.dtype, copy=True)

    def _computed(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if (mask := self.whole_mask) is not None:
            mask = mask.float().expand(*q.shape[:-1], k.shape[-2])
        result = torch.empty(*q.shape[:-1], v.shape[-1])
        for head in product(range(q.shape[0]), range(q.shape[1])):
            for first in range(0, q.shape[2], _QUERIES_AT_ONCE):
                at = (*head, slice(first, first + _QUERIES_AT_ONCE))
                scores = k[head] @ q[at].T * self.scale
                result[at] = _summed_in_f16(scores if mask is None else scores + mask[at].T, v[head])
        return result


def _summed_in_f16(scores: Tensor, values: Tensor) -> Tensor:
    """`scores` is [keys, queries]. Each query's sum is scaled down whenever its best score so far rises."""
    best = scores.cummax(0).values.clamp(min=torch.finfo(scores.dtype).min)
    weights, shrinks = (scores - best).exp(), (torch.cat([best[:1], best[:-1]]) - best).exp()
    wide = torch.zeros(scores.shape[1], values.shape[1])
    narrow = wide.half()
    for weight, shrink, value in zip(weights[..., None], shrinks[..., None], values, strict=True):
        wide.copy_(narrow.copy_(wide.mul_(shrink).addcmul_(weight, value)))
    return wide / (scores - best[-1]).exp().sum(0)[:, None]


def _rounding(name: str, on: type[Op], says: Any, change: Any, **more: Any) -> Fault:
    return Fault(name, on, says, change, subtle=True, rounds=True, **more)


FAULTS = [
    Fault(
        "weight quantized",
        Linear,
        "the weight of {at} is rounded to {v}",
        _stored_as,
        when=lambda op: op.weight.shape[1] % 32 == 0,
        values=("q8_0", "q4_0"),
        scope="one",
    ),
    Fault(
        "weights rounded",
        Linear,
        "the matrices are rounded to {v}",
        _stored_as,
        values=lambda op: ["bf16", "f16"],
        subtle=True,
        when=lambda op: not torch.equal(ROUND["bf16"](op.weight), op.weight),
    ),
    _rounding(
        "tap rounded",
        Result,
        "the output is rounded to {v}",
        lambda op, to, run: ROUND[to](run(op)),
        values=("f16", "bf16"),
    ),
    _rounding(
        "convolution input rounded",
        Conv,
        "the convolutions round their input to {v}",
        lambda op, to, run: run(replace(op, x=ROUND[to](op.x))),
        values=("f16", "bf16"),
        common=True,
    ),
    _rounding(
        "convolution in f16",
        Conv,
        "the convolutions round their input and their kernel to f16",
        lambda op, _, run: run(replace(op, x=to_f16(op.x), weight=to_f16(op.weight))),
        # A kernel that came from bf16 loses only a few subnormals, which no replay could tell.
        when=lambda op: bool((to_f16(op.weight) - op.weight).norm() > 1e-5 * op.weight.norm()),
    ),
    *(
        _rounding(
            f"product input in {to}",
            Linear,
            "activations are rounded to {v} before matrix products",
            lambda op, to, run: run(replace(op, x=ROUND[to](op.x))),
            values=(to,),
        )
        for to in ROUND
    ),
    _rounding(
        "keys and values rounded",
        Attention,
        "attention rounds its keys and values to {v}",
        lambda op, to, run: run(replace(op, k=ROUND[to](op.k), v=ROUND[to](op.v))),
        values=("f16", "bf16"),
    ),
    _rounding(
        "attention rounded",
        Attention,
        _with_queries("attention rounds its queries, keys and values to {v}"),
        _everything,
        values=_WITH_QUERIES,
    ),
    _rounding(
        "attention sums in f16",
        Attention,
        "attention adds its values up in f16, as ggml's untiled flash attention on the CPU does",
        lambda op, _, run: run(_SummedInF16(**vars(op))),
        common=True,
    ),
    _rounding(
        "activations rounded",
        Op,
        _with_queries("activations are rounded to {v} before products, convolutions and attention"),
        _everything,
        when=lambda op: isinstance(op, Linear | Conv | Attention),
        values=_WITH_QUERIES,
    ),
    _rounding(
        "GELU table",
        Activation,
        lambda op, _: (
            "GELU is the tanh approximation through an f16 table, as in ggml_gelu, not the erf form"
            if op.name == "gelu"
            else "GELU goes through an f16 table, as in ggml_gelu"
        ),
        lambda op, _, run: torch.where(
            op.x.abs() < 10, to_f16(run(replace(op, name="gelu_tanh", x=to_f16(op.x)))), op.x.relu()
        ),
        common=True,
        when=lambda op: op.name in ("gelu", "gelu_tanh"),
    ),
    _rounding(
        "f16 accumulation",
        Linear,
        "matrix products give their result in f16, which overflows past 65504",
        lambda op, _, run: _through_f16(run(op)),
    ),
    _rounding(
        "f16 norm",
        Norm,
        "the norm squares its input in f16, which overflows past 256",
        _squares_in_f16,
        when=lambda op: not op.statistics,
    ),
]
