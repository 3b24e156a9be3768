"""A run: prepare the file, run the engine, match its tensors to the taps, judge them, and explain what failed."""

import re
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from dumps import Dump
from parity.cache import Cache
from parity.capture.program import Captured, can_capture
from parity.causes.budget import Budget
from parity.engines.base import Engine, Task
from parity.engines.llama_text import LlamaText
from parity.engines.recording import RecordedProgram
from parity.errors import EngineCrash
from parity.faults.ids import is_of_a_graph
from parity.graph.store import Store
from parity.inputs.clip import Clip
from parity.match.in_graphs import InGraphs
from parity.match.outputs import Matched, match, match_results
from parity.match.targets import Targets
from parity.progress import counted, log, waiting
from parity.runs.against_graph import AgainstGraph
from parity.runs.against_replay import AgainstReplay
from parity.runs.around_the_graph import normalisation_cases, tokens_case
from parity.runs.explain import explain
from parity.runs.invariance import Batches, Single
from parity.runs.real_run import Shipping
from parity.runs.sweep import sweep
from parity.runs.text_model import TextModel, name_the_permutation
from parity.settings.job import Job
from parity.subjects import facts
from parity.subjects.file import ModelFile, weight_types
from parity.subjects.reference import Reference
from parity.subjects.traced_base import TracedReference
from parity.subjects.transformers import TransformersReference
from parity.verdict.account import RESULTS, WEIGHTS
from parity.verdict.align import TapNames
from parity.verdict.judge import Untapped
from parity.verdict.precision import Precision, allowed, precision_for, with_f16_sums
from parity.verdict.result import MATCHED, Case, Judgement, Problem, crashed
from parity.verdict.scope import REST_OF_GRAPH, TOKENS, until_of

_BY_GRAPH = "its graph is run in float64, and held to f32's limits"
Listener = Callable[[Judgement], None]


def run(
    job: Job, reference: Reference | None = None, draws: bool = False, on_verdict: Listener | None = None
) -> Judgement:
    """With `draws`, the tensors are kept for a report. `on_verdict` is called before causes are sought."""
    with Cache() as store, tempfile.TemporaryDirectory(prefix="parity-") as scratch:
        reference, engine = reference or job.reference(), job.engine()
        clips, against, decoder = job.clips(reference), None, None
        file = job.prepare_file(reference, store) if job.has_file else None
        found = Judgement([], facts.model_facts(reference, file), facts.model_notes(reference, file))
        found.provenance = facts.model_provenance(reference, file)
        found.command, found.allowed = job.command_line(), list(job.allow)
        found.left_out, found.detailed = list(job.left_out), bool(job["details"])
        f16_sums = not job["precision"] or with_f16_sums(job["precision"])
        try:
            with engine.started(replace(task_of(reference, file, f16_sums), in_steps=not job["until"])):
                weights = precision_for(weight_types(file))
                precision, why = allowed(job["precision"], engine.info.declared, weights)
                found.facts |= engine_facts(engine, precision, why)
                found.provenance |= engine.info.versions
                found.provenance |= {f"{clip.name} sha256": clip.digest for clip in clips}
                by_graph = shows_its_graph(engine)
                allow = [each for each in job.allow if not (by_graph and is_of_a_graph(each))]
                how = {"deep": job["deep"], "details": job["details"], "draws": draws}
                against = AgainstReplay(reference, file, precision, store, allow, job.left_out, **how)
                graph = (
                    AgainstGraph(
                        against, Store(Path(scratch)), job.allow, job["precision"] and precision.name
                    )
                    if by_graph
                    else None
                )
                if graph:
                    own = job["precision"] or engine.info.names.complete  # else nothing is declared
                    found.facts["precision"] = f"{found.facts['precision']}; " * bool(own) + _BY_GRAPH
                session = Session(engine, against, job.command_line, graph and _following(graph, job, engine))
                if job["decoder"] and not reference.architecture.traced:
                    from parity.runs.decoder import DecoderCheck

                    decoder = DecoderCheck(session, graph).cases
                found.cases += session.check(clips, decoder)
                swept = (
                    [reference.inputs.signal("{}:{}".format(*reference.inputs.sweep()[-1]))]
                    if job["sweep"]
                    else []
                )
                for name, why in reference.unreached(clip.source for clip in (*clips, *swept)).items():
                    found.cases[0].account.lacking |= {} if name in job["leave_out"] else {name: why}
                if isinstance(engine, LlamaText) and isinstance(reference, TransformersReference):
                    found.cases += (
                        []
                        if TOKENS in job["leave_out"]
                        else [tokens_case(engine, reference, job["text"], job.allow)]
                    )
                    found.cases += normalisation_cases(engine, reference)
                found.cases += sweep(session, reference.inputs) if job["sweep"] else []
        except EngineCrash as crash:
            found.cases.append(crashed("loading the model", crash))
        evidence = "left out" if WEIGHTS in job["leave_out"] else "each was compared with the checkpoint's"
        unverified = facts.unverified(reference, file, job["leave_out"])
        facts.enter_weights(found.cases, file, facts.file_problems(reference, file), evidence, unverified)
        if against:
            against.add_facts(found)
        engine.require_its_device(devices := {each for case in found.cases for each in case.devices})
        if found.facts.get("device") == "unknown" and devices:
            found.facts["device"] = " and ".join(sorted(devices))
        if on_verdict:
            on_verdict(found)
        explain(against.failures if against else [], Budget(job["cause_budget"]))
        for case in found.cases:
            if isinstance(engine, LlamaText):
                name_the_permutation(case)
            case.remedies += known_departures(case, engine, job["arch"], job.allow)
    return found


