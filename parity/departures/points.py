"""The values of upstream that a node may hold: each call's result, and what a port computes on the way to it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dumps.format import Array
from dumps.reference.dispatched import Call

_MOST_SCORES = 1 << 24


@dataclass(frozen=True, eq=False)
class Point:
    call: Call
    value: Array
    stage: str = ""  # of the call; none is its result
    shows: Call | None = None  # the call that is right if a node holds this


def points(calls: Sequence[Call], spelled_attention: bool) -> Iterator[Point]:
    """A port that spells attention out has its scores too."""
    for call in calls:
        for operand in call.operands.values():
            if (
                call.reads
                and operand.dtype.kind == "f"
                and all(operand.shape != each.value.shape for each in call.reads)
            ):
                alike = [each for each in call.reads if each.value.size == operand.size]
                if operand.ndim > 1 and (len(alike) == 1 or operand is next(iter(call.operands.values()))):
                    yield Point(call, operand, "its input", alike[0] if len(alike) == 1 else None)
        for stage, value in _stages(call, spelled_attention):
            yield Point(call, value, stage)
        yield Point(call, call.value, shows=call)


def is_attention(call: Call) -> bool:
    return "scaled_dot_product" in call.name


def _along(vector: Array, axis: int, like: Array) -> Array:
    return vector.reshape(-1, *[1] * (like.ndim - 1 - axis))


def _stages(call: Call, spelled_attention: bool) -> Iterator[tuple[str, Array]]:
    given, value = call.operands, call.value
    if call.name == "addmm":
        yield "before its bias", value - given["self"]
    elif call.name == "convolution" and "bias" in given:
        yield "before its bias", value - _along(given["bias"], 1, value)
    elif call.name.endswith(("_norm", "_norm_legit_no_training")) and "weight" in given:
        by_channel = "batch" in call.name or "group" in call.name
        weight, bias = (
            _along(each, 1, value) if by_channel else each
            for each in (given["weight"], given.get("bias", np.zeros(1)))
        )
        yield "before its bias", value - bias
        with np.errstate(all="ignore"):
            yield "before its gain", np.nan_to_num((value - bias) / weight, posinf=0, neginf=0)
    elif call.name == "log_softmax":
        yield "before its logarithm", np.exp(value)
    elif is_attention(call) and spelled_attention and _score_count(call) <= _MOST_SCORES:
        scaled, masked = scores_of(call)
        yield "its scores before their scale", scaled / scale_of(call)
        yield "its scores", scaled
        yield from [("its masked scores", masked)] * (masked is not scaled)
        weights = np.exp(masked - masked.max(axis=-1, keepdims=True))
        yield "its weights", weights / weights.sum(axis=-1, keepdims=True)


def _score_count(call: Call) -> int:
    return int(math.prod(call.operands["query"].shape[:-1]) * call.operands["key"].shape[-2])


def scale_of(call: Call) -> float:
    return float(call.settings.get("scale") or call.operands["query"].shape[-1] ** -0.5)


def scores_of(call: Call, heads: slice = slice(None)) -> tuple[Array, Array]:
    """Of a fused attention, before its mask and with it."""
    query, key = (call.operands[name] for name in ("query", "key"))
    key = key.repeat(query.shape[-3] // key.shape[-3], axis=-3)[..., heads, :, :]
    scaled = masked = query[..., heads, :, :] @ key.swapaxes(-1, -2) * scale_of(call)
    if (mask := call.operands.get("attn_mask")) is not None:
        mask = mask[..., heads, :, :] if mask.ndim > 2 and mask.shape[-3] > 1 else mask
        masked = np.where(mask, scaled, -np.inf) if mask.dtype == bool else scaled + mask
    if call.settings.get("is_causal"):
        masked = np.where(np.tri(*scaled.shape[-2:]) > 0, masked, -np.inf)
    return scaled, masked
