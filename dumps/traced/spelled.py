"""Operations that are written out in several calls. Each guess is made from the graph, and then tried on values."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dumps.reference import ops
from dumps.reference.ops import Context
from dumps.traced import nested
from dumps.traced.graph import Graph, Value
from dumps.traced.patterns import (
    MOVES,
    VIEWS,
    Built,
    Operand,
    Pattern,
    activation,
    attention,
    factor_of,
    other_operand,
    same,
    scalar_of,
    traits_of,
    weight_name,
)
from dumps.traced.products import Contraction, contraction
from dumps.traced.table import tap_shape

_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "rdiv", "rtruediv", "pow", "square", "neg", "reciprocal")
_CURVES = ("tanh", "erf", "sigmoid", "exp")
_SPREADS = ("mean", "sum", "var", "var_mean")
_ON_SCORES = ("add", "sub", "mul", "div", "masked_fill", "where", "max", "maximum", "clamp", *VIEWS)
_MOST_CALLS = 16


def spelled(graph: Graph, value: Value) -> Iterator[Pattern]:
    """The operations that this call may be a part of, the likeliest first."""
    if value.name == "softmax":
        yield from _attention(graph, value)
    elif value.name in _SPREADS:
        yield from _norm(graph, value)
    elif value.name in _CURVES:
        yield from _activation(value)


def _made_of(x: Value, names: Collection[str]) -> list[Value]:
    """The calls of these kinds that take nothing but `x`, numbers and each other, in order."""
    region, waiting = [x], x.readers
    while waiting and len(region) <= _MOST_CALLS:
        call = min(waiting, key=lambda value: value.number)
        waiting = [each for each in waiting if each is not call]
        if call.name in names and all(
            each.source in region or each.scalar is not None for each in call.operands
        ):
            region.append(call)
            waiting += call.readers
    return region[1:]


def _taking(calls: Sequence[Value], x: Value) -> Operand:
    return next((call, each) for call in calls for each in call.operands if each.source is x)


def _leading_to(end: Value, region: Sequence[Value]) -> list[Value]:
    return [each for each in region if each is not end and end.descends_from(each)]


def _activation(curve: Value) -> Iterator[Pattern]:
    x = curve
    while x is curve or x.name in _ARITHMETIC:
        if not (earlier := [each.source for each in x.operands if each.scalar is None]):
            return
        x = min(earlier, key=lambda value: value.number)
        if curve not in (region := _made_of(x, (*_ARITHMETIC, *_CURVES))):
            return
        for end, name in product(
            region[region.index(curve) + 1 :], ("gelu", "gelu_tanh", "gelu_quick", "silu")
        ):
            if end.descends_from(curve):
                inside = _leading_to(end, region)
                yield activation(name, end, _taking(inside, x), inside)


def _norm(graph: Graph, spread: Value) -> Iterator[Pattern]:
    x = spread.operands[0].source
    if x.name in ("pow", "square") or (x.name == "mul" and len({each.source for each in x.operands}) == 1):
        x = x.operands[0].source
    axis = spread.bound("input", "dim")["dim"]
    axis = axis[0] if isinstance(axis, tuple | list) and len(axis) == 1 else axis
    region = _made_of(x, (*_ARITHMETIC, *_SPREADS, "sqrt", "rsqrt", "unsqueeze"))
    powers = {each for each in region if each.name == "pow" and each.shape != x.shape and each.args[1] != 2}
    roots = [each for each in region if each.name in ("sqrt", "rsqrt") or each in powers]
    normed = [each for each in region if each.shape == x.shape and any(map(each.descends_from, roots))]
    if not (isinstance(axis, int) and normed):
        return
    inside = _leading_to(normed[0], region)
    added = (scalar_of(each) for call in inside if call.name == "add" for each in call.args)
    eps = next((each for each in added if each is not None), 0.0)
    calls: list[Value] = [normed[0]]
    affine: list[Operand] = []
    for name in ("mul", "add"):
        readers = calls[-1].readers
        other = other_operand(readers[0], calls[-1]) if [each.name for each in readers] == [name] else None
        if isinstance(other, Value) and other.weights and math.prod(other.shape) == x.shape[axis]:
            calls.append(readers[0])
            affine.append((readers[0], other))
        else:
            affine.append((spread, None))
    label = weight_name(graph, *affine[0])

    def pattern(centred: bool) -> Pattern:
        def build(context: Context, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Built:
            rows = x if axis in (-1, x.ndim - 1) else x.movedim(axis, -1)
            weight = rows.new_ones(rows.shape[-1]) if weight is None else weight.flatten()
            op = ops.Norm(
                label, context, rows, weight, None if bias is None else bias.flatten(), eps, centred
            )
            return op, lambda result: result.movedim(-1, axis)

        return Pattern(ops.Norm, calls[-1], [_taking(inside, x), *affine], build, [*inside, *calls[:-1]])

    centres = any(each.name in ("sub", "var", "var_mean") for each in inside)
    yield from map(pattern, (centres, not centres))


def _scores(value: Value, depth: int = 0) -> tuple[Contraction, list[Value]] | None:
    """The product of queries and keys that a softmax reads, and the calls from that product on."""
    value = value.source
    if (found := contraction(value)) and found.left.dynamic and found.right.dynamic:
        return found, [value]
    for operand in value.operands if value.name in _ON_SCORES and depth < _MOST_CALLS else ():
        fits = operand.real and math.prod(operand.shape) == math.prod(value.shape)
        if fits and (earlier := _scores(operand, depth + 1)):
            return earlier[0], [*earlier[1], value]
    return None


def _mixing(weights: Value) -> tuple[Contraction, list[Value]] | None:
    """The product of a softmax's result with the values, and the calls up to that product."""
    for call in weights.readers:
        if (found := contraction(call)) and not found.addend:
            return found if found.left.source is weights else found.swapped, [call]
        if call.name in (*VIEWS, "masked_fill") and (later := _mixing(call)):
            return later[0], [call, *later[1]]
    return None


