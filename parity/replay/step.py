"""One failing step, ready to be replayed under any hypothesis."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from dumps.format import Array
from dumps.reference import Pass
from dumps.reference.ops import Attention, Edit, Linear, Op, Place, Result
from parity.replay.fault import Hypothesis
from parity.replay.replay import Replay
from parity.verdict.limits import Distance, as_rows, distance
from parity.verdict.result import F16_MAX


class Memo:
    """Replays that are already done. Faults planted in one layer share its input, and so these."""

    def __init__(self, capacity: int = 1 << 30) -> None:
        self._values: OrderedDict[Hashable, Array] = OrderedDict()
        self._free = capacity

    def get(self, key: Hashable, compute: Callable[[], Array]) -> Array:
        if key not in self._values:
            self._values[key] = compute()
            self._free -= self._values[key].nbytes
        self._values.move_to_end(key)
        while self._free < 0 and len(self._values) > 1:
            self._free += self._values.popitem(last=False)[1].nbytes
        return self._values[key]


class Step:
    def __init__(self, replay: Replay, tap: str, memo: Memo) -> None:
        self.tap = tap
        self.actual = replay.engine.tensors[tap]
        self.expected = replay.expected[tap]
        self._replay, self._memo = replay, memo
        self._model = replay.baseline.model
        self._request = replace(replay.request, only=tap)
        self.floor = replay.floors[tap]
        self.span = self._model.span(tap, self._request.given)
        # What the step computes with no fault stands for its input.
        self._identity = (tap, tuple(self.span), hashlib.sha256(self.expected.tobytes()).digest())

    @cached_property
    def ops(self) -> dict[Place, Op]:
        seen = self._model.operations(self._request)
        return {place: op for place, op in seen.items() if place[1] is not Result or place[0] == self.tap}

    def _under(self, edits: Sequence[Edit]) -> Pass:
        return replace(self._request, edits=edits)

    def output(self, hypotheses: Sequence[Hypothesis]) -> Array:
        """The step's result in float64. A fault of the result alone needs no replay."""
        inner = [hypothesis for hypothesis in hypotheses if hypothesis.fault.on is not Result]
        value = self.expected
        if inner:
            request = self._under([hypothesis.edit for hypothesis in inner])
            key = (self._identity, *(hypothesis.key for hypothesis in inner))
            # An edit that reshapes an earlier step of the span ends the pass there, with no result.
            value = self._memo.get(key, lambda: self._model.run(request).get(self.tap, np.zeros(0)))
        for hypothesis in hypotheses:
            if hypothesis.fault.on is Result and value.shape == self.expected.shape:
                op = replace(hypothesis.op, value=torch.from_numpy(value))  # type: ignore[call-arg]
                value = hypothesis.edit.apply(op, Result.run).numpy()
        return value

    def floor_under(self, hypotheses: Sequence[Hypothesis]) -> Distance:
        """How far an honest implementation of the faulty step lands from `output`."""
        request = self._under([hypothesis.edit for hypothesis in hypotheses])
        honest = self._replay.baseline.honest(request, self._replay.precision)[self.tap]
        return distance(finite_part(honest), finite_part(self.output(hypotheses))).at_least(self.floor)

    def remarks(self) -> list[str]:
        """What the inside of the step adds to the description of an error that nothing explains."""
        if self.actual.shape != self.expected.shape:
            return []
        if np.isfinite(self.actual).all():
            return self._heads()
        inside = [op.x for op in self.ops.values() if isinstance(op, Linear)]
        peak = max([float(np.abs(self.expected).max()), *(float(x.abs().max()) for x in inside)])
        return [f"activations in this step reach {peak:.3g}, past f16's range"] if peak > F16_MAX else []

    def _heads(self) -> list[str]:
        """Each head writes to its own subspace, through its columns of the output projection."""
        ops = list(self.ops.values())
        found = [index for index, op in enumerate(ops) if isinstance(op, Attention)]
        if len(found) != 1:
            return []
        attention, projection = ops[found[0]], next(op for op in ops[found[0] :] if isinstance(op, Linear))
        assert isinstance(attention, Attention)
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
