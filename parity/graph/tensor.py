"""A ggml tensor as a program has built it. Axes are in NumPy's order, the reverse of ggml's, and there are always four."""

import math
import struct
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np
from numpy.lib.stride_tricks import as_strided

from convert.checkpoint.containers import numpy_type
from dumps.format import Array
from parity.errors import ParityError

Shape = tuple[int, ...]
VIEWS = ("VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")  # the operations that compute nothing
COPIES = ("CPY", "CONT", "DUP")
UNKNOWN = 0xFF  # the bytes that a recording lacks; in every float type, and as a block's scale, they are NaN
FLOATS = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}
INTEGERS = {"i8": "int8", "i16": "int16", "i32": "int32", "i64": "int64"}


@dataclass(frozen=True)
class Frame:
    """One of the calls that led to a tensor."""

    library: str  # the path of the program, or of one of its libraries
    base: int  # the address at which that was loaded
    address: int  # that the call returns to
    symbol: str = ""


@dataclass(frozen=True)
class Layout:
    """Where a tensor's values lie in the tensor that owns the memory, counted in values."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def packed(cls, shape: Shape) -> "Layout":
        return cls(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def end(self) -> int:
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (reach + 1 if all(self.shape) else 0)

    @property
    def is_packed(self) -> bool:
        """Its values follow one another, in their own order."""
        axes = zip(self.shape, self.strides, Layout.packed(self.shape).strides, strict=True)
        return all(size == 1 or stride == usual for size, stride, usual in axes)

    def overlaps(self, other: "Layout") -> bool:
        return self.offset < other.end and other.offset < self.end

    def within(self, flat: Array, start: int = 0) -> Array:
        """A view of `flat`, which holds the owner's values from `start` on."""
        if not start <= self.offset <= self.end <= start + len(flat):
            raise IndexError("a view reaches outside its tensor")
        return as_strided(
            flat[self.offset - start :], self.shape, [flat.itemsize * each for each in self.strides]
        )


@dataclass(eq=False)
class Tensor:
    op: str  # as ggml_op_desc names it, so GELU and not UNARY; "" for a leaf
    type: str  # ggml's name, in lower case
    shape: Shape
    strides: Shape = ()  # in bytes
    params: bytes = bytes(64)
    name: str = ""
    sources: tuple["Tensor | None", ...] = field(default=(), repr=False)
    view_of: "Tensor | None" = field(default=None, repr=False)  # the tensor that owns its memory
    offset: int = 0  # in that, in bytes
    same_as: "Tensor | None" = field(default=None, repr=False)  # what a custom node says that it computes
    block: tuple[int, int] = (1, 4)  # how many values of its type take how many bytes
    is_input: bool = False
    is_output: bool = False
    is_weight: bool = False  # by its buffer, which not every program marks
    lasting: object = None  # names its memory, if that may outlive its graph
    stamp: object = None  # of a weight; it changes when that memory is given other values
    place: tuple[Path, int] | None = None  # a file that holds its bytes, and where
    frames: tuple[Frame, ...] = field(default=(), repr=False)  # outside ggml, innermost first
    device: str = ""  # the backend that computed it, once that is known
    kept: tuple[int, tuple[int, ...]] | None = None  # in a recording: an axis, and its places; none is all

    def integer(self, index: int) -> int:
        return int(struct.unpack_from("=i", self.params, 4 * index)[0])

    def real(self, index: int) -> float:
        return float(struct.unpack_from("=f", self.params, 4 * index)[0])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def root(self) -> "Tensor":
        return self.view_of or self

    @cached_property
    def layout(self) -> Layout:
        values, size = self.block
        strides = [each * values // size for each in self.strides]
        if values > 1:
            strides[-1] = 1
        return Layout(self.shape, tuple(strides), self.offset * values // size)

    def bytes_for(self, values: int) -> int:
        return -(-values // self.block[0]) * self.block[1]


def is_nan(values: Array, recorded: bool) -> Array:
    """Where the program itself had NaN."""
    return np.asarray(np.isnan(values) & (not recorded or ~is_unknown(values)))


def is_unknown(values: Array) -> Array:
    return np.asarray(np.ascontiguousarray(values, np.float32).view(np.uint32) >> 16 == 0xFFFF)


def decoded(data: Array, type: str) -> Array:
    """Stored bytes as flat values: integers as int64, and all but f64 as float32."""
    if type in INTEGERS:
        return data.view(INTEGERS[type]).astype(np.int64)
    if type in FLOATS:
        values = data.view(numpy_type(FLOATS[type]))
        return values if values.itemsize >= 4 else values.astype(np.float32)
    try:
        with np.errstate(all="ignore"):
            return np.asarray(gguf.dequantize(data, gguf.GGMLQuantizationType[type.upper()]), np.float32)
    except (KeyError, NotImplementedError):
        raise ParityError(
            f"the program holds a tensor of type {type}, which is newer than this reader.\n"
            "Update the gguf package, or use a model file of another type."
        ) from None
