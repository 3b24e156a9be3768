"""`parity gate`: from cases and their goldens to a judgement. With a model file, no reference is imported."""

import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from convert.formats.stored import Fingerprint
from parity.cache import Cache, library_versions
from parity.errors import EngineCrash, ParityError
from parity.gates import file_hashes, staleness
from parity.gates import golden as golden_file
from parity.gates.config import Entry, Selection
from parity.gates.golden import Golden
from parity.gates.golden_judge import GoldenJudge
from parity.gates.parts import Parts
from parity.inputs.clip import Clip
from parity.models.facts import file_problems
from parity.runs.live import engine_facts, task_of
from parity.runs.session import Session
from parity.verdict.precision import allowed
from parity.verdict.result import Case, Judgement, Problem, crashed

FROM_GOLDENS = "judged against goldens: errors are accumulated and estimated, and no cause is searched for"
OLD_GOLDEN = (
    "warning: the golden is of version 1, which holds nothing of each block's own work, so it may miss a skipped "
    "block; run parity freeze"
)


@dataclass(frozen=True)
class _Ready:
    parts: Parts
    golden: Golden
    clips: list[Clip]


def gate(selection: Selection) -> Judgement:
    found = Judgement([], {"gate": str(selection.file)}, [], dict(library_versions()), selection.command)
    noted: dict[str, list[str]] = {}
    with Cache() as store:
        for ready in _all_ready(selection.entries, store):
            entry = ready.parts.entry
            with entry.blamed():
                cases = _judged(ready, found.provenance)
            _label(entry, cases, alone=len(selection.entries) == 1)
            found.cases += cases
            found.allowed += [each for each in entry.job.allow if each not in found.allowed]
            for note in _notes(ready):
                noted.setdefault(note, []).append(entry.name)
    found.notes = [FROM_GOLDENS, *(f"{', '.join(names)}: {note}" for note, names in noted.items())]
    return found


def _notes(ready: _Ready) -> list[str]:
    allow = ready.parts.entry.job.allow
    return (
        ready.golden.notes
        + [f"allowed: {', '.join(allow)}"] * bool(allow)
        + [OLD_GOLDEN] * (ready.golden.version == 1)
    )


def _all_ready(entries: Sequence[Entry], store: Cache) -> list[_Ready]:
    """Every stale or damaged golden is reported at once, before any engine runs."""
    ready, refusals = [], []
    for entry in entries:
        try:
            with entry.blamed():
                golden, parts = golden_file.read(entry.golden), Parts.of(entry, store)
                ready.append(_Ready(parts, golden, staleness.fresh_clips(parts, golden)))
        except ParityError as error:
            refusals.append(str(error))
    if refusals:
        raise ParityError("\n".join(refusals))
    return ready


def _judged(ready: _Ready, provenance: dict[str, str]) -> list[Case]:
    file, golden, name = ready.parts.file, ready.golden, ready.parts.entry.name
    facts = dict(golden.facts)
    _ = file and file.path  # here, so that the two threads below do not both convert
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(lambda: (file_hashes.fingerprint(file), file and file.digest))
        try:
            cases = _run_engine(ready, facts, provenance)
        except (EngineCrash, ParityError) as error:
            if isinstance(error, ParityError) and not _file_problems(ready, hashing.result()[0]):
                raise
            cases = [crashed("loading the model", error)]
        fingerprint, digest = hashing.result()
    cases[0].problems += _file_problems(ready, fingerprint)
    cases[0].facts = facts | cases[0].facts
    hashes = {"checkpoint": golden.checkpoint} | ({file.format.kind.lower(): digest} if file else {})
    hashes |= {clip.name: clip.digest for clip in ready.clips}
    provenance |= {f"{name}: {what} sha256": str(value) for what, value in hashes.items()}
    provenance[f"{name}: frozen with"] = ", ".join(map(" ".join, golden.versions.items()))
    return cases


def _run_engine(ready: _Ready, facts: dict[str, str], provenance: dict[str, str]) -> list[Case]:
    parts, golden, job = ready.parts, ready.golden, ready.parts.entry.job
    windows = {
        window.digest: taps
        for clip, frozen in zip(ready.clips, golden.inputs, strict=True)
        for window, taps in zip(clip.windows(job.architecture), frozen.windows, strict=True)
    }
    with parts.engine.started(task_of(parts.reference, parts.file)) as engine:
        precision, why = allowed(job["precision"], engine.info.declared, golden.allowed, frozen=True)
        facts |= engine_facts(engine.info, engine.task, precision, why)
        provenance |= engine.info.versions
        judge = GoldenJudge(job.architecture.taps, windows, precision, golden.own_precision, golden.version)
        return Session(engine, judge, job.command_line).check(ready.clips)


def _file_problems(ready: _Ready, found: Fingerprint) -> list[Problem]:
    frozen, parts = ready.golden.fingerprint, ready.parts
    changed = file_hashes.changed(frozen, found)
    if changed and parts.converts:
        # The converter may write other bytes here, and the checkpoint is at hand to say whether they are right.
        changed = file_problems(parts.reference, parts.file)
    return file_hashes.retyped(frozen, found) + changed


def _label(entry: Entry, cases: list[Case], alone: bool) -> None:
    folder = entry.file.parent
    for case in cases:
        case.name = entry.name if len(cases) == 1 else f"{entry.name}: {case.name}"
        case.minor = case.minor or (case.passed and not alone)
        if case.command and folder != Path():
            case.command = f"cd {shlex.quote(str(folder))} && {case.command}"
        if case.first_bad and entry.job.allow:
            case.notes.append(
                "if the engine no longer has a departure that is allowed, take it out and freeze again"
            )
        if case.first_bad and case.command:
            case.notes.append(f"to search for the cause, replay against the checkpoint: {case.command}")
