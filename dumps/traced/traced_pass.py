"""One pass of a module along its plan: its taps are recorded and replaced, and its operations may be edited."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dumps.masks import HIDING
from dumps.reference.ops import Context, Edit, Op
from dumps.reference.parameters import Parameters
from dumps.reference.pieces import ITEMS, ROWS, OnPiece, pending_of
from dumps.reference.steps import Steps, apply
from dumps.taps import conform
from dumps.traced import nested
from dumps.traced.graph import Value
from dumps.traced.plan import PICKS, StepPlan, passed_on
from dumps.traced.products import Restore
from dumps.traced.recognition import Operands
from dumps.traced.table import tap_shape
from dumps.traced.watch import Call, Key, Scope, Watch
from dumps.upstream import Site


class TracedPass(Watch):
    def __init__(
        self, plan: StepPlan, copies: Parameters, steps: Steps, context: Context, sites: Mapping[str, Site]
    ) -> None:
        """`sites` give the layout of those taps that a table names."""
        super().__init__(plan.graph.subject, copies)
        self._plan, self._steps, self._context, self._sites, request = (
            plan,
            steps,
            context,
            sites,
            steps.request,
        )
        seed, self._jitter = request.jitter or (0, 0.0)
        self._random = torch.Generator().manual_seed(seed)
        self._idle: Collection[Scope | Key] = ()
        patterns = list(plan.places) if steps.watching else []
        if request.only:
            needs = plan.needs(request.only, request.given if request.skip else ())
            patterns = [each for each in patterns if each.end in needs.values]
            steps.skipped = {name for name, value in plan.taps.items() if value not in needs.values}
            if request.skip:
                steps.used, self._idle = needs.used, needs.idle
        self._operands = Operands(patterns)
        self._apart = not steps.on_operation and all(edit.piecewise for edit in request.edits)
        self._contexts: dict[str, Context] = {}  # of the steps under way
        self._starts: dict[str, Tensor] = {}  # their inputs
        self._readers: dict[str | None, list[str]] = {}
        for name in plan.taps if steps.watching else ():
            if name not in steps.skipped:
                self._readers.setdefault(plan.input_of(name), []).append(name)

    def called(self, call: Call) -> Any:
        link, x = self._plan.links.get(call.key), call.args[0] if call.args else None
        if call.key in self._idle or (pending_of(x) and not link):  # the latter had nothing to do
            return self.passed(call.key, x)
        if call.key in self._plan.choosing:
            return self.passed(call.key, self._chosen(call))
        if self._jitter and call.key in self._plan.deciding and not call.in_place:
            call = replace(call, args=nested.mapped(call.args, Tensor, self._jittered))
        op, edits, restore = self._met(call)
        if link and isinstance(x, Tensor) and (self._apart if link.axis == ITEMS else not edits):
            changed: OnPiece = lambda piece, _: apply(replace(op, x=piece), edits)  # noqa: E731
            result = link.follow(x, changed if edits else _on_piece(call, link.axis))
        else:
            result = restore(apply(op, edits)) if edits else call()
        if not call.in_place:
            return self.passed(call.key, result)
        assert isinstance(x, Tensor)
        new = self.passed(call.key, result if edits else x)
        return result if new is x else x.copy_(new) if new.shape == x.shape else new

    def _met(self, call: Call) -> tuple[Any, list[Edit], Restore]:
        """The operation that ends in this call, if it is watched, with its edits."""
        self._operands.note(call)
        for pattern in self._operands.ending.get(call.key, ()):
            step, nth = self._plan.places[pattern]
            context = self._context_of(step)
            if (
                built := pattern.build(context, call())
                if pattern.of_result
                else self._operands.built(pattern, context)
            ):
                op: Op = built[0]
                self._contexts[step], end = replace(context, earlier=(*context.earlier, op)), pattern.end
                return op, self._steps.meet(op, step, nth), lambda result: _laid_out(built[1](result), end)  # noqa: B023
        return None, [], lambda result: result

    def _chosen(self, call: Call) -> Any:
        """It may keep to another pass's choice, or choose under noise. The values that it picks are the true ones."""
        x, result = call.args[0], call()
        other = replace(call, args=(self._jittered(x), *call.args[1:]))() if self._jitter else result
        own, found = (each if isinstance(each, Tensor) else each[1] for each in (result, other))
        kept = self._steps.request.choices.get(call.key, found)
        indices = self._steps.recorded.choices[call.key] = kept if kept.shape == found.shape else found
        if indices is own or isinstance(result, Tensor):
            return result if indices is own else indices
        axis = call.kwargs.get("dim", [*call.args[PICKS[call.key[1]] :], -1][0])
        values = x.gather(axis, indices if indices.ndim == x.ndim else indices.unsqueeze(axis))
        return type(result)((values.reshape(indices.shape), indices))

    def _jittered(self, x: Tensor) -> Tensor:
        """Whole numbers stay, as every engine has them exactly, and so do mask values."""
        if not x.is_floating_point():
            return x
        rounded = (x != x.round()) & (x > HIDING)
        noise = 2 * torch.rand(x.shape, generator=self._random) - 1
        return x.where(~rounded, x + noise * self._jitter * x[rounded].square().mean().sqrt())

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
        site, whole = self._sites.get(name), self._real(tensor).detach()
        whole = whole.mT if site and site.channels_first else whole
        shape = whole.shape[-site.axes :] if site else tap_shape(tuple(whole.shape))
        new = rows = whole.reshape(shape)
        if not (site and site.at == "features"):  # those were reached before the module was called
            new = self._steps.reach(name, rows, self._context_of(name))
        self._contexts.pop(name, None)
        if readers := self._readers.get(name):
            self._starts |= dict.fromkeys(readers, new.clone())
        if new is rows:
            return tensor
        whole = new.reshape(whole.shape if new.shape == shape else (*whole.shape[: -len(shape)], *new.shape))
        return _laid_out(whole.mT if site and site.channels_first else whole, self._plan.taps[name])

    def _context_of(self, step: str) -> Context:
        if step not in self._contexts or step in self._starts:
            start, before = self._starts.pop(step, None), self._plan.input_of(step)
            given = self._steps.request.given
            if start is None and before and before in given and step in self._readers.get(before, ()):
                value = conform(given[before], tap_shape(self._plan.taps[before].shape))[0]
                start = torch.tensor(value, dtype=self.copies.dtype)
            self._contexts[step] = replace(self._contexts.get(step, self._context), step_input=start)
        return self._contexts[step]


def _on_piece(call: Call, axis: int) -> OnPiece:
    """A mask with a row for each query is cut as the scores are."""
    rows = call.args[0].shape[axis] if axis == ROWS and call.key[1] != "matmul" else None

    def on_piece(piece: Tensor, part: slice) -> Tensor:
        def cut(x: Tensor) -> Tensor:
            return x[..., part, :] if x.ndim > 1 and x.shape[ROWS] == rows else x

        args, kwargs = nested.mapped((call.args[1:], call.kwargs), Tensor, cut)
        return call.func(piece, *args, **kwargs)  # type: ignore[no-any-return]

    return on_piece


def _laid_out(tensor: Tensor, traced: Value) -> Tensor:
    """In the traced tensor's order of axes in memory, which a later `view` may count on."""
    if tensor.shape != traced.shape or tensor.stride() == traced.strides:
        return tensor
    order = sorted(range(tensor.ndim), key=lambda axis: -traced.strides[axis])
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(tensor.ndim)])
