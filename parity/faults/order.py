"""A step that is left out, done twice, or done at the wrong place."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dumps.reference.ops import Activation, Linear, Norm, Op, Proceed, Residual, Result, Weighted
from parity.faults.fault import Fault
from parity.faults.formula import ACTIVATIONS, keeps_shape


def _norm_of_stream(op: Residual) -> Norm:
    return next(
        each for each in reversed(op.context.earlier) if isinstance(each, Norm) and each.x is op.stream
    )


def _is_pre_norm(op: Residual) -> bool:
    return any(isinstance(each, Norm) and each.x is op.stream for each in op.context.earlier)


def _reads_stream(op: Op) -> bool:
    source = op.context.step_input
    if not isinstance(op, Norm) or source is None:
        return False
    return op.before_branch and bool(op.in_stack) and op.x.shape[-2:] == source.shape[-2:]


def _post_norm(op: Norm | Residual, _: None, run: Proceed) -> Any:
    return op.x.clone() if isinstance(op, Norm) else replace(_norm_of_stream(op), x=run(op)).run()


def _block_input(op: Norm) -> Tensor:
    assert op.context.step_input is not None
    return op.context.step_input.reshape(op.x.shape)


def _bias_after_activation(op: Activation, _: None, run: Proceed) -> Any:
    before = op.context.earlier[-1]
    assert isinstance(before, Weighted) and before.bias is not None
    channels_last = isinstance(before, Linear) or (isinstance(before, Norm) and before.x.shape == op.x.shape)
    bias = before.bias if channels_last else before.bias.reshape(-1, *[1] * (op.x.ndim - 2))
    return run(replace(op, x=op.x - bias)) + bias


def _follows_bias(op: Activation) -> bool:
    before = op.context.earlier[-1] if op.context.earlier else None
    return isinstance(before, Weighted) and before.bias is not None and before.bias.ndim == 1


def _is_log_probabilities(op: Result) -> bool:
    return keeps_shape(op) and bool((op.value.logsumexp(-1).abs() < 1e-3).all())


FAULTS = [
    Fault("norm skipped", Norm, "the norm is left out", lambda op, _, run: op.x.clone(), scope="any"),
    Fault(
        "norm twice",
        Norm,
        "the norm is applied twice",
        lambda op, _, run: run(replace(op, x=run(op))),
        scope="any",
    ),
    Fault(
        "norm not scaled",
        Norm,
        "the norm's gain and bias are left out",
        lambda op, _, run: run(replace(op, weight=torch.ones_like(op.weight), bias=None)),
        scope="any",
    ),
    Fault(
        "activation skipped",
        Activation,
        "{at} is missing",
        lambda op, _, run: op.x.clone(),
        scope="any",
    ),
    Fault(
        "step skipped",
        Result,
        "the step is skipped: its output is its input",
        lambda op, _, run: op.context.step_input,
        when=keeps_shape,
        inner=True,
    ),
    Fault(
        "branch skipped",
        Residual,
        "the branch that {at} adds to the stream is left out",
        lambda op, _, run: op.stream.clone(),
        scope="one",
    ),
    Fault(
        "activation added",
        Result,
        lambda op, v: f"{ACTIVATIONS[v]} is applied to the output, and should not be",
        lambda op, name, run: getattr(functional, name)(run(op)),
        values=("gelu", "relu"),
    ),
    Fault(
        "bias twice",
        Weighted,
        "the bias of {at} is added twice",
        lambda op, _, run: run(replace(op, bias=2 * op.bias)),
        when=lambda op: op.bias is not None,
        scope="one",
    ),
    Fault(
        "bias after activation",
        Activation,
        "the bias is added after {at}, not before it",
        _bias_after_activation,
        when=_follows_bias,
    ),
    Fault(
        "residual from norm",
        Residual,
        "the residual connection carries the norm's output, not its input",
        lambda op, _, run: _norm_of_stream(op).run() + op.branch,
        when=_is_pre_norm,
        scope="any",
    ),
    Fault(
        "post-norm",
        Op,
        "each norm is applied after its residual connection, not before its branch",
        _post_norm,
        when=lambda op: _is_pre_norm(op) if isinstance(op, Residual) else _reads_stream(op),
    ),
    Fault(
        "parallel branches",
        Norm,
        "the feed-forward branch reads the block's input, not the stream after attention",
        lambda op, _, run: run(replace(op, x=_block_input(op))),
        when=lambda op: _reads_stream(op) and any(isinstance(each, Residual) for each in op.context.earlier),
    ),
    Fault(
        "logarithm missing",
        Result,
        "the output holds probabilities, not their logarithms",
        lambda op, _, run: run(op).exp(),
        when=_is_log_probabilities,
    ),
]
