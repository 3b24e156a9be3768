"""`parity gate`: from cases and their goldens to a judgement. With a model file, no reference is imported."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from convert.formats.stored import Fingerprint
from parity.cache import Cache, library_versions
from parity.errors import Bug, EngineCrash, ParityError
from parity.gates import file_hashes, staleness, texts
from parity.gates import golden as golden_file
from parity.gates.config import Entry, Selection
from parity.gates.golden import Golden
from parity.gates.golden_judge import GoldenJudge
from parity.gates.parts import Parts
from parity.gates.staleness import Pair
from parity.models.facts import file_problems
from parity.refusals import as_parity_error
from parity.runs.live import engine_facts, task_of
from parity.runs.session import Session
from parity.verdict.align import some
from parity.verdict.precision import allowed
from parity.verdict.result import Case, Judgement, Problem, crashed

FROM_GOLDENS = "judged against goldens: errors are accumulated and estimated, and no cause is searched for"
OLD_GOLDEN = (
    "warning: the golden is of version 1, which holds nothing of each block's own work, so it may miss a skipped "
    "block; run parity freeze"
)


def gate(selection: Selection) -> Judgement:
    """A case that cannot be judged is inconclusive, and hides no other. If none can be, that is an error."""
    facts, versions = {"gate": str(selection.file)}, dict(library_versions())
    found = Judgement([], facts, [], versions, selection.command, from_goldens=True)
    noted: dict[str, list[str]] = {}
    refusals = []
    for entry in selection.entries:
        started = time.monotonic()
        try:
            with Cache() as store, as_parity_error():
                cases, notes = _gated(entry, store, found.provenance)
        except ParityError as error:
            if isinstance(error, Bug):
                raise
            refusals.append(f"{entry.file}, case {entry.name!r}: {error}")
            cases, notes = [_unjudged(entry.name, error)], []
        cases[0].seconds += max(time.monotonic() - started - sum(case.seconds for case in cases), 0)
        _label(entry, cases, alone=len(selection.entries) == 1)
        found.cases += cases
        found.allowed += [each for each in entry.job.allow if each not in found.allowed]
        for note in notes:
            noted.setdefault(note, []).append(entry.name)
    if len(refusals) == len(selection.entries):
        raise ParityError("\n".join(refusals))
    found.notes = [FROM_GOLDENS, *(f"{', '.join(names)}: {note}" for note, names in noted.items())]
    found.notes += map(unused_golden, selection.unused)
    return found


def unused_golden(path: Path) -> str:
    return f"warning: no case uses {path}; delete it, unless its case went by mistake"


def _unjudged(name: str, why: ParityError) -> Case:
    return Case(name, doubt=" ".join(str(why).split()))


def _gated(entry: Entry, store: Cache, provenance: dict[str, str]) -> tuple[list[Case], list[str]]:
    golden, parts = golden_file.read(entry.golden), Parts.of(entry, store)
    staleness.require_fresh(parts, golden)
    pairs, new = staleness.paired(parts, golden, staleness.clips_of(parts, golden))
    if not pairs:
        raise staleness.not_frozen(new)
    cases = _judged(parts, golden, pairs, provenance)
    texts.check(parts, golden, pairs, cases)
    cases += [_unjudged(clip.name, staleness.not_frozen([clip])) for clip in new]
    notes = golden.notes + [f"allowed: {', '.join(entry.job.allow)}"] * bool(entry.job.allow)
    if entry.accept:
        notes.append(entry.accept.note(golden.deviating))
    if not new and (gone := staleness.unused_inputs(golden, pairs)):
        notes.append(f"warning: frozen, but no longer in the case: {some(gone)}")
    return cases, notes + [OLD_GOLDEN] * (golden.version == 1)


def _judged(parts: Parts, golden: Golden, pairs: Sequence[Pair], provenance: dict[str, str]) -> list[Case]:
    file, name, facts = parts.file, parts.entry.name, dict(golden.facts)
    _ = file and file.path  # here, so that the two threads below do not both convert
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(lambda: (file_hashes.fingerprint(file), file and file.digest))
        try:
            cases = run_engine(parts, golden, pairs, facts, provenance)
        except (EngineCrash, ParityError) as error:
            if isinstance(error, ParityError) and not _file_problems(parts, golden, hashing.result()[0]):
                raise
            cases = [crashed("loading the model", error)]
        fingerprint, digest = hashing.result()
    cases[0].problems += _file_problems(parts, golden, fingerprint)
    cases[0].facts = facts | cases[0].facts
    hashes = {"checkpoint": golden.checkpoint} | ({file.format.kind.lower(): digest} if file else {})
    hashes |= {clip.name: clip.digest for clip, _ in pairs}
    provenance |= {f"{name}: {what} sha256": str(value) for what, value in hashes.items()}
    provenance[f"{name}: frozen with"] = ", ".join(map(" ".join, golden.versions.items()))
    return cases


def run_engine(
    parts: Parts, golden: Golden, pairs: Sequence[Pair], facts: dict[str, str], provenance: dict[str, str]
) -> list[Case]:
    """The engine's taps against the golden. What the engine says of itself goes into the last two."""
    job = parts.entry.job
    windows = {
        window.digest: taps
        for clip, frozen in pairs
        for window, taps in zip(clip.windows(job.architecture), frozen.windows, strict=True)
    }
    f16_sums = all(frozen.has_f16_sums for _, frozen in pairs)
    with parts.engine.started(task_of(parts.reference, parts.file, f16_sums)) as engine:
        precision, why = allowed(
            golden.origin["precision"], engine.info.declared, golden.allowed, frozen=True
        )
        facts |= engine_facts(engine.info, engine.task, precision, why)
        provenance |= engine.info.versions
        tables = {
            window.digest: frozen.taps or job.architecture.taps
            for clip, frozen in pairs
            for window in clip.windows(job.architecture)
        }
        judge = GoldenJudge(tables, windows, precision, golden.own_precision, golden.version)
        return Session(engine, judge, job.command_line).check([clip for clip, _ in pairs])


def _file_problems(parts: Parts, golden: Golden, found: Fingerprint) -> list[Problem]:
    changed = file_hashes.changed(golden.fingerprint, found)
    if changed and parts.converts:
        # The converter may write other bytes here, and the checkpoint is at hand to say whether they are right.
        changed = file_problems(parts.reference, parts.file)
    return file_hashes.retyped(golden.fingerprint, found) + changed


def _label(entry: Entry, cases: list[Case], alone: bool) -> None:
    for case in cases:
        case.name = entry.name if len(cases) == 1 else f"{entry.name}: {case.name}"
        case.minor = case.minor or (case.passed and not alone) or case.unjudged
        case.command = None if case.unjudged else entry.command_line(case.command)
        if case.first_bad and entry.job.allow:
            case.advice.append(
                "if the engine no longer has a departure that is allowed, take it out and freeze again"
            )
        if case.first_bad and entry.accept:
            case.advice.append(
                f"from {entry.accept.tap} on, the engine is held to its own frozen output; "
                "if it was meant to change there, run parity freeze --accept-changes"
            )
