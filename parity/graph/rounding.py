"""Where honest kernels round, by their operation, their types and their device, and what they then give."""

import itertools
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import gguf
import numpy as np

from convert.checkpoint.containers import numpy_type
from dumps.format import Array
from parity.graph import operations
from parity.graph.operations.attention import Head, heads_of
from parity.graph.operations.elementwise import GATES, UNARY, halves
from parity.graph.tensor import FLOATS, INTEGERS, Tensor
from parity.graph.values import Node, Value

SUMS = "+sums"
UNITS = {"f32": 2.0**-25, "f16": 2.0**-12, "bf16": 2.0**-9}  # the typical relative error of one rounding
PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")
CONVOLUTIONS = ("CONV_2D", "CONV_TRANSPOSE_1D", "CONV_TRANSPOSE_2D")
BILINEAR = (*PRODUCTS, *CONVOLUTIONS, "OUT_PROD", "CONV_2D_DW", "SSM_CONV")
_TABLES = ("GELU", "GEGLU", "GELU_QUICK", "GEGLU_QUICK")
_BYTES = ("q8_0", "q8_k", "int8")
_F32_SUMS, _FOUR_BITS = 10, 40  # of ggml's precisions
_SMALLEST_F16 = 2.0**-14  # that has all its digits
_RUNNING = 1 << 15  # sums that are emulated side by side

Formats = tuple[str, ...]  # ggml's types, or int8, which has one scale a row


@dataclass(frozen=True)
class Setting:
    """All beside a node itself that decides how it may round."""

    device: str  # "" may be any
    least: str = "f32"
    machine: str = platform.machine()

    @property
    def on_cpu(self) -> bool:
        return self.device.startswith(("CPU", "AMX"))

    @property
    def may_be_cpu(self) -> bool:
        return self.on_cpu or not self.device or self.device.startswith("RPC")

    @property
    def may_be_gpu(self) -> bool:
        return not self.on_cpu and self.device != "BLAS"


@dataclass(frozen=True)
class Rounding:
    inputs: Formats = ()  # of a product's activations, or attention's queries
    weights: Formats = ()  # of its weights, or attention's keys and values
    table: bool = False  # the activation is looked up in f16
    result: str = "f32"
    lanes: int = 0  # if its sums may be kept in f16, how many of them run side by side
    on_gpu: bool = False  # where a conversion may truncate, and flush small values to zero

    @property
    def name(self) -> str:
        names = {
            "sums kept in f16": self.lanes,
            "a table in f16": self.table,
            f"inputs rounded to {''.join((self.inputs or self.weights)[:1])}": self.inputs or self.weights,
            f"a result stored in {self.result}": self.result != "f32",
        }
        return next((name for name, applies in names.items() if applies), "")


def _partner(weight: Tensor, setting: Setting) -> Formats:
    """What ggml converts the other operand to, so that it can multiply by this one."""
    if weight.type in FLOATS:
        return (weight.type,) if weight.type in ("f16", "bf16") else ()
    return ("q8_k" if weight.block[0] == 256 and setting.may_be_cpu else "q8_0",)


def _of_operands(tensor: Tensor, weight: Tensor, setting: Setting) -> Rounding:
    """Of a product, a convolution or attention."""
    is_product, asked = tensor.op in PRODUCTS, setting.least.removesuffix(SUMS)
    follows_weight = tensor.op in (*PRODUCTS, *CONVOLUTIONS, "FLASH_ATTN_EXT") and setting.device != "BLAS"
    inputs, weights = list(_partner(weight, setting) if follows_weight else ()), list[str]()
    if asked == "int8" and (is_product or tensor.op in CONVOLUTIONS):
        inputs, weights = [asked, *inputs], [asked]
    elif asked != "f32":
        inputs += ["q8_0"] if is_product and asked == "q8" else []
        weights.append("bf16" if asked == "bf16" else "f16")
    if setting.may_be_gpu and tensor.op not in ("CONV_2D_DW", "SSM_CONV"):
        weights.append("f16")
        inputs += ["q4_0"] if is_product and tensor.integer(3) == _FOUR_BITS else []
    return Rounding(tuple(dict.fromkeys(inputs + weights)), tuple(dict.fromkeys(weights)))


def _lanes(tensor: Tensor, setting: Setting) -> int:
    """ARM's dot product of f16 keeps its sums in f16, and so may a GPU's unless it is told not to."""
    types = [each.type for each in tensor.sources if each]
    on_arm = setting.may_be_cpu and setting.machine.lower().startswith(("arm", "aarch"))
    if tensor.op == "FLASH_ATTN_EXT":  # whatever precision it is asked for
        if on_arm and types[1] == "f16" and not setting.may_be_gpu:
            return 8
        return int(setting.may_be_gpu or types[2] == "f16" or setting.least.endswith(SUMS))
    if tensor.op not in (*PRODUCTS, *CONVOLUTIONS):
        return 0
    if setting.may_be_gpu and not (tensor.op in PRODUCTS and tensor.integer(0) == _F32_SUMS):
        return 1
    return 8 if on_arm and types[0] == "f16" else 0


