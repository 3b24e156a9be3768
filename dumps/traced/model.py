"""A traced module as a reference."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from dumps.errors import DumpError, out_of_memory
from dumps.format import Array
from dumps.reference import HookedModel, Pass
from dumps.reference.ops import Context
from dumps.reference.parameters import Recent
from dumps.reference.steps import Finished, Recorded
from dumps.taps import conform
from dumps.traced.graph import Graph, Value
from dumps.traced.outline import Outline
from dumps.traced.patterns import Pattern
from dumps.traced.plan import StepPlan
from dumps.traced.recognition import Confirmation, chosen, guesses, rope_base, unrecognised
from dumps.traced.subject import Copies, Subject
from dumps.traced.traced_pass import TracedPass
from dumps.traced.watch import Watch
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
        self.architecture, self._subject, self._recent = architecture, subject, Recent()
        self.upstream = Upstream(
            subject.library, subject.module, lambda *_: None, {}, rope_base=rope_base(subject.tensors)
        )
        self.size = sum(parameter.numel() for parameter in subject.module.parameters())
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
        model, plan = copy.copy(self), StepPlan(trace.graph, trace.outline, trace.patterns, more, aliases)
        model._trace, model._plan, model.shapes = trace, plan, plan.shapes
        model.architecture, model.taps = replace(self.architecture, taps=plan.table), list(plan.taps)
        model._order = model.taps
        model.inner_taps = [name for name in trace.outline.values if name not in plan.taps]
        return model

    def _traced(self, source: Array) -> _Trace:
        graph = Graph(self._subject, self._copies(float64=True))
        with _blaming(graph, "fails on this input in float64"):
            graph.run(source)
        if used := sorted(self._subject.missing & graph.weights.keys()):
            raise DumpError(
                f"the checkpoint lacks {used[0]}, which the model reads, so it would be random.\n"
                "Pass a checkpoint of the whole model, or correct `architectures` in its config.json."
            )
        trial = Confirmation(graph, self._copies(float64=True), guesses(graph))
        with _blaming(trial, "fails when it is run a second time"):
            trial.run(source, seed=1)
        whole = chosen(trial.confirmed, ())
        return _Trace(source, graph, trial.confirmed, Outline(graph, whole), unrecognised(graph, whole))

    def _copies(self, float64: bool) -> Copies:
        return Copies(self._subject, torch.float64 if float64 else torch.float32, self._recent)

    def knows(self, name: str) -> bool:
        assert self._trace
        return bool(self._trace.outline.meant_by(name) or self._trace.outline.why_absent(name))

    @property
    def tensors(self) -> Mapping[str, torch.Tensor]:
        return self._subject.tensors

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

    def span(self, tap: str, given: Any) -> list[str]:
        return self._plan.span(tap, given)

    def _run(self, request: Pass, **listeners: Any) -> Recorded:
        copies = self._copies(request.float64)
        context = Context(copies, self.upstream.rope_base, traced=True)
        watch = TracedPass(self._plan, copies, request, context, **listeners)
        steps = watch.steps
        try:
            watch.run(request.source)
        except Finished:
            return steps.recorded
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if not steps.reshaped or out_of_memory(error):
                raise
            return steps.recorded
        lost = next(name for name in steps.wanted if name not in steps.recorded)
        raise DumpError(
            f"on the engine's values the model goes another way, and never computes {lost}.\n"
            "Leave out the taps before the place where it branches."
        )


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
