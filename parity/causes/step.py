"""One failing step, ready to be replayed under any hypothesis."""

import hashlib
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from cachetools import LRUCache

from dumps.format import Array
from dumps.reference import Pass, ops
from dumps.reference.ops import Attention, Edit, Linear, Op, Place, Result
from dumps.taps import conform
from parity.causes.budget import Budget
from parity.causes.preview import FewFrames
from parity.faults.fault import Hypothesis
from parity.replay.replay import Replay
from parity.verdict.limits import Distance, as_rows, distance, limit_of, slice_errors
from parity.verdict.result import F16_MAX

Memo = LRUCache[Hashable, Array]


# What a replay costs two idle cores, in seconds: a multiplication in float64, a value that an operation reads or
# writes, an operation, and a step that is passed over.
_PRODUCT, _VALUE, _SAMPLE, _OPERATION, _IDLE_STEP = 4e-11, 3.5e-9, 6e-8, 4e-4, 3e-4
_PREVIEW, _IN_FLOAT32 = 0.2, 0.7  # of a whole replay


def new_memo(capacity: int = 256 << 20) -> Memo:
    """For replays that are done. Faults planted in one layer share its input, and so these."""
    return LRUCache(capacity, lambda value: min(value.nbytes, capacity))


def _cost(op: Op) -> float:
    products, values = 0.0, sum(each.numel() for each in vars(op).values() if isinstance(each, torch.Tensor))
    if isinstance(op, ops.FrontEnd):
        return _SAMPLE * max(len(op.samples), op.spec.at_least)
    if isinstance(op, Linear):
        products = op.x.numel() * len(op.weight)
    elif isinstance(op, ops.Conv | ops.TransposedConv):
        products = 2 * op.x.numel() / op.x.shape[1] * op.weight.numel() / math.prod(op.stride)
    elif isinstance(op, Attention):
        products = 3 * op.q.numel() * op.k.shape[-2]
    elif isinstance(op, ops.Product):
        products = op.x.numel() * op.y.shape[-2]
    return _PRODUCT * products + _VALUE * values + _OPERATION


