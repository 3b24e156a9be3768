"""One pass of the reference, seen as steps: each ends at a tap, which is recorded and may be replaced."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dumps.format import Array
from dumps.masks import MASKED, blanked, mask_of
from dumps.reference import heap
from dumps.reference.ops import Context, Edit, Op, Place, Result
from dumps.spool import Spool
from dumps.taps import conform


class Finished(BaseException):
    """Leaves upstream's code once the last wanted tap is in. No handler there may catch it."""


class Recorded(Spool):
    """A pass's taps, with zeros in place of mask values."""

    def __init__(self) -> None:
        super().__init__()
        self.masks: dict[str, Array] = {}

    def with_masks(self) -> dict[str, Array]:
        """As an engine would give them."""
        return dict(self) | {name: np.where(mask, MASKED, self[name]) for name, mask in self.masks.items()}


class Steps:
    def __init__(self, order: Sequence[str], context: Context, edits: Sequence[Edit]) -> None:
        self.order = order
        self.context = context
        self.edits = edits
        self.given: Mapping[str, Array] = {}
        self.wanted: Collection[str] = order
        self.skipped: Collection[str] = ()
        self.unused: Collection[str] = ()  # taps that no wanted step reads
        self.on_operation: Callable[[Place, Op], None] | None = None
        self.on_tap: Callable[[], None] = lambda: None
        self.on_value: Callable[[str, Tensor], None] = lambda name, value: None
        self.recorded = Recorded()
        self.busy = False  # our own tensor work is going on, which is not upstream's
        self.reshaped = False  # an edit has changed a shape, so upstream may not be able to go on
        self.matrices: dict[str, set[str]] = {}  # the checkpoint's tensors in each step's products
        self._index = 0
        self._counts: Counter[type[Op]] = Counter()

    @property
    def current(self) -> str:
        return self.order[self._index]

    @property
    def watching(self) -> bool:
        return bool(self.edits or self.on_operation) and self.current not in self.skipped

    @contextlib.contextmanager
    def ours(self) -> Iterator[None]:
        was_busy, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = was_busy

    def meet(self, op: Op) -> list[Edit]:
        """Note an operation, and return the edits that select it."""
        kind = type(op)
        place = (self.current, kind, self._counts[kind])
        self._counts[kind] += 1
        self.context = replace(self.context, earlier=(*self.context.earlier, op))
        with self.ours():
            if self.on_operation:
                self.on_operation(place, op)
            return [edit for edit in self.edits if edit.selects(op, place)]

    def perform(self, op: Op, upstream: Callable[[], Any]) -> Any:
        """The result of `op`: upstream's own, unless an edit selects it."""
        edits = self.meet(op)
        self.reshaped |= any(edit.reshapes for edit in edits)
        return self.apply(op, edits) if edits else upstream()

    def apply(self, op: Op, edits: Sequence[Edit]) -> Any:
        def wrap(proceed: Callable[[Any], Any], edit: Edit) -> Callable[[Any], Any]:
            return lambda changed: edit.apply(changed, proceed)

        with self.ours():
            return reduce(wrap, reversed(edits), lambda changed: changed.run())(op)

    def reach(self, value: Tensor) -> Tensor:
        """End the current step with `value`, and return what the next one starts from."""
        name = self.current
        if self.watching and value.is_floating_point():
            computed = value
            value = self.perform(Result(name, self.context, value), lambda: computed)
        self.on_value(name, value)
        own = value.numpy()
        mask = mask_of(own) if self.context.traced and value.is_floating_point() else None
        if name in self.wanted:
            self.recorded[name] = blanked(own, mask).copy()
            self.recorded.masks |= {} if mask is None else {name: mask}
            self.on_tap()
        if len(self.recorded) == len(self.wanted):
            raise Finished
        heap.release(value.numel())
        self._index += 1
        self._counts.clear()
        if name in self.given and name not in self.unused and value.is_floating_point():
            given = conform(self.given[name], tuple(value.shape))[0]
            if given.shape == value.shape and np.isfinite(blanked(given, mask)).all():
                given = given if mask is None else np.where(mask, own, given)
                value = torch.from_numpy(given.astype(own.dtype, order="C"))
        self.context = replace(self.context, earlier=(), step_input=value)
        return value if name in self.unused else value.clone()  # upstream changes some tensors in place
