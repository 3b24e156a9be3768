"""`parity run`: from a job to its report."""

from dataclasses import asdict

from parity import inputs
from parity.cache import Cache
from parity.engines import EngineInfo
from parity.errors import EngineCrash
from parity.jobs.job import Job
from parity.models.model import Model
from parity.runs.session import Session
from parity.runs.sweep import sweep
from parity.verdict.limits import Precision
from parity.verdict.result import Case, Judgement, Problem


def run(job: Job, keep_tensors: bool = False) -> Judgement:
    with Cache() as store:
        model = Model(job, store)
        clips = inputs.clips(job, model)
        problems = model.problems()
        report = Judgement([], model.facts(), model.notes(), model.provenance(), job.command_line())
        try:
            with Session(model, keep_tensors) as session:
                report.facts |= engine_facts(job, session.info, session.precision)
                report.provenance |= session.info.versions
                report.provenance |= {f"{clip.name} sha256": clip.digest for clip in clips}
                judge_clips(session, clips, report.cases)
        except EngineCrash as crash:
            report.cases.append(Case("loading the model", problems=[Problem("engine", str(crash))]))
        for case in report.cases:
            if library := case.facts.pop("reference", None):
                report.facts["reference"] = library
        report.cases[0].problems += problems
        return report


def judge_clips(session: Session, clips: list[inputs.Clip], cases: list[Case]) -> None:
    members, singles = [], []
    for clip in clips:
        found, dumps = session.single(clip)
        cases += found
        if len(clips) > 1:
            members += clip.windows(session.job.architecture)
            singles += dumps
    if session.info.batches and len(singles) == len(members) > 1:
        cases += session.batch(members, singles)
    if session.job.sweep:
        cases += sweep(session)


def engine_facts(job: Job, info: EngineInfo, precision: Precision) -> dict[str, str]:
    origin = "as asked" if job.precision else "as the engine declares" if info.precision else "by default"
    if job.precision not in (None, precision.name):
        origin = f"finer than the {job.precision} that was asked: our engine on the CPU never rounds with an f32 file"
    options = {
        name: str(value).lower()
        for name, value in asdict(job.options).items()
        if name in job.architecture.options
    }
    return {
        "engine": info.name,
        "device": info.device,
        **info.facts,
        "precision": f"{precision.name}, {origin}",
        **options,
    }
