"""The types that weights are stored in: choosing one, encoding to it and decoding from it."""

import ctypes
import fnmatch
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import gguf
import numpy as np

from convert.checkpoint.containers import Array, numpy_type
from convert.errors import ConvertError
from convert.spec import Plan, PlannedTensor

FLOATS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
# Type -> general.file_type. The K types share their numbers with llama.cpp's _S mixes.
FILE_TYPES = {"f32": 0, "f16": 1, "bf16": 32, "q8_0": 7, "q5_0": 8, "q5_1": 9, "q4_0": 2, "q4_1": 3}
FILE_TYPES |= {"q6_k": 18, "q5_k": 16, "q4_k": 14}
TYPES = tuple(FILE_TYPES)
ALL_TYPES = (*TYPES, "q3_k", "q2_k")  # these are read in any file, and written for whisper.cpp alone
# Every type that the gguf package can decode. Those that are not above are only read.
READABLE = tuple(dict.fromkeys([*ALL_TYPES, *(each.name.lower() for each in gguf.quants._type_traits)]))
# For rows that a block does not divide: the next type with a smaller block and no more error. Then f16.
FALLBACKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
F16_MAX = 65504.0


def ggml_type(type: str) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType[type.upper()]


def block_size(type: str) -> int:
    return gguf.GGML_QUANT_SIZES[ggml_type(type)][0]


def stored_size(shape: Sequence[int], type: str) -> int:
    values, size = gguf.GGML_QUANT_SIZES[ggml_type(type)]
    return math.prod(shape) // values * size


def known_type(type: str) -> str:
    if type.lower() not in ALL_TYPES:
        raise ConvertError(f"there is no type {type!r}. Choose one of {', '.join(TYPES)}.")
    return type.lower()


def type_for(tensor: PlannedTensor, wanted: str) -> str:
    """The type that a tensor gets when `wanted` is asked for."""
    if tensor.kind != "matrix":
        return "f16" if (tensor.kind, wanted) == ("conv", "f16") else "f32"
    while tensor.shape[-1] % block_size(wanted):
        wanted = FALLBACKS.get(wanted, "f16")
    return wanted


def main_type(plan: Plan, types: Mapping[str, str]) -> str:
    """The type that holds most of the matrices' values."""
    counts = Counter[str]()
    for tensor in plan.tensors:
        if tensor.kind == "matrix":
            counts[types[tensor.name]] += math.prod(tensor.shape)
    return counts.most_common(1)[0][0]


def choose_types(plan: Plan, type: str | None, keep: Sequence[tuple[str, str]] = ()) -> dict[str, str]:
    """GGUF name -> type. Of the `keep` patterns that match a name, the last one wins."""
    if type is None:
        names = {dtype: name for name, dtype in FLOATS.items()}
        own = {t.name: plan.checkpoint.lazy(t.sources[0]).dtype for t in plan.tensors if t.sources}
        type = main_type(plan, {name: names.get(dtype, "f32") for name, dtype in own.items()})
    wanted = dict.fromkeys((tensor.name for tensor in plan.tensors), known_type(type))
    for pattern, kept in keep:
        matches = fnmatch.filter(wanted, pattern)
        if not matches:
            example = next(tensor.name for tensor in plan.tensors if tensor.kind == "matrix")
            raise ConvertError(
                f"the pattern {pattern!r} matches no tensor. It must match a whole GGUF name, such as {example}; "
                "use * for any part."
            )
        wanted.update(dict.fromkeys(matches, known_type(kept)))
    return {tensor.name: type_for(tensor, wanted[tensor.name]) for tensor in plan.tensors}


# Casts warn of overflow and of signalling NaNs, both of which the callers find and name themselves.
quietly = np.errstate(over="ignore", invalid="ignore")


@quietly
def is_finite(values: Array) -> bool:
    if values.dtype.itemsize != 2:
        return bool(np.isfinite(values).all())
    infinity = 0x7C00 if values.dtype == np.float16 else 0x7F80  # NumPy is slow on 16-bit floats
    return bool((values.view(np.uint16) & 0x7FFF).max() < infinity)


@quietly
def encode(rows: Array, type: str, importance: Array | None = None) -> Array:
    """Finite [rows, n] values in their stored form. What the type cannot hold becomes Inf or NaN.

    With the `importance` of each column, ggml searches for each block's scale.
    """
    if type in FLOATS and rows.dtype.name == FLOATS[type]:
        return np.ascontiguousarray(rows)
    rows = np.require(rows, np.float32, ["C", "A"])
    if type in FLOATS:
        return rows.astype(numpy_type(FLOATS[type]), copy=False)

    import ggml

    out = np.empty((len(rows), stored_size(rows.shape[1:], type)), np.uint8)
    source: Any = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    importance = None if importance is None else np.require(importance, np.float32, ["C", "A"])
    weights: Any = None if importance is None else importance.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    ggml.ggml_quantize_chunk(int(ggml_type(type)), source, out.ctypes.data, 0, *rows.shape, weights)
    return out


@quietly
def decode(data: Array, type: str) -> Array:
    """Stored rows as float32."""
    if type in FLOATS:
        return data.view(numpy_type(FLOATS[type])).astype(np.float32)
    return np.asarray(gguf.dequantize(data, ggml_type(type)), np.float32)


@quietly
def encode_checked(rows: Array, type: str, *, source: str, name: str) -> Array:
    """`encode`, refusing values that are not finite before it or after it."""
    if not is_finite(rows):
        found = "NaN" if np.isnan(rows.astype(np.float64)).any() else "Inf"
        raise ConvertError(
            f"{source} holds {found}. The training diverged or the file is damaged; use another."
        )
    if type in FLOATS:
        data = encode(rows, type)
        fits = data.dtype == rows.dtype or is_finite(data)
    else:  # block scales are f16, so only large values need a second look
        rows = rows if rows.dtype.itemsize >= 4 else rows.astype(np.float32)
        peak = float(np.abs(rows).max())
        fits = peak < F16_MAX or (peak < 1e12 and is_finite(decode(encode(rows, type), type)))
        data = encode(rows, type) if fits else rows
    if not fits:
        worst = float(rows.flat[np.abs(rows.astype(np.float64)).argmax()])
        raise ConvertError(
            f"{source} holds {worst:g}, which {type} cannot hold. Use --type f32, or add --keep '{name}=f32'."
        )
    return data
