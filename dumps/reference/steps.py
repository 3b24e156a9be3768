"""One pass of the reference, seen as steps: each ends at a tap, which is recorded and may be replaced."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from dumps.format import Array
from dumps.reference.ops import Context, Edit, Op, Place, Result


class Finished(BaseException):
    """Leaves upstream's code once the last wanted tap is in. No handler there may catch it."""


class Steps:
    def __init__(self, order: Sequence[str], context: Context, edits: Sequence[Edit]) -> None:
        self.order = order
        self.context = context
        self.edits = edits
        self.given: Mapping[str, Array] = {}
        self.wanted: Collection[str] = order
        self.skipped: Collection[str] = ()
        self.seen: dict[Place, Op] | None = None
        self.recorded: dict[str, Array] = {}
        self.busy = False  # our own tensor work is going on, which is not upstream's
        self._index = 0
        self._reshaped = False
        self._counts: Counter[type[Op]] = Counter()

    @property
    def current(self) -> str:
        return self.order[self._index]

    @property
    def watching(self) -> bool:
        return (bool(self.edits) or self.seen is not None) and self.current not in self.skipped

    def perform(self, op: Op, upstream: Callable[[], Any]) -> Any:
        """The result of `op`: upstream's own, unless an edit selects it."""
        kind = type(op)
        place = (self.current, kind, self._counts[kind])
        self._counts[kind] += 1
        if self.seen is not None:
            self.seen[place] = op
        edits = [e for e in self.edits if isinstance(op, e.kind) and (e.places is None or place in e.places)]
        result = self.apply(op, edits) if edits else upstream()
        if any(edit.reshapes for edit in edits):
            self._reshaped |= result.shape != upstream().shape
        self.context = replace(self.context, earlier=(*self.context.earlier, op))
        return result

    def apply(self, op: Op, edits: Sequence[Edit]) -> Any:
        def wrap(proceed: Callable[[Any], Any], edit: Edit) -> Callable[[Any], Any]:
            return lambda changed: edit.apply(changed, proceed)

        was_busy, self.busy = self.busy, True
        try:
            return reduce(wrap, reversed(edits), lambda changed: changed.run())(op)
        finally:
            self.busy = was_busy

    def reach(self, value: Tensor) -> Tensor:
        """End the current step with `value`, and return what the next one starts from."""
        name = self.current
        if self.watching:
            computed = value
            value = self.perform(Result(name, self.context, value), lambda: computed)
        if name in self.wanted:
            self.recorded[name] = value.numpy().copy()
        # Upstream cannot go on from a tensor that an edit has reshaped.
        if len(self.recorded) == len(self.wanted) or self._reshaped:
            raise Finished
        if name in self.given:
            value = torch.tensor(self.given[name].copy(), dtype=value.dtype)
        self._index += 1
        self._counts.clear()
        self.context = replace(self.context, earlier=(), step_input=value)
        return value.clone()  # upstream changes some tensors in place
