"""`parity gate`: from cases and their goldens to a report. With a model file, no reference is imported."""

import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from parity.cache import Cache, library_versions
from parity.errors import EngineCrash, ParityError
from parity.gates import golden as golden_file
from parity.gates import precision, staleness
from parity.gates.config import Entry
from parity.gates.file_hashes import Held, held
from parity.gates.golden import Golden
from parity.gates.golden_judge import FrozenFindings
from parity.inputs import Clip
from parity.models.model import Model
from parity.runs.live import engine_facts, judge_clips
from parity.runs.session import Session
from parity.verdict.result import Case, Judgement, Problem

FROM_GOLDENS = "judged against goldens: errors are accumulated and estimated, and no cause is searched for"


@dataclass(frozen=True)
class _Ready:
    entry: Entry
    model: Model
    golden: Golden
    clips: list[Clip]


def gate(entries: Sequence[Entry]) -> Judgement:
    report = Judgement([], {"gate": str(entries[0].file)}, provenance=dict(library_versions()))
    noted: dict[str, list[str]] = {}
    with Cache() as store:
        for ready in _all_ready(entries, store):
            entry = ready.entry
            with entry.at_home():
                cases = _judged(ready, report.provenance)
            _label(entry, cases, alone=len(entries) == 1)
            report.cases += cases
            for note in ready.golden.notes:
                noted.setdefault(note, []).append(entry.name)
    report.notes = [FROM_GOLDENS, *(f"{', '.join(names)}: {note}" for note, names in noted.items())]
    return report


def _all_ready(entries: Sequence[Entry], store: Cache) -> list[_Ready]:
    """Every stale or damaged golden is reported at once, before any engine runs."""
    ready, refusals = [], []
    for entry in entries:
        try:
            golden, model = golden_file.read(entry.golden), Model(entry.job, store)
            with entry.at_home():
                ready.append(_Ready(entry, model, golden, staleness.fresh_clips(entry, model, golden)))
        except ParityError as error:
            refusals.append(str(error))
    if refusals:
        raise ParityError("\n".join(refusals))
    return ready


def _judged(ready: _Ready, provenance: dict[str, str]) -> list[Case]:
    model, golden, name = ready.model, ready.golden, ready.entry.name
    facts, cases = dict(golden.facts), list[Case]()
    if staleness.converts(model):  # here, so that the two threads below do not both convert
        _ = model.onnx if model.job.engine_name == "onnxruntime" else model.gguf
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(lambda: (held(model), model.gguf_digest))
        try:
            _run_engine(ready, cases, facts, provenance)
        except (EngineCrash, ParityError) as error:
            if isinstance(error, ParityError) and not _file_problems(ready, hashing.result()[0]):
                raise
            cases.append(
                Case("loading the model", problems=[Problem("engine", " ".join(str(error).split()))])
            )
        found, digest = hashing.result()
    cases[0].problems += _file_problems(ready, found)
    cases[0].facts = facts | cases[0].facts
    hashes = {"checkpoint": golden.checkpoint, "gguf": digest} | {c.name: c.digest for c in ready.clips}
    provenance |= {f"{name}: {what} sha256": value for what, value in hashes.items() if value}
    provenance[f"{name}: frozen with"] = ", ".join(map(" ".join, golden.versions.items()))
    return cases


def _run_engine(ready: _Ready, cases: list[Case], facts: dict[str, str], provenance: dict[str, str]) -> None:
    job, golden = ready.entry.job, ready.golden
    windows = {
        window.digest: taps
        for clip, frozen in zip(ready.clips, golden.inputs, strict=True)
        for window, taps in zip(clip.windows(job.architecture), frozen.windows, strict=True)
    }
    with Session(ready.model) as session:
        info = session.info
        allowed = precision.to_judge_at(job, info, golden)
        session.findings = FrozenFindings(job, windows, allowed.name, golden.own_precision, info.complete)
        facts |= engine_facts(job, info, allowed)
        if allowed != session.precision:
            facts["precision"] = f"{allowed.name}, the most that the frozen weights allow; "
            facts["precision"] += f"the engine declares {info.precision}"
        provenance |= info.versions
        judge_clips(session, ready.clips, cases)


def _file_problems(ready: _Ready, found: Held) -> list[Problem]:
    frozen = ready.golden.held
    changed = frozen.changed(found)
    if changed and staleness.converts(ready.model):
        # The converter may write other bytes here, and the checkpoint is at hand to say whether they are right.
        changed = ready.model.problems()
    return frozen.retyped(found) + changed


def _label(entry: Entry, cases: list[Case], alone: bool) -> None:
    folder = entry.file.parent
    for case in cases:
        case.name = entry.name if len(cases) == 1 else f"{entry.name}: {case.name}"
        case.minor = case.minor or (case.passed and not alone)
        if case.command and folder != Path():
            case.command = f"cd {shlex.quote(str(folder))} && {case.command}"
        if case.first_bad and case.command:
            case.notes.append(f"to search for the cause, replay against the checkpoint: {case.command}")
