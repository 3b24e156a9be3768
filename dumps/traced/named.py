"""An architecture of ours as a reference: upstream's model, traced, with its taps under the names of a table."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from convert.checkpoint import Checkpoint, ConvertError
from dumps.errors import DumpError
from dumps.format import Array
from dumps.reference import HookedModel, ops
from dumps.reference.ops import Context
from dumps.reference.parameters import Parameters
from dumps.reference.steps import Steps
from dumps.traced import nested
from dumps.traced.graph import Graph, Value
from dumps.traced.patterns import Built, Pattern, same
from dumps.traced.plan import StepPlan
from dumps.traced.recognition import guesses
from dumps.traced.subject import Caller, Subject
from dumps.traced.traced_pass import TracedPass
from dumps.traced.watch import Call, Scope
from dumps.upstream import Architecture, Site
from dumps.weights import unread


class _NoValues(Parameters):
    def __getitem__(self, name: str) -> Tensor:
        return (
            torch.empty(self.shape(name), device="meta")
            if unread(self._own[name])
            else super().__getitem__(name)
        )

    def rows(self, name: str, ids: Tensor) -> Tensor:
        return torch.empty(*ids.shape, self.shape(name)[1], device="meta")


class _Shapes(Graph):
    """Only lengths decide the way through our architectures, so their graphs are traced with no values."""

    def called(self, call: Call) -> Any:
        def on_shapes(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = nested.mapped((args, kwargs), torch.device, lambda _: torch.device("meta"))
            args, kwargs = nested.mapped((args, kwargs), Tensor, lambda x: x.to("meta"))
            return call.func(*args, **kwargs)

        result = super().called(
            replace(call, func=on_shapes) if any(x.is_meta for x in call.tensors) else call
        )
        for value in self.values[-1:]:
            value.func = call.func if value.func is on_shapes else value.func
        return result

    def _measure(self, scope: Scope, returned: Any) -> None:
        pass


class NamedModel(HookedModel):
    def __init__(self, architecture: Architecture, checkpoint: Checkpoint) -> None:
        try:
            upstream = architecture.load(checkpoint)
        except (DumpError, ConvertError):
            raise
        except Exception as error:  # upstream's classes refuse a config in many ways
            raise DumpError(
                f"upstream's {architecture.name} cannot be built from {checkpoint.label}: "
                f"{' '.join(str(error).split())}\nCheck --arch and the checkpoint's config."
            ) from error
        self._subject = Subject(upstream.model.eval().requires_grad_(False), ours=True)
        super().__init__(architecture, upstream, self._subject.tensors)
        self._sites = {
            **({architecture.taps.first: Site("features")} if upstream.spec else {}),
            **upstream.sites,
        }
        self.taps = architecture.taps.ordered(self._sites)
        self._features: tuple[Array, dict[bool, Array]] | None = None
        self._plans = LRUCache[str, StepPlan](8)

    def features(self, samples: Array, upstream: bool = True) -> Array:
        assert self.upstream.front_end and self.upstream.spec
        if self._features is None or self._features[0] is not samples:
            self._features = (
                samples,
                {True: self.upstream.front_end(samples), False: self.upstream.spec(samples)},
            )
        return self._features[1][upstream]

    def span(self, tap: str, given: Collection[str]) -> list[str]:
        order, constants, steps = list(self._sites), self.architecture.taps.constants, [tap]
        for name in reversed(order[: order.index(tap)]) if tap not in constants else ():
            if name not in given:
                steps.insert(0, name)
            elif name not in constants:
                break
        return steps

    def _run(self, steps: Steps, copies: Parameters) -> None:
        request, context, first = steps.request, Context(copies), self.taps[0]
        options = {**self.architecture.defaults, **request.options}
        options = steps.edited(ops.Choice("", context, options), first, options)
        if request.only and request.skip:
            steps.skipped = {first} - set(self.span(request.only, request.given))
        if spec := self.upstream.spec:
            op = ops.FrontEnd(
                "", context, spec, request.source, np.float64 if request.float64 else np.float32
            )
            x = steps.edited(
                op, first, torch.from_numpy(self.features(request.source, upstream=request.float64))
            )
            x = steps.reach(first, x.to(copies.dtype), context)
        else:
            x = steps.edited(ops.Input("", context, ids := torch.tensor(request.source)), first, ids)

        def call(model: torch.nn.Module, given: Mapping[str, Tensor]) -> Any:
            return self.upstream.forward(model, given["x"], options)

        told = {name: getattr(each, "shape", each) for name, each in options.items()}
        if (key := repr([x.shape if spec else x.tolist(), told])) not in self._plans:
            with _disable_current_modes():
                self._plans[key] = self._planned(x[None].to("meta") if spec else x[None], call)
        watch = TracedPass(self._plans[key], copies, steps, replace(context, frames=len(x)), self._sites)
        watch.run({"x": x[None]}, call=call)

    def _planned(self, x: Tensor, call: Caller) -> StepPlan:
        graph = _Shapes(self._subject, _NoValues(self.tensors, torch.float32, self._recent))
        graph.run({"x": x}, call=call)
        patterns = [*self._own_patterns(graph), *unconfirmed(graph)]
        plan = StepPlan(graph, {name: self._value_at(name, graph) for name in self._sites}, patterns, {})
        matrices: dict[str, set[str]] = {}
        for pattern, (step, _) in plan.places.items():
            weight = pattern.operands[1][1] if pattern.kind in (ops.Linear, ops.Conv) else None
            for source in filter(
                None, (unread(self.tensors[name]) for name in (weight.weights if weight else ()))
            ):
                matrices.setdefault(step, set()).update(source.names)
        self.matrices = matrices
        return plan

    def _value_at(self, tap: str, graph: Graph) -> Value:
        site, found = self._sites[tap], list[Value]()
        if site.at == "features":
            found = list(graph.inputs.values())
        elif site.at == "positions":
            found = [table for _, table in _tables_added(graph)]
        elif site.at == "result":
            found = [each for each in graph.values if each.name == site.name][site.nth :]
        elif visit := graph.visits.get((site.name, site.nth)):
            found = visit.arguments if site.at == "input" else list(visit.results.values())
        if not found:
            raise DumpError(
                f"this version of {self.upstream.library} never computed {tap}.\n"
                "Install the version that constraints.txt pins."
            )
        return found[0]

    def _own_patterns(self, graph: Graph) -> Iterator[Pattern]:
        """The layers that only our architectures are known to have."""
        for value in (each for each in graph.values if each.name == "index_select" and each.real):
            trimmed = [(value, each) for each in value.operands]
            yield Pattern(ops.Trim, value, trimmed, lambda *given: (ops.Trim("", *given), same), sure=True)
        if (first := self.upstream.first_position) is None:
            return
        x, table = (each.source for each in next(_tables_added(graph)))

        def positions(context: Context, rows: Tensor) -> Built:
            return ops.Positions("", context, rows.reshape(rows.shape[-2:]), first, x.shape[0]), same

        yield Pattern(ops.Positions, table, [], positions, of_result=True)
        if x.name == "mul" and isinstance(factor := x.args[1], float):

            def scale(context: Context, stream: Tensor) -> Built:
                return ops.InputScale("", context, stream, factor), same

            yield Pattern(ops.InputScale, x, [(x, x.operands[0])], scale, sure=True)


def _tables_added(graph: Graph) -> Iterator[tuple[Value, Value]]:
    for pair in (each.operands for each in graph.values if each.name == "add" and each.real):
        if [each.dynamic for each in pair] == [True, False] and len(pair[1].shape) > 1:
            yield pair[0], pair[1]


def unconfirmed(graph: Graph) -> list[Pattern]:
    """The guesses that need no values. The tests confirm them for each architecture."""
    found = guesses(graph)
    normed = {x.source for each in found if each.kind is ops.Norm and (x := each.operands[0][1])}

    def is_plain(pattern: Pattern) -> bool:
        if pattern.kind is ops.Residual:  # every block here is pre-norm
            return bool((stream := pattern.operands[0][1]) and stream.source in normed)
        spelled_out = pattern.kind in (ops.Norm, ops.Attention)
        return spelled_out or not (pattern.inside or pattern.kind in (ops.Positions, ops.Product))

    return [replace(each, sure=True) for each in found if is_plain(each)]
