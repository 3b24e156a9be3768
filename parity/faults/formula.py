"""A wrong constant or formula."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dumps.reference.ops import (
    Activation,
    Attention,
    Conv,
    InputScale,
    Norm,
    Proceed,
    Residual,
    Result,
    Weighted,
)
from parity.faults.fault import Fault, kind_of

ACTIVATIONS = {"gelu": "GELU", "relu": "ReLU", "silu": "SiLU"}
_OTHERS = {"gelu_tanh": "GELU's tanh approximation", "gelu_quick": "GELU's sigmoid approximation"}


def is_fsmn(op: Conv) -> bool:
    return op.groups > 1 and not op.context.traced


def gelu_form(op: Activation) -> str:
    return "the erf form" if op.name == "gelu" else "the tanh approximation"


def _unbiased(op: Norm, _: None, run: Proceed) -> Any:
    shrink = 1 - 1 / op.x.shape[-1]
    return run(replace(op, weight=op.weight * shrink**0.5, eps=op.eps * shrink))


def _epsilon_outside(op: Norm, _: None, run: Proceed) -> Any:
    x, variance = op.moments()
    y = x / (variance.sqrt() + op.eps) * op.weight
    return y if op.bias is None else y + op.bias


def keeps_shape(op: Result) -> bool:
    source = op.context.step_input
    return source is not None and source.shape == op.value.shape


def _fsmn_input(op: Conv) -> Tensor:
    left = (op.weight.shape[-1] - 1) // 2
    return op.x[..., left : left + op.x.shape[-1] - op.weight.shape[-1] + 1]


def _softmax_over_queries(op: Attention, _: None, run: Proceed) -> Any:
    return torch.softmax(op.q @ op.k.mT * op.scale + (0 if op.bias is None else op.bias), dim=-2) @ op.v


def _scores_times(op: Attention, factor: float, run: Proceed) -> Any:
    return run(replace(op, scale=op.scale * factor))


FAULTS = [
    Fault(
        "norm epsilon",
        Norm,
        lambda op, v: f"{op.kind} epsilon is {v:g}, not {op.eps:g}",
        lambda op, eps, run: run(replace(op, eps=max(eps, 0.0))),
        values=(1e-12, 1e-5, 1e-6),
        neutral=lambda op: op.eps,
        scope="any",
        common=True,
        subtle=True,
        deep=True,
    ),
    Fault(
        "epsilon outside the root",
        Norm,
        "the norm adds its epsilon to the standard deviation, not to the variance",
        _epsilon_outside,
        subtle=True,
    ),
    Fault(
        "tanh GELU",
        Activation,
        "GELU is the tanh approximation, not the erf form",
        lambda op, _, run: run(replace(op, name="gelu_tanh")),
        when=lambda op: op.name == "gelu",
        common=True,
        subtle=True,
        deep=True,
    ),
    Fault(
        "quick GELU",
        Activation,
        lambda op, _: f"GELU is the sigmoid approximation, x * sigmoid(1.702 x), not {gelu_form(op)}",
        lambda op, _, run: run(replace(op, name="gelu_quick")),
        when=lambda op: op.name in ("gelu", "gelu_tanh"),
        deep=True,
    ),
    Fault(
        "activation",
        Activation,
        lambda op, v: f"the activation is {ACTIVATIONS[v]}, not {_OTHERS.get(op.name) or kind_of(op)}",
        lambda op, name, run: run(replace(op, name=name)),
        values=lambda op: [name for name in ACTIVATIONS if name != op.name],
    ),
    Fault(
        "attention scale missing",
        Attention,
        "the attention scale is missing",
        lambda op, _, run: _scores_times(op, op.q.shape[-1] ** 0.5, run),
        when=lambda op: op.scaled,
    ),
    Fault(
        "attention scale twice",
        Attention,
        lambda op, _: (
            "the attention scale is applied twice"
            if op.scaled
            else "attention scores are divided by the root of the head size, and should not be scaled"
        ),
        lambda op, _, run: _scores_times(op, op.q.shape[-1] ** -0.5, run),
    ),
    Fault(
        "attention scale",
        Attention,
        "attention scores are scaled by {v:.7g} (the attention scale, or the query or key weights)",
        _scores_times,
        values=(1.01,),
        neutral=lambda op: 1.0,
        subtle=True,
    ),
    Fault(
        "softmax axis",
        Attention,
        "attention's softmax runs over the queries, not over the keys",
        _softmax_over_queries,
        when=lambda op: not op.causal and 1 < op.q.shape[-2] <= 2000,
    ),
    Fault(
        "bias dropped",
        Weighted,
        "the bias of {at} is dropped",
        lambda op, _, run: run(replace(op, bias=None)),
        when=lambda op: op.bias is not None,
        scope="one",
    ),
    Fault(
        "residual dropped",
        Residual,
        "the residual connection is dropped",
        lambda op, _, run: op.branch,
        scope="any",
    ),
    Fault(
        "residual added",
        Result,
        "a residual connection adds the step's input where there is none",
        lambda op, _, run: run(op) + op.context.step_input,
        when=keeps_shape,
    ),
    Fault(
        "input scale",
        InputScale,
        lambda op, v: "the input scale is " + ("missing" if v == 1 else f"{v:.6g}, not {op.factor:.6g}"),
        lambda op, factor, run: run(replace(op, factor=factor)),
        values=(1.0,),
        neutral=lambda op: op.factor,
    ),
    Fault(
        "mean not removed",
        Norm,
        "{op.kind} does not subtract the mean, like RMSNorm",
        lambda op, _, run: run(replace(op, centred=False)),
        when=lambda op: op.centred,
        scope="any",
    ),
    Fault(
        "unbiased variance",
        Norm,
        "{op.kind} divides the variance by n - 1, not n",
        _unbiased,
        when=lambda op: op.centred and not op.statistics,
        subtle=True,
        deep=True,
    ),
    Fault(
        "gain plus one",
        Norm,
        "the RMSNorm gain is 1 + w, not w",
        lambda op, _, run: run(replace(op, weight=op.weight + 1)),
        when=lambda op: not op.centred,
    ),
    Fault(
        "FSMN skip dropped",
        Conv,
        "the FSMN branch does not add its own input",
        lambda op, _, run: run(op) - _fsmn_input(op),
        when=is_fsmn,
    ),
    Fault(
        "FSMN dropped",
        Conv,
        "the FSMN convolution is missing",
        lambda op, _, run: run(replace(op, weight=torch.zeros_like(op.weight))),
        when=is_fsmn,
    ),
]

# No model of ours has the tanh form, so only other models can have this.
OF_OTHER_MODELS = [
    Fault(
        "erf GELU",
        Activation,
        "GELU is the erf form, not the tanh approximation",
        lambda op, _, run: run(replace(op, name="gelu")),
        when=lambda op: op.name == "gelu_tanh",
        subtle=True,
    ),
]
