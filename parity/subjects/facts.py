"""What a report says of the reference and of the file under test."""

from collections.abc import Collection, Sequence

from dumps import loaders
from dumps.loaders import audit
from parity.cache import library_versions
from parity.subjects.file import ModelFile
from parity.subjects.reference import Reference
from parity.verdict.account import WEIGHTS
from parity.verdict.result import Case, Problem

SEEDED = "these are seeded random weights in the published layout, not the published weights"


def model_facts(reference: Reference, file: ModelFile | None = None) -> dict[str, str]:
    facts = {"model": f"{reference.architecture.name}, {reference.checkpoint.label}"}
    if file and (found := reference.verify(file)).checked:
        types = " and ".join(sorted({*found.types.values(), *file.encoder_types} - {"f32"})) or "f32"
        wrong = len(found.problems)
        outcome = f"{wrong} {'mismatch' if wrong == 1 else 'mismatches'} with" if wrong else "all match"
        origin = f"{file.label}, " if file.label else ""
        facts["weights"] = f"{origin}{types}; {found.checked} tensors, {outcome} the checkpoint"
    return facts


def model_notes(reference: Reference, file: ModelFile | None = None) -> list[str]:
    checkpoint, problems = reference.checkpoint, file_problems(reference, file)
    notes = [SEEDED, *checkpoint.notes] if checkpoint.seeded else list(checkpoint.notes)
    notes += reference.verify(file).notes if file else ()
    if file and file.label and problems:
        origin = file.format.origin(file.path)
        if origin.digest not in (None, checkpoint.digest()):
            notes.append(
                f"{file.label} was converted from another checkpoint, {origin.source}; name it with --model"
            )
        elif fix := if_a_fine_tune(reference, file):
            notes.append(f"{file.label} records no source, so it was held against {checkpoint.label}; {fix}")
    if file and (trusted := reference.verify(file).trusted):
        notes.append(f"taken on trust, since the checkpoint does not settle them: {', '.join(trusted)}")
    if unread := loaders.trusted(checkpoint) + (audit.trusted(checkpoint) if file else []):
        notes.append(f"taken on trust, with no loader of upstream's to check it: {'; '.join(unread)}")
    return notes


def if_a_fine_tune(reference: Reference, file: ModelFile) -> str | None:
    """What to do, where neither the user nor the file has named the checkpoint."""
    guessed = reference.source is None and not file.format.origin(file.path).source
    return "if it is a fine-tune, name its checkpoint with --model" if guessed else None


def file_problems(reference: Reference, file: ModelFile | None) -> list[Problem]:
    """What the file holds that the checkpoint does not."""
    return [Problem(each.name, each.message) for each in reference.verify(file).problems] if file else []


def unverified(reference: Reference, file: ModelFile | None, leave_out: Collection[str] = ()) -> str | None:
    """Why the file's weights are not shown to be the checkpoint's, though none is shown to be wrong."""
    if not file or WEIGHTS in leave_out or not (names := reference.verify(file).unverified):
        return None
    return (
        f"{len(names)} of the checkpoint's tensors, such as {names[0]}, are in {file.label} under no name or form that "
        "can be checked. To judge it by its taps alone, pass --leave-out weights."
    )


def enter_weights(
    cases: Sequence[Case], file: ModelFile | None, problems: list[Problem], evidence: str, unless: str | None
) -> None:
    told = set[str]()
    for case in cases:  # what a graph shows of its weights is told once, and not where the file has told it
        again = [each for each in case.weight_faults if problems or str(each) in told]
        case.problems = [each for each in case.problems if each not in again]
        told.update(map(str, case.weight_faults))
    cases[0].problems += problems  # where readers of the JSON report look for them
    for case in cases:
        case.account.enter(WEIGHTS, evidence if file else "with no file, they show in the taps", unless)


def model_provenance(reference: Reference, file: ModelFile | None) -> dict[str, str]:
    hashes = {"checkpoint sha256": reference.checkpoint.digest()}
    if commit := reference.checkpoint.commit:
        hashes["checkpoint commit"] = commit
    if file:
        hashes[f"{file.format.kind.lower()} sha256"] = file.digest
    return hashes | library_versions()
