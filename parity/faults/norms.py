"""What a norm summed over, and where in its block it stands."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dumps.reference.ops import Activation, Linear, Norm, Op, Proceed, Residual
from parity.faults.fault import Fault

_GROUPS = (2, 3, 4, 6, 8, 12, 16, 32)


def _over(op: Norm, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    x = x - x.mean(axes, keepdim=True) if op.centred else x
    y = (x * (x.square().mean(axes, keepdim=True) + op.eps).rsqrt()).reshape(op.x.shape) * op.weight
    return y if op.bias is None else y + op.bias


def _spanning(op: Norm, span: str, run: Proceed) -> Tensor:
    return _over(op, op.x, (-2,) if span == "across" else (-2, -1))


def _span_words(op: Norm, span: str) -> str:
    if op.label in ("GroupNorm", "InstanceNorm"):
        own, other = "the frames of each group", "the channels of each frame"
    else:
        own, other = (
            ("each head", "the heads") if op.x.ndim == 4 else ("the channels of each frame", "the frames")
        )
    whole = "all heads together" if op.x.ndim == 4 else "all frames and channels together"
    return f"{op.kind} sums over {other if span == 'across' else whole}, not over {own}"


def _padded_widths(op: Norm) -> list[int]:
    width = op.x.shape[-1]
    return sorted({width + -width % size for size in (32, 64, 128, 256, 512)} - {width}) or [2 * width]


def _with_padding(op: Norm, width: int, run: Proceed) -> Any:
    x, weight = (torch.nn.functional.pad(each, (0, width - op.x.shape[-1])) for each in (op.x, op.weight))
    y = run(replace(op, x=x, weight=weight, bias=None))[..., : op.x.shape[-1]]
    return y if op.bias is None else y + op.bias


def _norms_of_block(op: Op) -> list[str]:
    stack, number, _ = op.in_stack or ("?", 0, "")
    parameters = op.context.parameters
    weights = (
        name for name in parameters if name.startswith(f"{stack}.{number}.") and name.endswith(".weight")
    )
    return [name.removesuffix(".weight") for name in weights if len(parameters.shape(name)) == 1]


def _follows_residual(op: Op) -> bool:
    earlier = op.context.earlier
    return (
        isinstance(op, Norm) and not op.before_branch and bool(earlier) and isinstance(earlier[-1], Residual)
    )


def _starts_branch(op: Op) -> bool:
    """It reads the stream itself, as in a block whose norms come after its residual connections."""
    if not (isinstance(op, Linear) and op.in_stack):
        return False
    norms = [each for each in op.context.earlier if _follows_residual(each)]
    stream = norms[-1].x if norms and isinstance(norms[-1], Norm) else op.context.step_input
    if norms and op.context.earlier[-1] is norms[-1]:
        return True
    return (
        stream is not None
        and stream.numel() == op.x.numel()
        and torch.equal(stream.reshape(op.x.shape), op.x)
    )


def _pre_norm(op: Norm | Linear, eps: float, run: Proceed) -> Any:
    if isinstance(op, Norm):
        return op.x.clone()
    name = _norms_of_block(op)[sum(isinstance(each, Residual) for each in op.context.earlier)]
    weight, bias = op.context.parameters[f"{name}.weight"], op.context.parameters.get(f"{name}.bias")
    return run(replace(op, x=Norm(name, op.context, op.x, weight, bias, eps, bias is not None).run()))


def _on_the_branch(op: Norm, _: None, run: Proceed) -> Any:
    added = op.context.earlier[-1]
    assert isinstance(added, Residual)
    return added.stream.reshape(op.x.shape) + run(replace(op, x=added.branch.reshape(op.x.shape)))


def _after_activation(op: Activation, _: None, run: Proceed) -> Any:
    norm = op.context.earlier[-1]
    assert isinstance(norm, Norm)
    y = replace(norm, x=run(replace(op, x=norm.x))).run()
    return y.reshape(op.x.shape) if norm.label.endswith("pNorm") or y.shape == op.x.shape else y.mT


def _own_statistics(op: Norm, _: None, run: Proceed) -> Any:
    variance, mean = torch.var_mean(op.x.flatten(0, -2), 0, correction=0)
    return run(replace(op, statistics=(mean, variance)))


def _has_its_own(op: Norm) -> bool:
    return not op.statistics and op.x.ndim > 1


MEASURED = [
    Fault(
        "norm span", Norm, _span_words, _spanning, when=_has_its_own, values=("across", "all"), scope="any"
    ),
    Fault(
        "norm groups",
        Norm,
        "{op.kind} sums over {v} groups apart, not over all of a row",
        lambda op, groups, run: _over(op, op.x.unflatten(-1, (groups, -1)), (-1,)),
        when=_has_its_own,
        values=lambda op: [each for each in _GROUPS if not op.x.shape[-1] % each and each < op.x.shape[-1]],
        scope="any",
    ),
    Fault(
        "norm width",
        Norm,
        lambda op, width: (
            f"{op.kind} sums over {width} values, of which {width - op.x.shape[-1]} are padding"
        ),
        _with_padding,
        when=lambda op: not op.label,
        values=_padded_widths,
    ),
    Fault(
        "mean removed",
        Norm,
        "RMSNorm subtracts the mean, like LayerNorm",
        lambda op, _, run: run(replace(op, centred=True)),
        when=lambda op: not op.centred,
        scope="any",
    ),
    Fault(
        "gain less one",
        Norm,
        "the RMSNorm gain is w, not 1 + w",
        lambda op, _, run: run(replace(op, weight=op.weight - 1)),
        when=lambda op: not op.centred,
        scope="any",
    ),
    Fault(
        "norm statistics",
        Norm,
        "{op.kind} uses the input's own mean and variance, as in training, and not the stored ones",
        _own_statistics,
        when=lambda op: bool(op.statistics),
    ),
    Fault(
        "pre-norm",
        Op,
        "the block is pre-norm: each norm is applied before its branch, not after its residual connection",
        _pre_norm,
        when=lambda op: _follows_residual(op) or _starts_branch(op),
        values=(1e-5,),
        guess=lambda op, clues: [
            each.eps for each in clues.ops if isinstance(each, Norm) and _follows_residual(each)
        ][:1],
    ),
    Fault(
        "norm on the branch",
        Norm,
        "the norm is applied to the branch before the residual connection, not to the sum after it",
        _on_the_branch,
        when=_follows_residual,
        scope="any",
    ),
    Fault(
        "norm after activation",
        Activation,
        "the norm comes after {at}, not before it",
        _after_activation,
        when=lambda op: any(isinstance(each, Norm) for each in op.context.earlier[-1:]),
    ),
]
