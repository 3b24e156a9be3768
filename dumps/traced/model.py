"""A traced module as a reference."""

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from dumps.errors import DumpError, out_of_memory
from dumps.format import Array
from dumps.reference import HookedModel, Pass
from dumps.reference.ops import Context, Input
from dumps.reference.parameters import Parameters
from dumps.reference.steps import Steps
from dumps.taps import conform
from dumps.traced import arrays
from dumps.traced.graph import Graph, Value
from dumps.traced.outline import MAIN_INPUTS, Outline
from dumps.traced.patterns import Pattern
from dumps.traced.plan import StepPlan
from dumps.traced.recognition import Confirmation, chosen, guesses, unrecognised
from dumps.traced.subject import Subject
from dumps.traced.table import tap_shape
from dumps.traced.traced_pass import TracedPass
from dumps.traced.watch import Watch, tensors_of
from dumps.upstream import Architecture, Upstream

_PRECISION_OF = {torch.float16: "f16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class _Trace:
    source: Array
    graph: Graph
    patterns: list[Pattern]
    outline: Outline
    unrecognised: Mapping[str, Value]


class TracedModel(HookedModel):
    """It has taps once `on` has given it an input."""

    rounds_weights = True
    _plan: StepPlan

    def __init__(self, architecture: Architecture, subject: Subject) -> None:
        super().__init__(
            architecture, Upstream(subject.library, subject.module, lambda *_: None, {}), subject.tensors
        )
        self._subject = subject
        self._latest: list[_Trace] = []  # which every copy shares
        self._trace: _Trace | None = None

    def on(self, source: Array, named: Mapping[str, Array] | None = None, label: str = "") -> "TracedModel":
        if self._trace and self._trace.source is source and named is None:
            return self
        if not (self._latest and self._latest[0].source is source):
            self._latest[:] = [self._traced(source)]
        trace, named = self._latest[0], named or {}
        for name in named:
            if why := trace.outline.why_absent(name):
                raise DumpError(
                    f"{label} holds {name}, {why}.\nCheck the model and the name; parity dump lists the taps."
                )
        meant = {name: taps for name in named if (taps := trace.outline.meant_by(name))}
        if repeated := [tap for taps in meant.values() if len(taps) > 1 for tap in taps]:
            truth = self._cut(trace, repeated, {}).run(Pass(source))
            meant = {
                name: [min(taps, key=lambda tap: _gap(named[name], truth[tap])) if taps[1:] else taps[0]]
                for name, taps in meant.items()
            }
        aliases = {
            name: tap for name, (tap,) in meant.items() if tap not in (name, f"{self._subject.prefix}.{name}")
        }
        return self._cut(trace, [tap for (tap,) in meant.values()], aliases)

    def _cut(self, trace: _Trace, more: list[str], aliases: dict[str, str]) -> "TracedModel":
        model, (plan, table) = copy.copy(self), trace.outline.planned(trace.patterns, more, aliases)
        model._trace, model._plan = trace, plan
        model.shapes = {name: tap_shape(value.shape) for name, value in plan.taps.items()}
        model.architecture, model.taps = replace(self.architecture, taps=table), list(plan.taps)
        model.inner_taps = [
            name for name in trace.outline.values if name not in {*plan.taps, *trace.graph.inputs}
        ]
        return model

    def _traced(self, source: Array) -> _Trace:
        graph = Graph(self._subject, self._copies(float64=True))
        with _blaming(graph, "fails on this input in float64"):
            graph.run(tensors_of(source))
        if used := sorted(self._subject.missing & graph.weights.keys()):
            raise DumpError(
                f"the checkpoint lacks {used[0]}, which the model reads, so it would be random.\n"
                "Pass a checkpoint of the whole model, or correct `architectures` in its config.json."
            )
        trial = Confirmation(graph, self._copies(float64=True), guesses(graph))
        with _blaming(trial, "fails when it is run a second time"):
            trial.run(tensors_of(source), seed=1)
        whole = chosen(trial.confirmed, ())
        return _Trace(source, graph, trial.confirmed, Outline(graph, whole), unrecognised(graph, whole))

    def knows(self, name: str) -> bool:
        assert self._trace
        return bool(self._trace.outline.meant_by(name) or self._trace.outline.why_absent(name))

    @property
    def notes(self) -> list[str]:
        assert self._trace
        graph, strays = self._trace.graph, self._trace.unrecognised
        notes = [f"{what}, in {self._subject.label(path)}" for what, path in graph.mended.items()]
        if strays:
            name, call = next(iter(strays.items()))
            notes.append(
                f"{len(strays)} of the {len(graph.weights)} weights in use take part in no recognised operation, "
                f"such as {name} in {call.name}; a fault there is located, and its cause is not named"
            )
        return notes

    def no_floor(self, precision: str) -> str | None:
        assert self._trace
        graph = self._trace.graph
        for dtype, path in graph.narrowed.items():
            needed = _PRECISION_OF.get(dtype)
            if precision == "f32" or (precision, needed) == ("f16", "bf16") or not needed:
                return (
                    f"{self._subject.label(path)} casts down to {str(dtype).removeprefix('torch.')}, so no limits "
                    f"can be derived for {precision}.\nTake the cast out"
                    + (f", or pass --precision {needed}." if needed else ".")
                )
        strays = [each for each in self._trace.unrecognised.items() if graph.weights[each[0]].is_matrix]
        if precision == "f32" or not strays:
            return None
        (name, call), more = strays[0], f" (one of {len(strays)})" if strays[1:] else ""
        return (
            f"no limits can be derived for {precision}: the matrix {name}{more} takes part in no recognised "
            f"operation, but in {call.name} of {self._subject.label(call.key[0][0])}, so it is not known what an "
            "engine rounds there.\nJudge it at f32, or write that call as products."
        )

    def span(self, tap: str, given: Collection[str]) -> list[str]:
        return self._plan.span(tap, given)

    def chooses(self, tap: str, given: Collection[str]) -> bool:
        return any(each.key in self._plan.choosing for each in self._plan.needs(tap, given).values)

    def _run(self, steps: Steps, copies: Parameters) -> None:
        request, plan, context = steps.request, self._plan, Context(copies, traced=True)
        steps.turned, given = self.architecture.taps.turned, tensors_of(request.source)
        watch = TracedPass(plan, copies, steps, context, {})
        main = min(given, key=lambda name: name not in MAIN_INPUTS)
        if steps.watching and (step := plan.owners.get(plan.graph.inputs[main])):
            x, audio = (
                given[main].to(copies.type_for(given[main].dtype)),
                arrays.unpacked(request.source).get(arrays.AUDIO),
            )
            given[main] = steps.edited(Input(main, context, x, audio), step, x)
            if given[main].shape != x.shape:  # its mask and the like no longer fit
                given = {name: each for name, each in given.items() if name == main or each.shape != x.shape}
        watch.run(given)


def _gap(value: Array, truth: Array) -> float:
    value = conform(value, truth.shape)[0]
    if value.shape == truth.shape:
        return float(np.nan_to_num(np.linalg.norm(value - truth), nan=1e300))
    return np.inf


@contextlib.contextmanager
def _blaming(watch: Watch, what: str) -> Iterator[None]:
    try:
        yield
    except DumpError:
        raise
    except Exception as error:  # the model's code may raise anything
        if out_of_memory(error):
            raise
        raise DumpError(
            f"{watch.subject.label(watch.scopes[-1][0])} {what}: {type(error).__name__}: "
            f"{' '.join(str(error).split()):.400}\n"
            "Check the inputs' names, shapes and types. If it runs by itself, give it a form that float64 can run."
        ) from error