def _following(graph: AgainstGraph, job: Job, engine: Engine) -> "ByGraph":
    """A traced model that reads token ids may be run in several calls."""
    reference = graph.real.reference
    if not isinstance(reference, TracedReference) or job["until"] or isinstance(engine, RecordedProgram):
        return graph
    if job["decoder"] or (
        isinstance(reference, TransformersReference) and (reference.predicts_tokens or reference.pools)
    ):
        return TextModel(graph, reference, job["decoder"] or isinstance(engine, LlamaText))
    return graph


class Against(Protocol):
    """Hands a dump to `verdict.judge`, with what is expected of it: a replay, or a golden."""

    @property
    def leave_out(self) -> Sequence[str]: ...

    def targets(self, clip: Clip) -> Targets: ...

    def judge(
        self, clip: Clip, matched: Matched, names: TapNames, untapped: Untapped, minor: bool
    ) -> Case: ...


class ByGraph(Protocol):
    """Judges a ggml program's graph: against upstream, or against what a golden knows of it."""

    def judge(self, clip: Clip, program: Shipping, minor: bool) -> tuple[Case, Matched, Dump]: ...

    def needs_taps(self, case: Case) -> bool: ...


@dataclass(frozen=True)
class Session:
    """A started engine, and what it is held against."""

    engine: Engine
    against: Against
    # The command that runs the same engine on the inputs that these settings name.
    repeat: Callable[[Mapping[str, Any]], str | None] = lambda settings: None
    graph: ByGraph | None = None  # with this, an input that is run alone is judged by the engine's graph

    def single(self, clip: Clip, minor: bool = False) -> Single:
        """One window, run alone."""
        single, matched = self._by_graph(clip, minor) if self.graph else self._by_taps(clip, minor)
        if self.graph and not single.case.failed and self.graph.needs_taps(single.case):
            by_graph, by_taps = single.case, self._by_taps(clip, minor)
            if RESULTS not in by_graph.account.shown:  # the graph did not tell
                by_taps[0].case.notes += by_graph.notes
                by_taps[0].case.account.lacking |= by_graph.account.lacking
            if by_taps[0].case.failed or RESULTS not in by_graph.account.shown:
                single, matched = by_taps
        case = single.case
        if matched.in_graphs and not (
            until_of(self.against.leave_out) or REST_OF_GRAPH in self.against.leave_out
        ):
            _require_an_end(case, matched.in_graphs)
        case.name, case.notes = clip.name, [*case.notes, *matched.notes]
        case.facts |= {tap + MATCHED: source for tap, source in matched.sources.items()}
        return single

    def _by_graph(self, clip: Clip, minor: bool) -> tuple[Single, Matched]:
        engine, source = self.engine, clip.source
        assert self.graph

        with waiting("running the engine"):
            own = engine.run([source], tapped=False)[0] if engine.info.names.complete else None
            notes = engine.notes() if own else []
        shipped = own if isinstance(own, Dump) and not until_of(self.against.leave_out) else None
        program = Shipping(
            engine.captured(source), repr([engine.name, engine.settings]), shipped, engine.info.exact
        )
        with engine.resting():
            case, matched, results = self.graph.judge(clip, program, minor)
        case.notes += notes
        return Single(clip, case, results, lambda: self.match(clip, engine.run([source])[0]).dump), matched

    def _by_taps(self, clip: Clip, minor: bool) -> tuple[Single, Matched]:
        engine, info, untapped = self.engine, self.engine.info, Untapped()
        with waiting("running the engine"):
            matched = self.match(clip, engine.run([clip.source])[0])
            notes = engine.notes()
        if info.selects_taps and (matched.in_graphs or not until_of(self.against.leave_out)):
            with waiting("running the engine with no taps"):
                untapped = Untapped(
                    match_results(engine.run([clip.source], tapped=False)[0], matched), info.exact
                )
        case = self.against.judge(clip, matched, info.names, untapped, minor)
        case.notes += notes
        return Single(clip, case, matched.dump, lambda: matched.dump), matched

    def match(self, clip: Clip, output: Dump | Captured) -> Matched:
        table = self.engine.task.architecture.taps
        return match(output, table, self.engine.info.names, partial(self.against.targets, clip))

    def check(
        self, clips: Sequence[Clip], further: Callable[[Single], list[Case]] | None = None
    ) -> list[Case]:
        """Judge each input alone, and then together with others in a batch. `further` gives a window more cases."""
        cases, batches = list[Case](), Batches(self)
        for clip in counted("inputs", clips):
            for case, single in self.windows(clip):
                cases += [case, *(further(single) if single and further else ())]
                if single and self.engine.info.batches and len(clips) > 1:
                    batches.add(single)
        return cases + batches.finish()

    def windows(self, clip: Clip, minor: bool = False) -> Iterator[tuple[Case, Single | None]]:
        """Judge one input, window by window. There is no `Single` where the engine crashed."""
        self.engine.begin(clip)
        for window in clip.windows(self.engine.task.architecture):
            log(f"judging {window.name}")
            started, single = time.monotonic(), None
            try:
                case = (single := self.single(window, minor)).case
            except EngineCrash as crash:
                case = self.crashed(window.name, crash)
            case.command, case.minor = self.repeat(clip.settings), minor
            case.seconds = time.monotonic() - started
            yield case, single

    def crashed(self, name: str, crash: EngineCrash) -> Case:
        self.engine.restart()
        return crashed(name, crash)


