"""Results too large to hold whole, such as the attention scores of an hour of audio.

Upstream gets a placeholder. Its calls on that are noted, and then made on one piece at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dumps.weights import placeholder

PIECE_BYTES = 32 << 20
ROWS, ITEMS = -2, -4  # the axes along which pieces lie: of attention's scores, and of a batch of images
OnPiece = Callable[[Tensor, slice], Tensor]


@dataclass(frozen=True)
class Link:
    """One of a chain of calls, each of which is the only reader of the one before."""

    axis: int
    size: int  # of a piece
    last: bool

    def follow(self, x: Tensor, change: OnPiece) -> Tensor:
        earlier = pending_of(x) or (lambda part: x[part] if self.axis == ITEMS else x[..., part, :])
        length = x.shape[self.axis]

        def piece(part: slice) -> Tensor:
            return change(earlier(part), part)

        if self.last:
            pieces = [piece(slice(start, start + self.size)) for start in range(0, length, self.size)]
            return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.axis)
        none = piece(slice(0, 1))
        stand_in = placeholder((*none.shape[: self.axis], length, *none.shape[self.axis + 1 :]), none.dtype)
        stand_in.pending = piece  # type: ignore[attr-defined]
        return stand_in


def pending_of(value: Any) -> Callable[[slice], Tensor] | None:
    return value.__dict__.get("pending") if isinstance(value, Tensor) else None