def rounding_of(tensor: Tensor, setting: Setting, f16_sums: bool = False) -> Rounding:
    """With `f16_sums`, the coarser kernel that some backends have."""
    result = "f32" if tensor.type in (*INTEGERS, "f64") else tensor.type
    found = Rounding(table=tensor.op in _TABLES and setting.may_be_cpu)
    if tensor.op in (*BILINEAR, "FLASH_ATTN_EXT"):
        weight = tensor.sources[tensor.op == "FLASH_ATTN_EXT"]
        assert weight
        found = replace(
            _of_operands(tensor, weight, setting), lanes=_lanes(tensor, setting) if f16_sums else 0
        )
        if setting.may_be_gpu and tensor.op in PRODUCTS and weight.type == "bf16":
            result = "bf16"  # as cuBLAS gives it
    return replace(found, result=result, on_gpu=setting.may_be_gpu)


def _steps(x: Array, format: str) -> Array:
    """For each value, the distance between two levels of its block."""
    known = gguf.GGMLQuantizationType.__members__.get(format.upper())
    block = x.shape[-1] if format == "int8" else gguf.GGML_QUANT_SIZES[known][0] if known else 32
    digit = re.search(r"\d", format)
    levels = max(1, 2 ** (int(digit[0] if digit else 4) - 1) - 1)
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-1], block), -1)
    return np.repeat(largest / levels, block, -1)[..., : x.shape[-1]]


def _in_format(x: Array, format: str) -> Array:
    if format in FLOATS:
        return x.astype(numpy_type(FLOATS[format]), copy=False).astype(np.float32, copy=False)
    if format not in _BYTES:
        with suppress(KeyError, NotImplementedError, gguf.quants.QuantError):
            type = gguf.GGMLQuantizationType[format.upper()]
            return np.asarray(gguf.dequantize(gguf.quantize(np.ascontiguousarray(x), type), type))
    steps = _steps(x, format)
    levels = np.rint(np.divide(x, steps, out=np.zeros_like(x), where=steps > 0))
    levels *= _in_format(steps, "f16") if format == "q8_0" else steps
    return np.asarray(levels)


def rounded(x: Array, formats: Formats) -> Array:
    """In float32."""
    x = x.astype(np.float32, copy=False)
    for format in formats if x.size else ():
        x = _in_format(x, format)
    return x


def variance_of_rounding(x: Array, formats: Formats, on_gpu: bool) -> Array:
    """Of each value's error, whichever way a kernel breaks its ties or draws its blocks."""
    total, size = np.zeros(x.shape), np.abs(x, dtype=np.float64)
    for format in formats:
        if format == "f16":
            error = np.maximum(size * UNITS[format], np.minimum(size, _SMALLEST_F16 * UNITS[format]))
            error = np.where(size < _SMALLEST_F16, size, error) if on_gpu else error
        elif format in UNITS:
            error = size * UNITS[format]
        else:
            error = _steps(size, format) / np.sqrt(12)
            if format not in ("q8_k", "int8"):  # its scale is an f16, which a quiet block is too small for
                error = np.maximum(error, np.minimum(size, 127 * _SMALLEST_F16 * UNITS["f16"]))
            error = (
                np.minimum(size, error) if format in _BYTES else error
            )  # not all others have a level at zero
        total += error * error
    return total


def slip_of_block_sums(x: Array) -> Array:
    """A weight's offsets meet each block's sum, which is rounded apart from its scale. This is each value's share."""
    blocks = x.astype(np.float32).reshape(-1, 32)
    scales = np.abs(blocks).max(-1, keepdims=True) / 127
    codes = np.rint(np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales > 0)).sum(
        -1, keepdims=True
    )
    slip = _in_format(scales * codes, "f16") - _in_format(scales, "f16") * codes
    return np.repeat(slip / 32, 32, -1).reshape(x.shape)


def beyond(formats: Formats, tensor: Tensor | None) -> Formats:
    """Those that would change a tensor of this type."""
    return tuple(each for each in formats if not tensor or each != tensor.type)


def operands(tensor: Tensor, sources: Sequence[Any], rounding: Rounding) -> list[Any]:
    """The sources as the kernel's arithmetic sees them."""
    slots = [rounding.weights, rounding.inputs]
    if tensor.op == "FLASH_ATTN_EXT":
        slots = [rounding.inputs, rounding.weights, rounding.weights]
    found = list(sources)
    for slot, (formats, source) in enumerate(zip(slots, tensor.sources, strict=False)):
        if formats:
            found[slot] = rounded(found[slot], beyond(formats, source))
    return found


