"""What storing a matrix in a type does to it, and to the activations that ggml multiplies it with."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convert.formats import weight_types
from dumps.decoders import streamed
from dumps.format import Array
from dumps.reference.rounding import ROUND, to_int8
from dumps.weights import Unread

KINDS = (*ROUND, "q8_k")
_KEPT_BYTES = 768 << 20  # of decoded matrices, between pieces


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


def as_in_ggml(
    type_of: Callable[[Unread], str], values: Callable[[Unread, Any], Array]
) -> tuple[streamed.Product, streamed.Rows]:
    """Upstream's layers with a file's weights. `values` decodes some rows of one of upstream's matrices."""
    multiply = streamed.keeping(_KEPT_BYTES)

    def product(x: Tensor, matrix: Unread) -> Tensor:
        in_file = Unread(matrix.shape, functools.partial(values, matrix, slice(None)), matrix.names)
        return multiply(activations(x, kind_for(type_of(matrix))), in_file)

    def rows(ids: Tensor, table: Unread) -> Tensor:
        return torch.tensor(values(table, ids.reshape(-1).numpy())).reshape(*ids.shape, -1)

    return product, rows