def _attention(graph: Graph, softmax: Value) -> Iterator[Pattern]:
    before, after = _scores(softmax.operands[0]), _mixing(softmax)
    if not (before and after):
        return
    (scores, (first, *links)), (mixing, (*moves, end)) = before, after
    steps = list(zip([first, *links], links, strict=False))
    scale = scores.scale * math.prod(factor_of(link, previous) or 1 for previous, link in steps)
    traits = traits_of(graph, scores.left, scores.right, scale)
    others = [
        (link, each) for previous, link in steps for each in link.operands if each.source is not previous
    ]
    masked = scores.addend or any(link.name not in ("mul", "div", *VIEWS) for link in links)

    def bias_of(like: Tensor, addend: Tensor | None, given: Sequence[Tensor]) -> Tensor | None:
        """What the calls on the scores make of scores that are all zero, unless that is nothing."""
        plain = all(link.name in ("mul", "div", "masked_fill") and not link.in_place for link in links)
        shape = np.broadcast_shapes((1,), *(each.shape for each in given)) if plain else first.shape
        bias, queue = like.new_zeros(shape) + (0 if addend is None else addend), iter(given)
        for previous, link in steps:

            def tensor(value: Value, previous: Value = previous, bias: Tensor = bias) -> Tensor:
                return bias if value.source is previous else next(queue)

            args, kwargs = nested.mapped((link.args, link.kwargs), Value, tensor)
            bias = link.func(*args, **kwargs)
        return bias.expand(links[-1].shape if links else first.shape) if bias.any() else None

    def pattern(tidy: bool) -> Pattern:
        def build(context: Context, q: Tensor, k: Tensor, v: Tensor, addend: Any, *given: Tensor) -> Built:
            q, k, _ = scores.matrices(q, k)
            weights, v, restore = mixing.matrices(q.new_zeros(()).expand(mixing.left.shape), v)
            batch = np.broadcast_shapes(q.shape[:-2], k.shape[:-2])
            if (bias := bias_of(q, addend, given) if masked else None) is not None:
                bias = bias.reshape(*batch, q.shape[-2], k.shape[-2])
            v = v.mT.expand(*weights.shape[:-2], -1, -1).reshape(*batch, k.shape[-2], -1)
            op, _ = attention(context, (q, k, v), scale, traits, False, bias, tidy)
            return op, restore

        operands = [(first, scores.left), (first, scores.right), (end, mixing.right), (first, scores.addend)]
        return Pattern(ops.Attention, end, [*operands, *others], build, [first, *links, softmax, *moves])

    yield from map(pattern, (True, False))


def residual_of(value: Value, weighted: int) -> tuple[Value, Value] | None:
    """The stream and the branch, if the call adds the two. `weighted` has a bit for each call that takes a matrix."""
    pair = value.operands
    if value.name != "add" or len(pair) != 2 or value.kwargs or not all(v.shape == value.shape for v in pair):
        return None
    for stream, branch in (pair, pair[::-1]) if value.real else ():
        start = stream.source
        while start.name in MOVES and not branch.descends_from(start):
            start = start.operands[0].source
        if branch.descends_from(start) and branch.ancestors & ~stream.ancestors & weighted:
            return stream, branch
    return None


def added(value: Value, weighted: int) -> Iterator[Pattern]:
    """A residual connection, or a table of positions."""
    if pair := residual_of(value, weighted):
        yield Pattern(
            ops.Residual,
            value,
            [(value, each) for each in pair],
            lambda context, stream, branch: (ops.Residual("", context, stream, branch), same),
            sure=True,
        )
    elif value.name == "add" and [each.dynamic for each in value.operands].count(True) == 1:
        x, table = sorted([*value.operands, value][:2], key=lambda each: not each.dynamic)
        rows = not table.dynamic and table.is_matrix and (table.measurable or table.weights)
        if rows and tap_shape(table.shape) == value.shape[-2:] and len(value.shape) < 4:
            yield Pattern(
                ops.Positions, value, [(value, x), (value, table)], _positions, plausible=_rows_differ
            )


def _rows_differ(x: Tensor, table: Tensor) -> bool:
    return not torch.equal(table[..., 0, :], table[..., -1, :])


def _positions(context: Context, x: Tensor, table: Tensor) -> Built:
    rows = table.reshape(table.shape[-2:])
    return ops.Positions("", context, rows, 0, 1), lambda result: x + result
