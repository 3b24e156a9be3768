"""ggml's operations in NumPy, by name. Arrays have four axes, in the reverse of ggml's order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dumps.format import Array
from parity.graph.operations import attention, convolutions, elementwise, moves, products, rope, rows
from parity.graph.operations.table import OPERATIONS, Result
from parity.graph.tensor import INTEGERS, Tensor

__all__ = ["MOVES", "OPERATIONS", "arguments", "compute", "knows", "parameters"]
_DECLARING = (attention, convolutions, elementwise, moves, products, rope, rows)

MOVES = frozenset(
    {"CONT", "DUP", "CPY", "CONCAT", "PAD", "PAD_REFLECT_1D", "REPEAT", "GET_ROWS", "IM2COL", "ROLL"}
    | {"SET", "DIAG", "TRI", "DIAG_MASK_ZERO"}
)


def knows(tensor: Tensor) -> bool:
    """Whether its operation, its sources and every word of its parameters are understood."""
    found = OPERATIONS.get(tensor.op)
    return (
        found is not None
        and len(tensor.sources) >= found.needs
        and all(tensor.sources[: found.needs])
        and not any(tensor.sources[found.takes :])
        and not int.from_bytes(tensor.params, "little") & found.unread
        and all(each.read(tensor) is not None for each in found.parameters.values())
        and found.accepts(tensor)
    )


def arguments(tensor: Tensor) -> dict[str, Any]:
    """All its parameters, exactly."""
    return {name: each.read(tensor) for name, each in OPERATIONS[tensor.op].parameters.items()}


def parameters(tensor: Tensor) -> dict[str, int | float | str | bool | tuple[int, ...]]:
    """Those that define its function and are not neutral. A tuple is in ggml's order of axes."""
    declared = OPERATIONS[tensor.op].parameters if tensor.op in OPERATIONS else {}
    found = {name: each.read(tensor) for name, each in declared.items() if each.matters(tensor)}
    return {
        name: float(str(np.float32(value))) if isinstance(value, float) else value
        for name, value in found.items()
        if value is not None and value != declared[name].neutral
    }


def compute(tensor: Tensor, sources: Sequence[Array | None], dtype: type) -> Array:
    """The result of a known tensor, in `dtype` or as int64. It may share memory with a source."""
    found = OPERATIONS[tensor.op]
    result = Result(tensor.shape, np.int64 if tensor.type in INTEGERS else dtype)
    if not tensor.size:
        return result.empty()
    with np.errstate(all="ignore"):
        values = found.function(result, *sources[: found.takes], **arguments(tensor))
        return result.wide(values).reshape(tensor.shape)