class Step:
    def __init__(self, replay: Replay, tap: str, memo: Memo, budget: Budget | None = None) -> None:
        self.tap = tap
        self._turned = tap in replay.table.turned
        self.actual, self.expected = map(
            self._channels_last, (replay.engine.tensors[tap], replay.expected[tap])
        )
        self._replay, self._memo, self._model, self.budget = replay, memo, replay.model, budget or Budget()
        self._request = replace(replay.request, only=tap)
        self.floor = replay.floors[tap].turned if self._turned else replay.floors[tap]
        self.span = self._model.span(tap, self._request.given)
        # What the step computes with no fault stands for its input.
        self._identity = (tap, tuple(self.span), hashlib.sha256(self.expected.tobytes()).digest())

    @cached_property
    def ops(self) -> dict[Place, Op]:
        self.budget.spend(0)
        return self._model.operations(self._request)

    @cached_property
    def few(self) -> FewFrames | None:
        """For a block over many frames: a way to compute some of them alone."""
        return FewFrames.of(self.tap, self.ops, self.actual, self.expected)

    @cached_property
    def _cost(self) -> float:
        return sum(map(_cost, self.ops.values())) + _IDLE_STEP * len(self._model.taps)

    def _under(self, edits: Sequence[Edit], share: float = 1.0) -> Pass:
        self.budget.spend(share * self._cost)
        return replace(self._request, edits=[*edits, *self._request.edits])

    def _replayed(self, request: Pass) -> Array:
        # Upstream may not get past an earlier step of the span that an edit has reshaped.
        return self._channels_last(self._model.run(request).get(self.tap, np.zeros(0)))

    def _channels_last(self, value: Array) -> Array:
        return value.T if self._turned else value

    def _is_outer(self, hypothesis: Hypothesis) -> bool:
        return hypothesis.fault.on is Result and hypothesis.tap == self.tap

    def output(self, hypotheses: Sequence[Hypothesis]) -> Array:
        """The step's result in float64. A fault of the result alone needs no replay."""
        inner = [hypothesis for hypothesis in hypotheses if not self._is_outer(hypothesis)]
        value = self.expected
        if hypotheses:
            self.budget.spend(_OPERATION + 4 * _VALUE * value.size)  # for measuring it
        if inner:
            key = (self._identity, *(hypothesis.key for hypothesis in inner))
            if key not in self._memo:
                self._memo[key] = self._replayed(self._under([each.edit for each in inner]))
            value = self._memo[key]
        for hypothesis in filter(self._is_outer, hypotheses):
            if value.size:
                op = replace(hypothesis.op, value=torch.from_numpy(value))  # type: ignore[call-arg]
                value = hypothesis.edit.apply(op, Result.run).numpy()
        return conform(value, self.actual.shape)[0] if value.shape != self.expected.shape else value

    def preview(self, hypotheses: Sequence[Hypothesis]) -> Array:
        """`output`, at the frames of `few` alone."""
        assert self.few
        request = self._under([hypothesis.edit for hypothesis in hypotheses], _PREVIEW)
        value = self._replayed(replace(request, edits=[*request.edits, *self.few.edits]))
        return np.asarray(value[self.few.frames]) if value.shape == self.expected.shape else value

    def floor_under(self, hypotheses: Sequence[Hypothesis]) -> Distance:
        """How far an honest implementation of the faulty step lands from `output`."""
        request = self._under([hypothesis.edit for hypothesis in hypotheses], _IN_FLOAT32)
        honest, output = self._replay.passes.honest(request, self._replay.precision), self.output(hypotheses)
        found = distance(
            finite_part(conform(self._channels_last(honest[self.tap]), output.shape)[0]), finite_part(output)
        )
        return found.at_least(self.floor)

    def remarks(self) -> list[str]:
        """What the inside of the step adds to the description of an error that nothing explains."""
        if self.actual.shape != self.expected.shape:
            return self._shared_rows()
        if np.isfinite(self.actual).all():
            return self._heads()
        inside = [op.x for op in self.ops.values() if isinstance(op, Linear)]
        peak = max([float(np.abs(self.expected).max()), *(float(x.abs().max()) for x in inside)])
        return [f"activations in this step reach {peak:.3g}, past f16's range"] if peak > F16_MAX else []

    def _shared_rows(self) -> list[str]:
        if not self.actual.size or self.actual.shape[-1:] != self.expected.shape[-1:]:
            return []
        actual, expected = as_rows(self.actual), as_rows(self.expected)
        count, found = min(len(actual), len(expected)), []
        for end, order in (("first", 1), ("last", -1)):
            errors = slice_errors(actual[::order][:count], expected[::order][:count])[1]
            right = int(np.argmin(np.append(errors <= limit_of(self.floor).frame, False)))
            found += [f"its {end} {right} rows are right"] if right else []
        return found

    def _heads(self) -> list[str]:
        """Each head writes to its own subspace, through its columns of the output projection."""
        steps = list(self.ops.values())
        found = [index for index, op in enumerate(steps) if isinstance(op, Attention)]
        if len(found) != 1:
            return []
        attention = steps[found[0]]
        projection = next((op for op in steps[found[0] :] if isinstance(op, Linear)), None)
        assert isinstance(attention, Attention)
        if projection is None:
            return []
        error = torch.from_numpy(as_rows(self.actual - self.expected))
        if attention.q.shape[1] < 2 or error.shape[1] != len(projection.weight):
            return []
        bases = [
            torch.linalg.qr(columns).Q for columns in projection.weight.chunk(attention.q.shape[1], dim=1)
        ]
        outside = np.array([float((error - error @ basis @ basis.T).square().sum()) for basis in bases])
        best, second = np.argsort(outside)[:2]
        return [f"mostly in the output of head {best}"] if outside[best] < 0.6 * outside[second] else []


def finite_part(value: Array) -> Array:
    return value if np.isfinite(value).all() else np.nan_to_num(value, nan=0, posinf=0, neginf=0)
