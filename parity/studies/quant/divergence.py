"""How far a file's token distributions are from upstream's, along upstream's own transcript."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_ROWS = 32  # in float64 at a time


@dataclass(frozen=True)
class Divergence:
    kl: float  # in nats for each token
    unchanged: float  # the share of places with the same top token
    tokens: int


def divergence(actual: Tensor, expected: Tensor) -> Divergence:
    total = 0.0
    for pair in zip(torch.split(actual, _ROWS), torch.split(expected, _ROWS), strict=True):
        ours, theirs = (each.double().log_softmax(-1) for each in pair)
        total += float(functional.kl_div(ours, theirs, reduction="sum", log_target=True))
    same = float((actual.argmax(-1) == expected.argmax(-1)).float().mean())
    return Divergence(
        max(total, 0) / len(expected) if math.isfinite(total) else math.inf, same, len(expected)
    )


def pooled(pieces: Sequence[Divergence]) -> Divergence:
    tokens = sum(each.tokens for each in pieces)
    return Divergence(
        sum(each.kl * each.tokens for each in pieces) / tokens,
        sum(each.unchanged * each.tokens for each in pieces) / tokens,
        tokens,
    )
