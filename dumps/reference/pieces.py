"""Results too large to hold whole, such as the attention scores of an hour of audio.

Upstream gets a placeholder. Its calls on that are noted, and then made on one piece at a time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dumps.weights import placeholder

PIECE_BYTES = 32 << 20


@dataclass(frozen=True)
class Pending:
    axis: int  # along which its pieces lie, counted from the end
    size: int  # of a piece
    piece: Callable[[slice], Tensor]
    scores: tuple[Tensor, Tensor, float] | None = None  # the queries, keys and scale of an attention

    def then(self, change: Callable[[Tensor, slice], Tensor]) -> "Pending":
        return replace(self, piece=lambda part: change(self.piece(part), part))

    def whole(self, length: int) -> Tensor:
        pieces = [self.piece(slice(start, start + self.size)) for start in range(0, length, self.size)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.axis)


def piece_size(item_bytes: int) -> int:
    return max(1, PIECE_BYTES // item_bytes)


def deferred(pending: Pending, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    stand_in = placeholder(shape, dtype)
    stand_in.pending = pending  # type: ignore[attr-defined]
    return stand_in


def pending_of(value: Any) -> Pending | None:
    return value.__dict__.get("pending") if isinstance(value, Tensor) else None


def computed(value: Any) -> Any:
    pending = pending_of(value)
    return pending.whole(value.shape[pending.axis]) if pending else value


def on_rows(
    func: Any, rest: tuple[Any, ...], kwargs: Mapping[str, Any], rows: int
) -> Callable[[Tensor, slice], Tensor]:
    """`func` on some rows of the scores. A mask with a row for each query is cut likewise."""

    def cut(argument: Any, part: slice) -> Any:
        by_row = isinstance(argument, Tensor) and argument.ndim > 1 and argument.shape[-2] == rows
        return argument[..., part, :] if by_row else argument

    return lambda scores, part: func(
        scores, *(cut(each, part) for each in rest), **{key: cut(each, part) for key, each in kwargs.items()}
    )
