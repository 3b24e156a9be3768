"""One pass of the reference, seen as steps: each ends at a tap, which is recorded and may be replaced."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from dumps.upstream import Options


@dataclass(frozen=True)
class Pass:
    """What to compute."""

    source: Array  # samples or token ids
    options: Options = field(default_factory=dict)  # those left out have their defaults
    float64: bool = True  # else float32, starting from our float64 front end
    given: Mapping[str, Array] = field(default_factory=dict)  # those that fit replace the taps, once recorded
    edits: Sequence[Edit] = ()
    only: str | None = None  # compute this tap alone, from the given taps before it
    # With `only`, earlier steps need not run. An edit that reshapes one of them forbids that.
    skip: bool = True
    jitter: tuple[int, float] | None = None  # a seed, and the size of noise on what decides integers
    choices: Mapping[Any, Tensor] = field(
        default_factory=dict
    )  # of another pass, such as its experts, to keep to


class Finished(BaseException):
    """Leaves upstream's code once the last wanted tap is in. No handler there may catch it."""


class Recorded(Spool):
    """A pass's taps, with zeros in place of mask values."""

    def __init__(self) -> None:
        super().__init__()
        self.masks: dict[str, Array] = {}
        self.choices: dict[Any, Tensor] = {}

    def with_masks(self) -> dict[str, Array]:
        """As an engine would give them."""
        return dict(self) | {name: np.where(mask, MASKED, self[name]) for name, mask in self.masks.items()}


class Steps:
    """The calls of steps need not follow one another, so each operation comes with its place."""

    def __init__(self, taps: Sequence[str], request: Pass, **listeners: Any) -> None:
        self.request = request
        self.wanted: Collection[str] = [request.only] if request.only else taps
        self.skipped: Collection[str] = ()
        self.used: Collection[str] = request.given  # those of the given taps that a wanted step reads
        self.turned: Collection[str] = ()  # taps whose frames lie along their last axis
        self.on_operation: Callable[[Place, Op], None] | None = None
        self.on_tap: Callable[[], None] = lambda: None
        self.on_value: Callable[[str, Tensor], None] = lambda name, value: None
        vars(self).update(listeners)
        self.watching = bool(request.edits or self.on_operation)
        self.recorded = Recorded()
        self.reshaped = False  # an edit has changed a shape, so upstream may not be able to go on

    def meet(self, op: Op, step: str, nth: int = 0) -> list[Edit]:
        """Note an operation, and return the edits that select it."""
        place = step, type(op), nth
        if self.on_operation:
            self.on_operation(place, op)
        edits = [edit for edit in self.request.edits if edit.selects(op, place)]
        self.reshaped |= any(edit.reshapes for edit in edits)
        return edits

    def edited(self, op: Op, step: str, value: Any) -> Any:
        """`value`, unless an edit selects the operation that gave it."""
        edits = self.meet(op, step) if self.watching and step not in self.skipped else ()
        return apply(op, edits) if edits else value

    def reach(self, name: str, value: Tensor, context: Context) -> Tensor:
        """End a step with `value`, and return what the next one starts from."""
        if self.watching and value.is_floating_point():
            turned, start = name in self.turned, context.step_input
            if turned and start is not None:
                context = replace(context, step_input=start.mT)
            op = Result(name, context, value.mT if turned else value, turned)
            if (new := self.edited(op, name, None)) is not None:
                value = new.mT if turned else new
        self.on_value(name, value)
        own, used = value.numpy(), name in self.used and value.is_floating_point()
        if not (used or name in self.wanted):
            return value
        mask = mask_of(own) if context.traced and value.is_floating_point() else None
        if name in self.wanted:
            self.recorded[name] = blanked(own, mask).copy()
            self.recorded.masks |= {} if mask is None else {name: mask}
            self.on_tap()
        if len(self.recorded) == len(self.wanted):
            raise Finished
        heap.release(value.numel())
        if used:
            given = conform(self.request.given[name], tuple(value.shape))[0]
            if given.shape == value.shape and np.isfinite(blanked(given, mask)).all():
                given = given if mask is None else np.where(mask, own, given)
                return torch.from_numpy(given.astype(own.dtype, order="C"))
        return value


def apply(op: Op, edits: Sequence[Edit]) -> Any:
    def wrap(proceed: Callable[[Any], Any], edit: Edit) -> Callable[[Any], Any]:
        return lambda changed: edit.apply(changed, proceed)

    return reduce(wrap, reversed(edits), lambda changed: changed.run())(op)
