"""A block computed for a few of its frames, which is enough to tell most hypotheses apart.

Attention mixes the frames, so keys and values are needed for all. From there on each frame stands alone.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dumps.format import Array
from dumps.reference.ops import Activation, Attention, Edit, Linear, Op, Place, Proceed, Weighted
from parity.verdict.limits import slice_errors

_WORTH_IT = 400  # frames
_WORST, _SPREAD = 12, 20


class FewFrames:
    def __init__(self, tap: str, frames: Array) -> None:
        self.frames = frames
        self._rows = torch.from_numpy(frames)
        self._done: dict[str, tuple[Linear, torch.Tensor]] = {}
        applies: dict[type[Op], Any] = {
            Attention: self._attention,
            Linear: self._linear,
            Activation: self._by_frame,
        }
        self.edits = [Edit(kind, applies[kind], where=lambda op, at: at[0] == tap) for kind in applies]

    @classmethod
    def of(cls, tap: str, ops: Mapping[Place, Op], actual: Array, expected: Array) -> "FewFrames | None":
        """The frames are the worst ones, both ends, and some from all over."""
        attentions = [place for place in ops if place[1] is Attention]
        usable = actual.shape == expected.shape and len(expected) >= _WORTH_IT and np.isfinite(actual).all()
        if not usable or attentions != [(tap, Attention, 0)]:
            return None
        attention, frames = ops[attentions[0]], expected.shape[:-1]
        assert isinstance(attention, Attention)
        by_frame = (op.x.shape[-2:-1] == frames for op in ops.values() if isinstance(op, Weighted))
        if attention.context.traced and not (attention.bias is None and all(by_frame)):
            return None
        worst = np.argsort(slice_errors(actual, expected)[1])[-_WORST:]
        return cls(tap, np.union1d(worst, np.linspace(0, len(expected) - 1, _SPREAD).astype(np.int64)))

    def _attention(self, op: Attention, run: Proceed) -> Any:
        mask = op.mask
        if mask is None and op.causal:
            mask = torch.arange(op.k.shape[-2]) <= self._rows[:, None]
        elif mask is not None and mask.shape[-2] > 1:
            mask = mask[..., self._rows, :]
        return self._spread(run(replace(op, q=op.q[..., self._rows, :], mask=mask)), op.q.shape[-2])

    def _by_frame(self, op: Linear | Activation, run: Proceed) -> Any:
        return self._spread(run(replace(op, x=op.x[..., self._rows, :])), op.x.shape[-2])

    def _linear(self, op: Linear, run: Proceed) -> Any:
        if any(isinstance(earlier, Attention) for earlier in op.context.earlier):
            return self._by_frame(op, run)
        # Most hypotheses leave the products before attention as they are.
        first, result = self._done.get(op.name) or self._done.setdefault(op.name, (op, run(op)))
        same = first.bias is op.bias and torch.equal(first.weight, op.weight) and torch.equal(first.x, op.x)
        return result.clone() if same else run(op)

    def _spread(self, values: torch.Tensor, count: int) -> torch.Tensor:
        whole = values.new_zeros(*values.shape[:-2], count, values.shape[-1])
        whole[..., self._rows, :] = values
        return whole
