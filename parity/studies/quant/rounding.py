"""What storing a matrix in a type does to it, and to the activations that ggml multiplies it with."""

from torch import Tensor

from convert.formats import weight_types
from dumps.format import Array
from dumps.reference.rounding import ROUND, to_int8

KINDS = (*ROUND, "q8_k")


def stored(values: Array, weight_type: str) -> Array:
    return weight_types.decode(weight_types.encode(values, weight_type), weight_type)


def kind_for(weight_type: str) -> str:
    return (
        weight_type if weight_type in weight_types.FLOATS else "q8_k" if weight_type.endswith("_k") else "q8"
    )


def activations(x: Tensor, kind: str) -> Tensor:
    if kind != "q8_k":
        return x if kind == "f32" else ROUND[kind](x)
    block = weight_types.block_size("q4_k")
    return x if x.shape[-1] % block else to_int8(x.reshape(-1, block)).reshape(x.shape)
