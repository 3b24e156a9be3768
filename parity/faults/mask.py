"""Attention, or the FSMN convolution, sees the wrong rows."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dumps.reference.ops import Attention, Conv, Linear, Norm, Proceed
from parity.faults.fault import Clues, Fault
from parity.faults.formula import is_fsmn
from parity.verdict.limits import slice_errors

Visible = Callable[[Tensor, Tensor], Tensor]  # query rows, key rows


def _masked(op: Attention, run: Proceed, visible: Visible) -> Any:
    queries, keys = torch.arange(op.q.shape[-2])[:, None], torch.arange(op.k.shape[-2])
    mask = visible(queries, keys)
    return run(replace(op, mask=mask & (keys <= queries) if op.causal else mask))


def _attends_to_itself(op: Attention) -> bool:
    return op.q.shape[-2] == op.k.shape[-2] and not op.crosses


def _at_most(rows: int, op: Attention) -> int:
    """A window that a short input shows too."""
    return rows if op.k.shape[-2] > rows + 1 else max(op.k.shape[-2] // 2, 1)


def _matching_row(clues: Clues, visible: Visible) -> int:
    """The row on which the engine agrees best with a mask that shows each row a different span.

    That row saw just what the engine's did, so one replay gives the size of the engine's window.
    """
    probed = clues.probe(lambda op, _, run: _masked(op, run, visible))
    return int(slice_errors(clues.actual, probed)[1].argmin())


def _reach(op: Attention, clues: Clues) -> list[int]:
    if not op.causal:
        return [_matching_row(clues, lambda query, key: key <= 2 * query)]
    errors = slice_errors(clues.actual, clues.expected)[1]
    return [max(int(np.argmax(errors > errors.max() * 1e-3)) - 1, 0)]  # the last row that is still right


def _hidden(op: Attention, clues: Clues) -> list[int]:
    """The small counts that come of miscounting, and the one that the best-matching row points to."""
    rows = op.k.shape[-2]
    seen = _matching_row(clues, lambda query, key: key <= query) + 1
    return [count for count in dict.fromkeys([1, 2, 4, rows - seen]) if 0 < count < rows]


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
        "causal mask",
        Attention,
        lambda op, _: (
            "the causal mask is missing" if op.causal else "attention has a causal mask, and should have none"
        ),
        lambda op, _, run: run(replace(op, causal=not op.causal, mask=None)),
        when=lambda op: op.q.shape[-2] > 1,
    ),
    Fault(
        "attention windows",
        Attention,
        "attention is cut into windows of {v} rows",
        lambda op, size, run: _masked(op, run, lambda query, key: query // size == key // size),
        when=_attends_to_itself,
        values=lambda op: [_at_most(50, op)],
        guess=lambda op, clues: [
            1 + (_reach(op, clues)[0] if op.causal else _matching_row(clues, lambda query, key: key <= query))
        ],
    ),
    Fault(
        "sliding window",
        Attention,
        "attention reaches only {v} rows from each query, as a sliding window",
        lambda op, reach, run: _masked(op, run, lambda query, key: (query - key).abs() <= reach),
        when=_attends_to_itself,
        values=lambda op: [_at_most(20, op)],
        guess=_reach,
    ),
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
    Fault(
        "last keys hidden",
        Attention,
        lambda op, v: f"the mask hides the last {'row' if v == 1 else f'{v} rows'} from attention",
        lambda op, count, run: _masked(
            op, run, lambda query, key: key < max(len(key) - count, 1) + 0 * query
        ),
        when=lambda op: not op.causal and op.q.shape[-2] > 2,
        values=(1,),
        guess=_hidden,
    ),
    Fault(
        "causal mask off by one",
        Attention,
        "the causal mask is off by one, and shows each query the next row too",
        lambda op, _, run: _masked(replace(op, causal=False), run, lambda query, key: key <= query + 1),
        when=lambda op: op.causal and op.q.shape[-2] > 1,
    ),
    Fault("FSMN leak", Conv, "padding rows leak through the FSMN convolution", _fsmn_leak, when=is_fsmn),
]
