"""`parity gate`: from cases and their goldens to a judgement. With a model file, no reference is imported."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from convert.formats.stored import Fingerprint
from parity.cache import Cache, library_versions
from parity.errors import Bug, EngineCrash, ParityError
from parity.gates import file_hashes, staleness, texts
from parity.gates import golden as golden_file
from parity.gates.config import Entry, Selection
from parity.gates.golden import Golden
from parity.gates.prepared import PreparedCase
from parity.gates.trial import Trial
from parity.refusals import as_parity_error
from parity.subjects.facts import enter_weights, file_problems
from parity.verdict.align import some
from parity.verdict.result import Case, Judgement, Problem, crashed, unjudged

Facts = dict[str, str]
FROM_GOLDENS = "judged against goldens: errors are accumulated and estimated, and no cause is searched for"
_UNHASHED = "the golden is of an earlier version, with no hashes of ONNX weights. Run parity freeze."


def gate(selection: Selection) -> Judgement:
    """A case that cannot be judged is inconclusive, and hides no other. If none can be, that is an error."""
    facts, versions = {"gate": str(selection.file)}, dict(library_versions())
    found = Judgement(
        [], facts, [], versions, selection.command, detailed=selection.detailed, from_goldens=True
    )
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
            cases, notes = [unjudged(entry.name, error)], []
        cases[0].seconds += max(time.monotonic() - started - sum(case.seconds for case in cases), 0)
        label(entry, cases, alone=len(selection.entries) == 1)
        found.cases += cases
        found.allowed += [each for each in entry.job.allow if each not in found.allowed]
        found.left_out += [each for each in entry.job.left_out if each not in found.left_out]
        found.accepted += [f"{entry.name} from {entry.accept.tap} on"] if entry.accept else []
        for note in notes:
            noted.setdefault(note, []).append(entry.name)
    if len(refusals) == len(selection.entries):
        raise ParityError("\n".join(refusals))
    found.notes = [FROM_GOLDENS, *(f"{', '.join(names)}: {note}" for note, names in noted.items())]
    found.notes += map(unused_golden, selection.unused)
    return found


def unused_golden(path: Path) -> str:
    return f"warning: no case uses {path}; delete it, unless its case went by mistake"


def _gated(entry: Entry, store: Cache, provenance: Facts) -> tuple[list[Case], list[str]]:
    prepared = staleness.fresh(entry, golden := golden_file.read(entry.golden), store)
    pairs, new = staleness.paired(prepared, golden, staleness.clips_of(prepared, golden))
    if not pairs:
        raise staleness.not_frozen(new)
    cases = judged(Trial(prepared, golden, pairs), provenance)
    cases += [unjudged(clip.name, staleness.not_frozen([clip])) for clip in new]
    notes = golden.notes + ([f"allowed: {', '.join(entry.job.allow)}"] if entry.job.allow else [])
    if entry.accept:
        notes.append(entry.accept.note(golden.deviating))
    if not new and (gone := staleness.unused_inputs(golden, pairs)):
        notes.append(f"frozen, but no longer in the case: {some(gone)}")
    return cases, notes


def judged(trial: Trial, provenance: Facts) -> list[Case]:
    """The engine, the file and the transcripts."""
    prepared, golden = trial.prepared, trial.golden
    file, name, facts = prepared.file, prepared.entry.name, dict(golden.facts)
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(lambda: (file_hashes.fingerprint(file), file and file.digest))
        # The converter may have rounded otherwise here, and then no graph gives the golden's values.
        trial.proves |= prepared.entry.converts and bool(
            file_hashes.changed(golden.fingerprint, hashing.result()[0])
        )
        try:
            cases = trial.cases(facts, provenance)
        except (EngineCrash, ParityError) as error:
            wrong_file, _ = _file_problems(prepared, golden, hashing.result()[0])
            if isinstance(error, ParityError) and not wrong_file:
                raise
            cases = [crashed("loading the model", error)]
        fingerprint, digest = hashing.result()
    problems, unless = _file_problems(prepared, golden, fingerprint)
    enter_weights(cases, file, problems, "each has the hash that was frozen", unless)
    for case in (each for each in cases if each.failed and problems and not prepared.entry.converts):
        case.lead = (
            f"the model file has changed since it was frozen, in {some([each.name for each in problems], 3)}. "
            "If that is meant, run parity freeze"
        )
    if facts.get("device") == "unknown" and (devices := {each for case in cases for each in case.devices}):
        facts["device"] = " and ".join(sorted(devices))
    cases[0].facts = facts | cases[0].facts
    hashes = {"checkpoint": golden.checkpoint} | ({file.format.kind.lower(): digest} if file else {})
    hashes |= {clip.name: clip.digest for clip, _ in trial.pairs}
    provenance |= {f"{name}: {what} sha256": str(value) for what, value in hashes.items()}
    provenance[f"{name}: frozen with"] = ", ".join(map(" ".join, golden.versions.items()))
    return cases + texts.checked(prepared, golden, trial.pairs)


def _file_problems(
    prepared: PreparedCase, golden: Golden, found: Fingerprint
) -> tuple[list[Problem], str | None]:
    """And why the weights are not shown to be right even so, if they are not."""
    found, whole = file_hashes.as_frozen(found, golden)
    changed = file_hashes.changed(golden.fingerprint, found)
    if (changed or not whole) and prepared.entry.converts:
        # The converter may write other bytes here, and the checkpoint is at hand to say whether they are right.
        changed, whole = file_problems(prepared.reference, prepared.file), True
    return file_hashes.retyped(golden.fingerprint, found) + changed, None if whole else _UNHASHED


def label(entry: Entry, cases: list[Case], alone: bool) -> None:
    one = [case for case in cases if case.name != texts.NAME]
    for case in cases:
        case.name = entry.name if len(one) == 1 and case is one[0] else f"{entry.name}: {case.name}"
        case.minor = case.minor or (case.passed and not alone) or case.unjudged
        case.command = None if case.unjudged else entry.command_line(case.command)
        if case.first_bad and entry.job.allow:
            case.remedies.append(
                "if the engine no longer has a departure that is allowed, take it out and freeze again"
            )
        if case.first_bad and entry.accept:
            case.remedies.append(
                f"from {entry.accept.tap} on, the engine is held to its own frozen output; "
                "if it was meant to change there, run parity freeze --accept-changes"
            )
