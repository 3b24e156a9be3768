"""`parity run`: a reference, a file and an engine meet, and give a judgement."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from parity.cache import Cache
from parity.engines.base import Engine, EngineInfo, Task
from parity.errors import EngineCrash
from parity.inputs.clip import Clip
from parity.models.facts import file_problems, model_facts, model_notes, model_provenance
from parity.models.file import ModelFile, weight_types
from parity.models.reference import Reference
from parity.progress import waiting
from parity.runs.replay_judge import ReplayJudge, Scrutiny
from parity.runs.session import Repeat, Session
from parity.runs.sweep import sweep
from parity.verdict.precision import Precision, allowed, called_for, with_f16_sums
from parity.verdict.result import Judgement, crashed

CAUSE_BUDGET = 60.0  # seconds


@dataclass(frozen=True)
class Wishes:
    """How a run is to be judged and reported."""

    precision: str | None = None
    sweep: bool = False
    scrutiny: Scrutiny = field(default_factory=Scrutiny)
    cause_budget: float = CAUSE_BUDGET
    on_verdict: Callable[[Judgement], None] = lambda judgement: None  # called before causes are sought
    repeat: Repeat = lambda settings: None
    decoder: bool = False


def task_of(reference: Reference, file: ModelFile | None, f16_sums: bool = False) -> Task:
    return Task(reference.architecture, reference.options, file, reference.folder, f16_sums=f16_sums)


def run(
    reference: Reference,
    file: ModelFile | None,
    engine: Engine,
    clips: Sequence[Clip],
    wishes: Wishes,
    store: Cache | None = None,
) -> Judgement:
    with waiting("preparing the model file, and checking it against the checkpoint"):
        problems, judge, decoder = file_problems(reference, file), None, None
    found = Judgement(
        [], model_facts(reference, file), model_notes(reference, file), model_provenance(reference, file)
    )
    try:
        with engine.started(
            task_of(reference, file, not wishes.precision or with_f16_sums(wishes.precision))
        ):
            precision, why = allowed(wishes.precision, engine.info.declared, called_for(weight_types(file)))
            found.facts |= engine_facts(engine.info, engine.task, precision, why)
            found.provenance |= engine.info.versions | {f"{clip.name} sha256": clip.digest for clip in clips}
            judge = ReplayJudge(reference, file, precision, store, wishes.scrutiny)
            session = Session(engine, judge, wishes.repeat)
            if wishes.decoder:
                from parity.runs.decoder import DecoderJudge

                decoder = DecoderJudge(reference, session, wishes.precision, wishes.scrutiny)
                session.then = decoder.cases
            found.cases += session.check(clips)
            found.cases += sweep(session, reference.inputs) if wishes.sweep else []
    except EngineCrash as crash:
        found.cases.append(crashed("loading the model", crash))
    found.cases[0].problems += problems  # where readers of the JSON report look for them
    found.allowed = list(wishes.scrutiny.allow)
    if judge and judge.library:
        found.facts["reference"] = f"{judge.library}, float64"
        found.notes += [
            f"warning: --allow {id} is no longer needed: {why}"
            for id, why in (judge.unneeded or {}).items()
            if not (decoder and id in decoder.needed)
        ]
    wishes.on_verdict(found)
    deadline = time.monotonic() + wishes.cause_budget
    if judge:
        judge.explain(wishes.cause_budget)
    if decoder and wishes.cause_budget:
        decoder.explain(deadline)
    return found


def engine_facts(info: EngineInfo, task: Task, precision: Precision, why: str) -> dict[str, str]:
    options = {name: str(value).lower() for name, value in task.options.items()}
    return {
        "engine": info.name,
        "device": info.device,
        **info.facts,
        "precision": f"{precision.name}, {why}",
        **options,
    }