def _require_an_end(case: Case, found: InGraphs) -> None:
    if rival := found.rival():
        case.problems.append(
            Problem("output", f"the program's flagged output is {rival[1]}, which is not {rival[0]}")
        )
    if not (goes_on := found.goes_on()):
        return
    result, flagged = goes_on
    way_out = f"If the rest is meant, as pooling or a head may be, pass --leave-out {REST_OF_GRAPH}."
    if flagged:
        said = f"the program's flagged output is {flagged}, which it computes from {result}; the model ends there. {way_out}"
        case.problems.append(Problem("output", said))
    case.account.lacking[RESULTS] = (
        f"the graph goes on after {result}, so that is not what the program gives. {way_out}"
    )


def known_departures(case: Case, engine: Engine, arch: str, allowed: Sequence[str]) -> list[str]:
    """For a stock runtime, which of the departures found it is known to have."""
    ids = dict.fromkeys(id for row in case.failures if row.cause for id in row.cause.ids)
    names = {id.partition("=")[0] for id in engine.known_departures(arch)}
    known = [id for id in ids if re.split("[=@]", id)[0] in names]
    if not known:
        return []
    which = f"{' and '.join(known)} {'are known departures' if known[1:] else 'is a known departure'}"
    return [
        f"{which} of {engine.name}. To judge all else, pass --allow {shlex.quote(','.join([*allowed, *known]))}"
    ]


def shows_its_graph(engine: Engine) -> bool:
    return engine.info.has_graph and (can_capture() or isinstance(engine, RecordedProgram))


def task_of(reference: Reference, file: ModelFile | None, f16_sums: bool = False) -> Task:
    return Task(reference.architecture, reference.options, file, reference.folder, f16_sums=f16_sums)


def engine_facts(engine: Engine, precision: Precision, why: str) -> dict[str, str]:
    info, options = engine.info, {name: str(value).lower() for name, value in engine.task.options.items()}
    own = {"engine": info.name, "device": info.device, **info.facts}
    return own | {"precision": f"{precision.name}, {why}"} | options
