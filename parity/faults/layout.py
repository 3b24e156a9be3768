"""The right numbers in the wrong places."""

from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dumps.reference.ops import Attention, Conv, Linear, Proceed, Result, Weighted
from parity.faults.fault import Clues, Fault
from parity.verdict.limits import as_rows

_FILLS = {"wrap": "wrapping round", "zeros": "filled with zeros", "edge": "repeating the edge"}


def _interleaved_heads(op: Attention, _: None, run: Proceed) -> Any:
    batch, heads, time = op.q.shape[:3]

    def split(x: Tensor) -> Tensor:
        return x.transpose(1, 2).reshape(batch, x.shape[2], -1, heads).permute(0, 3, 1, 2).contiguous()

    result = run(replace(op, q=split(op.q), k=split(op.k), v=split(op.v)))
    return result.permute(0, 2, 3, 1).reshape(batch, time, heads, -1).transpose(1, 2)


def _in_block(op: Weighted, offset: int) -> str | None:
    """The name of the same module `offset` blocks away, if there is one."""
    stack, number, rest = op.in_stack or ("", 0, "")
    name = f"{stack}.{number + offset}.{rest}"
    parameters, weights = op.context.parameters, (f"{each}.weight" for each in (name, op.name))
    shapes = [parameters.shape(each) if each in parameters else None for each in weights]
    return name if shapes[0] and (shapes[0] == shapes[1] or not op.context.traced) else None


def _other_block(op: Weighted, offset: int, run: Proceed) -> Any:
    return _with_weights(op, _in_block(op, offset) or op.name, run)


def _block_shapes(op: Weighted) -> dict[str, tuple[int, ...]]:
    """The shape of each module's weight in the operation's block, by the module's name there."""
    prefix, parameters = op.name.removesuffix(op.in_stack[2]) if op.in_stack else "?", op.context.parameters
    weights = (name for name in parameters if name.startswith(prefix) and name.endswith(".weight"))
    return {name[len(prefix) :].removesuffix(".weight"): parameters.shape(name) for name in weights}


def _siblings(op: Weighted) -> dict[str, str]:
    """The paths of the block's other modules whose weights have this one's shape."""
    role = op.in_stack[2] if op.in_stack else ""
    shapes = _block_shapes(op)
    alike = (
        name for name, shape in shapes.items() if shape == shapes.get(role, op.weight.shape) and name != role
    )
    return {name: op.name.removesuffix(role) + name for name in alike}


def _with_weights(op: Weighted, module: str, run: Proceed) -> Any:
    parameters = op.context.parameters
    weight, bias = parameters[f"{module}.weight"], parameters.get(f"{module}.bias")
    return run(replace(op, weight=op.arrange(weight), bias=None if bias is None else op.arrange(bias)))


def _pairs(op: Weighted) -> list[tuple[str, str]]:
    shapes = _block_shapes(op)
    return [(a, b) for a, b in reversed(list(combinations(shapes, 2))) if shapes[a] == shapes[b]]


def _swapped(op: Weighted, pair: tuple[str, str], run: Proceed) -> Any:
    role = op.in_stack[2] if op.in_stack else ""
    other = _siblings(op).get(pair[1 - pair.index(role)]) if role in pair else None
    return _with_weights(op, other, run) if other else run(op)


def _tiled(op: Attention, _: None, run: Proceed) -> Any:
    group = sum(torch.equal(op.k[:, 0], head) for head in op.k.unbind(1))
    k, v = (x[:, ::group].repeat(1, group, 1, 1) for x in (op.k, op.v))
    return run(replace(op, k=k, v=v))


def _follows_images(op: Linear) -> bool:
    convolutions = [each for each in op.context.earlier if isinstance(each, Conv) and each.weight.ndim == 4]
    if not convolutions:
        return False
    places, rest = divmod(op.x.shape[-1], len(convolutions[-1].weight))
    return places > 1 and not rest


def _frequency_first(op: Linear, _: None, run: Proceed) -> Any:
    channels = len([each for each in op.context.earlier if isinstance(each, Conv)][-1].weight)
    return run(replace(op, x=torch.unflatten(op.x, -1, (channels, -1)).mT.flatten(-2)))


