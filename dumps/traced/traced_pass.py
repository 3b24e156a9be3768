"""One pass of a traced module: its taps are recorded and replaced, and its operations may be edited."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dumps.masks import HIDING
from dumps.reference import Pass
from dumps.reference.ops import Context, Op
from dumps.reference.steps import Steps
from dumps.taps import conform
from dumps.traced import nested
from dumps.traced.graph import Value
from dumps.traced.plan import StepPlan, passed_on
from dumps.traced.recognition import Operands
from dumps.traced.subject import Copies
from dumps.traced.table import tap_shape
from dumps.traced.watch import Call, Key, Scope, Watch


class InterleavedSteps(Steps):
    """Steps whose calls need not follow one another, so each call says which step it belongs to."""

    _current = ""

    @property
    def current(self) -> str:
        return self._current

    def turn_to(self, step: str, context: Context, kind: type[Op] = Op, nth: int = 0) -> None:
        self._current, self.context = step, context
        self._counts.clear()
        self._counts[kind] = nth


class TracedPass(Watch):
    def __init__(
        self, plan: StepPlan, copies: Copies, request: Pass, context: Context, **listeners: Any
    ) -> None:
        super().__init__(plan.graph.subject, copies)
        self._plan, self._context = plan, context
        seed, self._jitter = request.jitter or (0, 0.0)
        self._random = torch.Generator().manual_seed(seed)
        steps = self.steps = InterleavedSteps(list(plan.taps), context, request.edits)
        vars(steps).update(listeners, given=request.given)
        steps.unused = {name for name in plan.taps if name not in request.given}
        self._idle: Collection[Scope] = ()
        patterns = list(plan.places)
        if request.only:
            steps.wanted = [request.only]
            given = request.given if request.skip else {}
            reach = plan.reach([plan.taps[request.only]], given)
            patterns = [each for each in patterns if each.end in reach.values]
            steps.skipped = {name for name, value in plan.taps.items() if value not in reach.values}
            self._idle = plan.idle(request.only, given) if request.skip else ()
        self._operands = Operands(patterns if steps.edits or steps.on_operation else ())
        self._contexts: dict[str, Context] = {}  # of the steps under way
        self._starts: dict[str, Tensor] = {}  # their inputs
        self._readers: dict[str | None, list[str]] = {}
        for name in plan.taps if steps.edits or steps.on_operation else ():
            if name not in steps.skipped:
                self._readers.setdefault(plan.input_of(name), []).append(name)

    def called(self, call: Call) -> Any:
        steps = self.steps
        if self._jitter and call.key in self._plan.deciding and not call.in_place:
            call = replace(call, args=nested.mapped(call.args, Tensor, self._jittered))
        self._operands.note(call)
        for pattern in self._operands.ending.get(call.key, ()):
            step, kind, nth = self._plan.places[pattern]
            if built := self._operands.built(pattern, context := self._context_of(step)):
                steps.turn_to(step, context, kind, nth)
                edited = steps.perform(built[0], lambda: None)
                self._contexts[step] = steps.context
                if edited is not None:
                    return self._result(call, _laid_out(built[1](edited), pattern.end), changed=True)
        return self._result(call, call(), changed=False)

    def _jittered(self, x: Tensor) -> Tensor:
        """Whole numbers stay, as every engine has them exactly, and so do mask values."""
        if not x.is_floating_point():
            return x
        rounded = (x != x.round()) & (x > HIDING)
        noise = 2 * torch.rand(x.shape, generator=self._random) - 1
        return x.where(~rounded, x + noise * self._jitter * x[rounded].square().mean().sqrt())

    def _result(self, call: Call, result: Any, changed: bool) -> Any:
        if not call.in_place:
            return self.passed(call.key, result)
        target = call.args[0]
        new = self.passed(call.key, result if changed else target)
        if new is not target:
            return target.copy_(new) if new.shape == target.shape else new
        return result

    def entered(self, scope: Scope, arguments: Any, forward: Callable[[], Any]) -> Any:
        if scope not in self._idle:
            return forward()
        visit, given = self._plan.graph.visits[scope], nested.found(arguments, Tensor)
        self._counts.update(each.scope[0] for each in visit.inside())  # so later calls keep their numbers

        def stand_in(result: Value) -> Tensor:
            if (position := passed_on(visit, result)) is not None:
                return given[position]  # type: ignore[no-any-return]
            return _laid_out(torch.zeros(result.shape, dtype=self.copies.type_for(result.dtype)), result)

        return nested.mapped(visit.returned, Value, stand_in)

    def passed(self, key: Key, value: Any) -> Any:
        if not (sites := self._plan.sites.get(key)):
            return value
        leaves = itertools.count()
        return nested.mapped(
            value, Tensor, lambda x: self._tap(name, x) if (name := sites.get(next(leaves))) else x
        )

    def _tap(self, name: str, tensor: Tensor) -> Tensor:
        shape = tap_shape(tuple(tensor.shape))
        rows = self._real(tensor).detach().reshape(shape)
        self.steps.turn_to(name, self._context_of(name))
        self._contexts.pop(name, None)
        new = self.steps.reach(rows)
        if readers := self._readers.get(name):
            self._starts |= dict.fromkeys(readers, new.clone())
        if new is rows:
            return tensor
        whole = new.reshape(
            tensor.shape if new.shape == shape else (*tensor.shape[: -len(shape)], *new.shape)
        )
        return _laid_out(whole, self._plan.taps[name])

    def _context_of(self, step: str) -> Context:
        if step not in self._contexts or step in self._starts:
            start, before = self._starts.pop(step, None), self._plan.input_of(step)
            reads_given = before in self.steps.given and step in self._readers.get(before, ())
            if start is None and before and reads_given:
                given = conform(self.steps.given[before], self._plan.shapes[before])[0]
                start = torch.tensor(given, dtype=self.copies.dtype)
            self._contexts[step] = replace(self._contexts.get(step, self._context), step_input=start)
        return self._contexts[step]


def _laid_out(tensor: Tensor, traced: Value) -> Tensor:
    """In the traced tensor's order of axes in memory, which a later `view` may count on."""
    if tensor.shape != traced.shape or tensor.stride() == traced.strides:
        return tensor
    order = sorted(range(tensor.ndim), key=lambda axis: -traced.strides[axis])
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(tensor.ndim)])
