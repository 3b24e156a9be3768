"""Attention, or the FSMN convolution, sees rows of padding that upstream does not have."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import pad

from dumps.reference.ops import Attention, Conv, Linear, Norm, Proceed
from parity.faults.fault import Fault
from parity.faults.formula import is_fsmn


def _zero_keys(op: Attention, count: float, run: Proceed) -> Any:
    """Equal keys are one key with the logarithm of their count added to its score."""
    bias = torch.zeros(1, op.k.shape[-2] + 1, dtype=op.k.dtype)
    bias[0, -1] = math.log(max(count, 1e-30))
    own = None if op.bias is None else pad(op.bias, (0, 1))
    return run(replace(op, k=pad(op.k, (0, 0, 0, 1)), v=pad(op.v, (0, 0, 0, 1)), mask=bias, bias=own))


def _fsmn_leak(op: Conv, _: None, run: Proceed) -> Any:
    """The rows after the end hold the values that a row of zeros gives, and should hold zeros."""
    norm, projection = (next(o for o in op.context.earlier if isinstance(o, kind)) for kind in (Norm, Linear))
    assert isinstance(norm, Norm) and isinstance(projection, Linear) and norm.bias is not None
    x = op.x.clone()
    x[..., -(op.weight.shape[-1] // 2) :] = replace(projection, x=norm.bias).run()[-op.groups :, None]
    return run(replace(op, x=x))


FAULTS = [
    Fault(
        "padding visible",
        Attention,
        "{v:.4g} rows of zero padding are visible to attention",
        _zero_keys,
        when=lambda op: not op.causal,
        values=lambda op: list(dict.fromkeys(-op.k.shape[-2] % size or size for size in (256, 128, 64, 32))),
        neutral=lambda op: 0.0,
        common=True,
        deep=True,
    ),
    Fault("FSMN leak", Conv, "padding rows leak through the FSMN convolution", _fsmn_leak, when=is_fsmn),
]