def from_a_table(tensor: Tensor, sources: Sequence[Any], slip: float = 0) -> Array:
    """`slip` is the error of each entry before it is rounded, as a share of its input."""
    gate, up = sources[0], np.ones((), np.float32)
    if tensor.op in GATES:
        other = sources[1] if len(sources) > 1 else None
        gate, up = halves(gate, other, operations.arguments(tensor)["swapped"])
    name = GATES.get(tensor.op, tensor.op)
    x = rounded(gate, ("f16",))
    found = rounded(UNARY[name](x) + slip * np.nan_to_num(x, posinf=0, neginf=0), ("f16",))
    if name == "GELU":
        found = np.where(np.abs(gate) < 10, found, np.maximum(gate, 0))
    return np.asarray(found * up, np.float32)


def _summed_in_f16(heads: Sequence[Head], keys_at_once: int) -> Array:
    """Heads of one size, side by side. A sum is rescaled whenever a higher score comes."""
    scores, values = np.stack([each.scores() for each in heads]), np.stack([each.v for each in heads])
    sinks = np.array([each.sink for each in heads], np.float32)
    starts = np.arange(0, scores.shape[-1], keys_at_once)
    tops = np.maximum.accumulate(np.maximum.reduceat(scores, starts, -1), -1)
    tops = np.maximum(tops, np.finfo(np.float32).min)
    weights = np.exp(scores - np.repeat(tops, keys_at_once, -1)[..., : scores.shape[-1]])
    decays = np.exp(-np.diff(tops, prepend=tops[..., :1]))
    rescaled = (decays != 1).any((0, 1))
    sums = np.zeros((len(scores), values.shape[-1], scores.shape[1]), np.float32)  # the queries lie innermost
    weights, values, spare = weights.swapaxes(1, 2).copy(), values.swapaxes(1, 2), np.empty_like(sums)

    def shorten() -> None:
        """To f16's 11 bits, by Veltkamp's splitting, which is several times as fast as a cast."""
        np.multiply(sums, 2**13 + 1, out=spare)
        np.subtract(spare, sums, out=sums)
        np.subtract(spare, sums, out=sums)

    add_up = np.multiply if keys_at_once == 1 else np.matmul
    for number, start in enumerate(starts.tolist()):
        if rescaled[number]:
            sums *= decays[:, None, :, number]
            shorten()
        keys = slice(start, start + keys_at_once)
        sums += add_up(values[..., keys], weights[:, keys], out=spare)
        shorten()
    top = tops[..., -1:]
    total = np.exp(scores - top).sum(-1, keepdims=True) + np.exp(sinks[:, None, None] - top)
    return np.asarray(sums.swapaxes(1, 2) / np.where(total > 0, total, 1))


def attention_with_f16_sums(tensor: Tensor, sources: Sequence[Any], keys_at_once: int = 1) -> Array:
    result = np.zeros(tensor.shape, np.float32)
    heads = heads_of(np.float32, *sources[:6], **operations.arguments(tensor))

    blocks = (
        ((batch, rows, number), block)
        for batch, number, head in heads
        for rows, block in head.blocks(max(1, _RUNNING // tensor.shape[3]))
        if len(block.k)
    )
    for (queries, _), alike in itertools.groupby(blocks, key=lambda each: (len(each[1].q), len(each[1].k))):
        while group := list(itertools.islice(alike, max(1, _RUNNING // (queries * tensor.shape[3])))):
            found = _summed_in_f16([block for _, block in group], keys_at_once)
            for (place, _), each in zip(group, found, strict=True):
                result[place] = each
    return result


def as_a_kernel(value: Value, sources: Sequence[Any], least: str = "f32") -> Array:
    """What an honest kernel gives, in float32. Attention sums in f16 only if `least` ends in +sums."""
    tensor = value.tensor
    if not isinstance(value, Node) or value.parts or value.is_opaque or not tensor.size:
        return value.compute(sources, np.float32)
    setting = Setting("CPU" if value.is_part else tensor.device, least)
    rounding = rounding_of(tensor, setting)
    with np.errstate(all="ignore"):
        if rounding.table:
            result = from_a_table(tensor, sources)
        elif tensor.op == "FLASH_ATTN_EXT" and least.endswith(SUMS):
            result = attention_with_f16_sums(
                tensor, operands(tensor, sources, rounding), 1 if setting.may_be_cpu else 16
            )
        else:
            result = value.compute(operands(tensor, sources, rounding), np.float32)
        return rounded(result, (rounding.result,)) if result.dtype.kind == "f" else result
