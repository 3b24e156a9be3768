"""A pattern says that some calls are one operation. Here are those that torch has a function for."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dumps.reference import ops
from dumps.reference.ops import Context, Op
from dumps.traced.graph import WEIGHT, Graph, Value
from dumps.traced.products import Contraction, Restore, contraction

Operand = tuple[Value, Value | None]  # a call, and one of the tensors that it takes
Built = tuple[Op, Restore]  # an operation, and how to lay its result out as the calls would

VIEWS = ("view", "reshape", "contiguous", "clone", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as")
MOVES = (*VIEWS, "transpose", "permute", "t", "T", "mT", "expand", "data", "detach")
_ACTIVATIONS = ("gelu", "relu", "silu", "mish", "hardswish", "relu6", "leaky_relu", "elu", "tanh", "sigmoid")
_NEAR = 80  # calls
_HIDDEN = -1e3  # a score this far down hides its key


@dataclass(frozen=True, eq=False)
class Pattern:
    kind: type[Op]
    end: Value
    operands: Sequence[Operand]
    build: Callable[..., Built]  # from a context, and a tensor or None for each operand
    inside: Sequence[Value] = ()  # the calls before `end` that it stands for
    sure: bool = False  # it need not be tried
    module: str = ""  # whose weight it uses
    of_result: bool = False  # it is built from the result of its call, and has no operands
    plausible: Callable[..., bool] = lambda *_: True  # asked of the operands' true values, when it is tried


def same(value: Tensor) -> Tensor:
    return value


def scalar_of(argument: Any) -> float | None:
    if isinstance(argument, Value):
        return argument.scalar
    return float(argument) if isinstance(argument, int | float) else None


def other_operand(call: Value, known: Value) -> Any:
    """Of a call with two."""
    first, second = list(call.bound("input", "other").values())[:2]
    return second if isinstance(first, Value) and first.source is known.source else first


def factor_of(call: Value, known: Value) -> float | None:
    """By how much a call multiplies `known`, if that is all it does."""
    scalar = scalar_of(other_operand(call, known)) if call.name in ("mul", "div") else None
    return (1 / scalar if call.name == "div" else scalar) if scalar else None


def weight_name(graph: Graph, call: Value, weight: Value | None) -> str:
    """The module whose `weight` it is; for a weight of another name, that name."""
    path, tensors = call.key[0][0], graph.subject.tensors
    made_from = sorted(weight.weights if weight else (), key=lambda name: -tensors[name].numel())
    if not made_from:
        return path or call.name
    names = [name for name, tensor in tensors.items() if tensor is tensors[made_from[0]]]
    name = next((name for name in names if name.startswith(f"{path}.")), names[0])
    return name.partition(".parametrizations.")[0].removesuffix(".weight_v").removesuffix(".weight")


def called(graph: Graph, value: Value) -> Iterator[Pattern]:
    """The operations that this call may be, the likeliest first."""
    if value.name == "linear":
        yield from _linear(graph, value)
    elif value.name.startswith(("conv1d", "conv2d", "conv3d", "conv_transpose")):
        yield _convolution(graph, value)
    elif value.name in ("layer_norm", "rms_norm"):
        yield _layer_norm(graph, value)
    elif value.name in ("group_norm", "instance_norm", "batch_norm"):
        yield _channel_norm(graph, value)
    elif value.name in _ACTIVATIONS:
        yield activation(_curve_name(value), value, (value, value.operands[0]))
    elif value.name == "scaled_dot_product_attention":
        yield from (_fused_attention(graph, value, tidy) for tidy in (True, False))
    elif value.name in ("embedding", "getitem") and len(value.operands) == 2:
        yield from _lookup(graph, value)
    elif found := contraction(value):
        yield from _product(graph, value, found)


def _curve_name(value: Value) -> str:
    if value.kwargs.get("approximate") == "tanh":
        return "gelu_tanh"
    before = value.operands[0].source
    if value.name == "tanh" and before.operands and len(value.readers) == 1:
        down, up = factor_of(before, before.operands[0]), factor_of(value.readers[0], value)
        if down and up and math.isclose(down * up, 1):
            return "soft_cap"
    return value.name


def activation(name: str, end: Value, x: Operand, inside: Sequence[Value] = ()) -> Pattern:
    return Pattern(
        ops.Activation, end, [x], lambda context, x: (ops.Activation(name, context, x), same), inside
    )


def _with_bias(value: Value, width: int) -> tuple[Value, Value] | None:
    """The call that adds a bias to a product, and the bias."""
    readers = value.readers
    bias = other_operand(readers[0], value) if [each.name for each in readers] == ["add"] else None
    fits = isinstance(bias, Value) and bias.weights and math.prod(bias.shape) == width
    return (readers[0], bias) if fits else None  # type: ignore[return-value]


def _linear(graph: Graph, value: Value) -> Iterator[Pattern]:
    x, weight, bias = list(value.bound("input", "weight", "bias").values())[:3]
    name = weight_name(graph, value, weight)

    def build(context: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Built:
        return ops.Linear(name, context, x, weight, bias), same

    if len(weight.shape) == 2:
        operands: list[Operand] = [(value, x), (value, weight)]
        if bias is None and (added := _with_bias(value, weight.shape[0])) and added[0].key[0] == value.key[0]:
            yield Pattern(ops.Linear, added[0], [*operands, added], build, [value], module=name)
        yield Pattern(ops.Linear, value, [*operands, (value, bias)], build, sure=True, module=name)


def _product(graph: Graph, value: Value, found: Contraction) -> Iterator[Pattern]:
    if not value.dynamic:
        return
    found = found if found.left.dynamic else found.swapped
    weight, operands = found.right, [(value, found.left), (value, found.right)]
    if found.length == 1:
        return  # an outer product, as of positions and frequencies, which no engine rounds
    name = weight_name(graph, value, weight)
    if weight.dynamic or found.batched or found.scale != 1:

        def product(context: Context, left: Tensor, right: Tensor, addend: Tensor | None) -> Built:
            x, y, restore = found.matrices(left, right)
            op = ops.Product("", context, x, y, stored=not weight.dynamic)
            return op, lambda result: restore(result) * found.scale + (0 if addend is None else addend)

        yield Pattern(ops.Product, value, [*operands, (value, found.addend)], product)
        return

    def linear(context: Context, left: Tensor, right: Tensor, bias: Tensor | None) -> Built:
        x, matrix, restore = found.matrices(left, right)
        matrix = matrix.reshape(matrix.shape[-2:])
        whole = bias is not None and bias.numel() != len(matrix)  # a stream, say, and no bias
        flipped = matrix.stride(0) < matrix.stride(1)
        own = None if bias is None or whole else bias.reshape(-1)
        op = ops.Linear(name, context, x, matrix, own, arrange=Tensor.t if flipped else same)
        return op, (lambda result: restore(result) + bias) if whole else restore  # type: ignore[operator]

    for width in () if found.addend else set(value.shape):
        if added := _with_bias(value, width):
            yield Pattern(ops.Linear, added[0], [*operands, added], linear, [value], module=name)
    yield Pattern(ops.Linear, value, [*operands, (value, found.addend)], linear, module=name)


def _convolution(graph: Graph, value: Value) -> Pattern:
    transposed = "transpose" in value.name
    later = ("output_padding", "groups", "dilation") if transposed else ("dilation", "groups")
    given = value.bound("input", "weight", "bias", "stride", "padding", *later)
    name, kernel = weight_name(graph, value, given["weight"]), given["weight"].shape[2:]

    def each_axis(setting: str, default: int) -> tuple[int, ...]:
        sizes = default if given.get(setting) in (None, "valid", "same") else given[setting]
        return (tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,)) * len(kernel)

    stride, padding, dilation, extra = (
        each_axis(*each)[: len(kernel)]
        for each in (("stride", 1), ("padding", 0), ("dilation", 1), ("output_padding", 0))
    )
    reach = [
        step * (size - 1) * (given["padding"] == "same") for step, size in zip(dilation, kernel, strict=True)
    ]
    padding = tuple(size + more // 2 for size, more in zip(padding, reach, strict=True))
    uneven = [side for more in reversed(reach) for side in (0, more % 2)]

    def build(context: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Built:
        x = torch.nn.functional.pad(x, uneven) if any(uneven) else x
        settings = stride, padding, dilation, given["groups"] or 1
        if transposed:
            return ops.TransposedConv(name, context, x, weight, bias, *settings, extra), same
        return ops.Conv(name, context, x, weight, bias, *settings), same

    operands = [(value, given[each]) for each in ("input", "weight", "bias")]
    kind = ops.TransposedConv if transposed else ops.Conv
    return Pattern(kind, value, operands, build, sure=given["padding"] != "same", module=name)


def _layer_norm(graph: Graph, value: Value) -> Pattern:
    centred = value.name == "layer_norm"
    given = value.bound("input", "normalized_shape", "weight", *["bias"] * centred, "eps")
    name, axes = weight_name(graph, value, given["weight"]), given["normalized_shape"]
    eps = 1e-5 if given["eps"] is None else given["eps"]

    def build(context: Context, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Built:
        rows = x.flatten(-1 if isinstance(axes, int) else -len(axes))
        weight = rows.new_ones(rows.shape[-1]) if weight is None else weight.flatten()
        bias = None if bias is None else bias.flatten()
        op = ops.Norm(name, context, rows, weight, bias, eps, centred, arrange=Tensor.flatten)
        return op, lambda result: result.reshape(x.shape)

    return Pattern(ops.Norm, value, [(value, given.get(each)) for each in ("input", "weight", "bias")], build)


def _channel_norm(graph: Graph, value: Value) -> Pattern:
    kept = ("running_mean", "running_var")
    if value.name == "group_norm":
        given = value.bound("input", "num_groups", "weight", "bias", "eps")
    elif value.func.__module__ == "torch.nn.functional":
        given = value.bound("input", *kept, "weight", "bias", "training", "momentum", "eps")
    else:
        given = value.bound("input", "weight", "bias", *kept, "training", "momentum", "eps")
    name, eps = weight_name(graph, value, given["weight"]), 1e-5 if given["eps"] is None else given["eps"]
    label = value.name.removesuffix("_norm").capitalize() + "Norm"

    def build(context: Context, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any) -> Built:
        weight = x.new_ones(x.shape[1]) if weight is None else weight
        if mean is not None:
            rows = x.movedim(1, -1)
            op = ops.Norm(
                name, context, rows, weight, bias, eps, True, label=label, statistics=(mean, variance)
            )
            return op, lambda result: result.movedim(-1, 1)
        groups, length = given.get("num_groups") or x.shape[1], math.prod(x.shape[2:])

        def arrange(by_channel: Tensor) -> Tensor:
            return by_channel[:, None].expand(-1, length).reshape(groups, -1)

        rows, bias = x.reshape(len(x), groups, -1), None if bias is None else arrange(bias)
        op = ops.Norm(name, context, rows, arrange(weight), bias, eps, True, label=label, arrange=arrange)
        return op, lambda result: result.reshape(x.shape)

    return Pattern(
        ops.Norm, value, [(value, given.get(n)) for n in ("input", "weight", "bias", *kept)], build
    )


def _lookup(graph: Graph, value: Value) -> Iterator[Pattern]:
    table, ids = sorted(value.operands, key=lambda operand: not operand.real)
    if table.name == WEIGHT and len(table.shape) == 2 and not ids.real:
        (stored,), name = table.weights, weight_name(graph, value, table)

        def build(context: Context, ids: Tensor) -> Built:
            return ops.Lookup(name, context, stored, ids), same

        yield Pattern(ops.Lookup, value, [(value, ids)], build, module=name)


def _fused_attention(graph: Graph, value: Value, tidy: bool) -> Pattern:
    given = value.bound("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
    scale, causal = given["scale"] or given["query"].shape[-1] ** -0.5, bool(given["is_causal"])
    traits = traits_of(graph, given["query"], given["key"], scale)

    def build(context: Context, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Built:
        if given.get("enable_gqa"):
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], dim=-3) for x in (k, v))
        if mask is not None and mask.dtype is torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
        return attention(context, (q, k, v), scale, traits, causal, mask, tidy)

    operands = [(value, given[each]) for each in ("query", "key", "value", "attn_mask")]
    return Pattern(ops.Attention, value, operands, build)


def traits_of(graph: Graph, queries: Value, keys: Value, scale: float) -> dict[str, Any]:
    inputs = graph.inputs.values()
    crosses = any(queries.descends_from(each) and not keys.descends_from(each) for each in inputs)
    since = _since_projection(queries)
    # Nearly every RoPE keeps its frequencies under this name.
    rates = next((name for each in since for name in sorted(each.weights) if name.endswith("inv_freq")), None)
    adjacent = any(each.name in ("stack", "view_as_complex") and each.dynamic for each in since)
    return {
        "scaled": scale != 1 or _is_scaled(queries),
        "crosses": crosses,
        "rates": rates,
        "adjacent": adjacent,
    }


def _since_projection(queries: Value) -> list[Value]:
    found = [queries.source]
    for value in found:
        if value.name not in ("linear", "addmm") and len(found) < _NEAR:
            found += [each.source for each in value.parents if each.real and each.source not in found]
    return found


def _is_scaled(queries: Value) -> bool:
    """Whether they were multiplied by a number after their projection."""
    queries = queries.source
    if queries.name in MOVES:
        return _is_scaled(queries.operands[0])
    return any(factor_of(queries, each) not in (None, 1) for each in queries.operands if each.dynamic)


def attention(
    context: Context,
    qkv: Sequence[Tensor],
    scale: float,
    traits: Mapping[str, Any],
    causal: bool,
    bias: Tensor | None,
    tidy: bool,
) -> Built:
    """With `tidy`, a bias that hides the later keys is taken for a causal mask."""
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in qkv))

    def with_heads(x: Tensor) -> Tensor:
        return x.expand(*batch, *x.shape[-2:]).reshape(-1, batch[-1] if batch else 1, *x.shape[-2:])

    q, k, v = map(with_heads, qkv)
    if bias is not None:
        bias = bias[(None,) * (4 - bias.ndim)] if len(batch) <= 2 else with_heads(bias)
        later = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
        if tidy and later.any() and bool(((bias < _HIDDEN) | ~later).all()):
            causal, bias = True, bias.masked_fill(later, 0)
        bias = bias if bias.any() else None
    rates = traits["rates"] and context.parameters[traits["rates"]]
    op = ops.Attention("", context, q, k, v, scale, causal, bias=bias, **{**traits, "rates": rates})
    return op, lambda result: result.reshape(*batch, *result.shape[-2:])