def _shifted(op: Result, how: tuple[int, str], run: Proceed) -> Any:
    (frames, fill), value = how, run(op)
    rows = value.reshape(-1, value.shape[-1])
    moved, vacated = rows.roll(frames, 0), slice(0, frames) if frames > 0 else slice(frames, None)
    if fill != "wrap":
        moved[vacated] = 0 if fill == "zeros" else rows[0 if frames > 0 else -1]
    return moved.reshape(value.shape)


def _shifts(op: Result, clues: Clues) -> list[tuple[int, str]]:
    actual, expected = as_rows(clues.actual), as_rows(clues.expected)
    reach = min(16, len(actual) - 1)
    shifts = sorted((frames for frames in range(-reach, reach + 1) if frames), key=abs)
    best = min(shifts, key=lambda frames: float(np.square(actual - np.roll(expected, frames, 0)).sum()))
    return [(best, fill) for fill in _FILLS]


FAULTS = [
    Fault(
        "weight transposed",
        Linear,
        "the weight of {at} is transposed",
        lambda op, _, run: run(replace(op, weight=op.weight.T.reshape(op.weight.shape))),
        scope="one",
    ),
    Fault(
        "kernel reversed",
        Conv,
        "the convolution kernel is reversed in time",
        lambda op, _, run: run(replace(op, weight=op.weight.flip(-1))),
        when=lambda op: op.weight.shape[-1] > 1,
        scope="any",
    ),
    Fault(
        "kernel axes swapped",
        Conv,
        lambda op, _: (
            f"the convolution kernel's {'two' if op.context.traced else 'time and frequency'} axes are swapped"
        ),
        lambda op, _, run: run(replace(op, weight=op.weight.transpose(-1, -2))),
        when=lambda op: op.weight.ndim == 4 and op.weight.shape[-1] == op.weight.shape[-2] > 1,
    ),
    Fault(
        "q and k swapped",
        Attention,
        "queries and keys are swapped",
        lambda op, _, run: run(replace(op, q=op.k, k=op.q)),
        when=lambda op: op.q.shape == op.k.shape,
    ),
    Fault(
        "heads interleaved",
        Attention,
        "heads are split wrongly: interleaved, not in consecutive channels",
        _interleaved_heads,
        when=lambda op: op.q.shape[1] > 1,
    ),
    Fault(
        "key heads tiled",
        Attention,
        "the shared key and value heads are tiled, not each repeated for its group of queries",
        _tiled,
        when=lambda op: op.k.shape[1] > 2 and torch.equal(op.k[:, 0], op.k[:, 1]),
    ),
    Fault(
        "flatten order",
        Linear,
        "the convolutions' output is flattened frequency by frequency, not channel by channel",
        _frequency_first,
        when=_follows_images,
    ),
    Fault(
        "modules swapped",
        Weighted,
        "the weights of {v[0]} and {v[1]} are swapped",
        _swapped,
        when=lambda op: bool(_siblings(op)),
        values=_pairs,
    ),
    Fault(
        "wrong weights",
        Weighted,
        "{at} has the weights of {v}",
        lambda op, other, run: _with_weights(op, _siblings(op).get(other, op.name), run),
        when=lambda op: bool(_siblings(op)),
        values=lambda op: list(_siblings(op)),
        scope="one",
    ),
    Fault(
        "layers swapped",
        Weighted,
        lambda op, v: (
            f"layers are swapped: this block has the weights of {(_in_block(op, v) or '').rsplit('.', 1)[0]}"
        ),
        _other_block,
        when=lambda op: any(_in_block(op, offset) for offset in (1, -1)),
        values=lambda op: [offset for offset in (1, -1, 2, -2, 3, -3) if _in_block(op, offset)],
    ),
    Fault(
        "output shifted",
        Result,
        lambda op, v: f"the output is shifted by {v[0]:+} frames, {_FILLS[v[1]]}",
        _shifted,
        when=lambda op: op.value.shape[-2] > 1,
        values=((1, "edge"),),
        guess=_shifts,
    ),
    Fault(
        "output transposed",
        Result,
        "the output is stored channels first",
        lambda op, _, run: run(op).transpose(-1, -2).reshape(op.value.shape),
        when=lambda op: op.value.shape[-2] > 1,
    ),
]
