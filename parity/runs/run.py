"""A run: prepare the file, run the engine, match its tensors to the taps, judge them, and explain what failed."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from dumps import Dump
from parity.cache import Cache
from parity.capture.program import Captured
from parity.causes.budget import Budget
from parity.engines.base import Engine, Task
from parity.errors import EngineCrash
from parity.inputs.clip import Clip
from parity.match.outputs import Matched, match, match_results
from parity.match.targets import Targets
from parity.progress import counted, log, waiting
from parity.runs.against_replay import AgainstReplay
from parity.runs.explain import explain
from parity.runs.invariance import Batches, Single
from parity.runs.sweep import sweep
from parity.settings.job import Job
from parity.subjects import facts
from parity.subjects.file import ModelFile, weight_types
from parity.subjects.reference import Reference
from parity.verdict.account import REST_OF_GRAPH, RESULTS, WEIGHTS
from parity.verdict.align import TapNames
from parity.verdict.judge import Untapped
from parity.verdict.precision import Precision, allowed, precision_for, with_f16_sums
from parity.verdict.result import Case, Judgement, crashed

Listener = Callable[[Judgement], None]


def run(
    job: Job, reference: Reference | None = None, draws: bool = False, on_verdict: Listener | None = None
) -> Judgement:
    """With `draws`, the tensors are kept for a report. `on_verdict` is called before causes are sought."""
    with Cache() as store:
        reference, engine = reference or job.reference(), job.engine()
        clips, against, decoder = job.clips(reference), None, None
        file = job.prepare_file(reference, store) if job.has_file else None
        found = Judgement([], facts.model_facts(reference, file), facts.model_notes(reference, file))
        found.provenance = facts.model_provenance(reference, file)
        found.command, found.allowed = job.command_line(), list(job.allow)
        found.left_out = list(job["leave_out"])
        f16_sums = not job["precision"] or with_f16_sums(job["precision"])
        try:
            with engine.started(task_of(reference, file, f16_sums)):
                weights = precision_for(weight_types(file))
                precision, why = allowed(job["precision"], engine.info.declared, weights)
                found.facts |= engine_facts(engine, precision, why)
                found.provenance |= engine.info.versions
                found.provenance |= {f"{clip.name} sha256": clip.digest for clip in clips}
                how = {name: job[name] for name in ("leave_out", "deep", "details")}
                against = AgainstReplay(reference, file, precision, store, job.allow, **how, draws=draws)
                session = Session(engine, against, job.command_line)
                if job["decoder"]:
                    from parity.runs.decoder import DecoderCheck

                    decoder = DecoderCheck(session, against, job["precision"]).cases
                found.cases += session.check(clips, decoder)
                found.cases += sweep(session, reference.inputs) if job["sweep"] else []
        except EngineCrash as crash:
            found.cases.append(crashed("loading the model", crash))
        evidence = "left out" if WEIGHTS in job["leave_out"] else "each was compared with the checkpoint's"
        unverified = facts.unverified(reference, file, job["leave_out"])
        facts.enter_weights(found.cases, file, facts.file_problems(reference, file), evidence, unverified)
        if against:
            against.add_facts(found)
        if on_verdict:
            on_verdict(found)
        explain(against.failures if against else [], Budget(job["cause_budget"]))
    return found


class Against(Protocol):
    """Hands a dump to `verdict.judge`, with what is expected of it: a replay, or a golden."""

    @property
    def leave_out(self) -> Sequence[str]: ...

    def targets(self, clip: Clip) -> Targets: ...

    def judge(
        self, clip: Clip, matched: Matched, names: TapNames, untapped: Untapped, minor: bool
    ) -> Case: ...


@dataclass(frozen=True)
class Session:
    """A started engine, and what it is held against."""

    engine: Engine
    against: Against
    # The command that runs the same engine on the inputs that these settings name.
    repeat: Callable[[Mapping[str, Any]], str | None] = lambda settings: None

    def single(self, clip: Clip, minor: bool = False) -> Single:
        """One window, run alone."""
        engine, info, untapped = self.engine, self.engine.info, Untapped()
        with waiting("running the engine"):
            (output,) = engine.run([clip.source])
            matched, notes = self.match(clip, output), engine.notes()
        if info.selects_taps:
            with waiting("running the engine with no taps"):
                (output,) = engine.run([clip.source], tapped=False)
                untapped = Untapped(match_results(output, matched), info.exact)
        case = self.against.judge(clip, matched, info.names, untapped, minor)
        if matched.goes_on_after and REST_OF_GRAPH not in self.against.leave_out:
            case.account.lacking[RESULTS] = (
                f"the graph goes on after {matched.goes_on_after}, so that is not what the program gives. If the rest "
                f"is meant, as pooling or a head may be, pass --leave-out {REST_OF_GRAPH}."
            )
        case.name, case.notes = clip.name, [*case.notes, *matched.notes, *notes]
        case.facts |= {f"{tap} matched": source for tap, source in matched.sources.items()}
        return Single(clip, matched.dump, case)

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


def task_of(reference: Reference, file: ModelFile | None, f16_sums: bool = False) -> Task:
    return Task(reference.architecture, reference.options, file, reference.folder, f16_sums=f16_sums)


def engine_facts(engine: Engine, precision: Precision, why: str) -> dict[str, str]:
    info, options = engine.info, {name: str(value).lower() for name, value in engine.task.options.items()}
    own = {"engine": info.name, "device": info.device, **info.facts}
    return own | {"precision": f"{precision.name}, {why}"} | options
