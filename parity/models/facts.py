"""What a report says of the reference and of the file under test."""

from dumps import loaders
from dumps.loaders import audit
from parity.cache import library_versions
from parity.models.file import ModelFile
from parity.models.reference import Reference
from parity.verdict.result import Problem

SEEDED = "these are seeded random weights in the published layout, not the published weights"


def model_facts(reference: Reference, file: ModelFile | None = None) -> dict[str, str]:
    facts = {"model": f"{reference.architecture.name}, {reference.checkpoint.label}"}
    if file and (found := reference.verify(file)).checked:
        types = " and ".join(sorted(file.encoder_types - {"f32"})) or "f32"
        wrong = len(found.problems)
        outcome = f"{wrong} {'mismatch' if wrong == 1 else 'mismatches'} with" if wrong else "all match"
        origin = f"{file.label}, " if file.label else ""
        facts["weights"] = f"{origin}{types}; {found.checked} tensors, {outcome} the checkpoint"
    return facts


def model_notes(reference: Reference, file: ModelFile | None = None) -> list[str]:
    checkpoint, problems = reference.checkpoint, file_problems(reference, file)
    notes = (
        [SEEDED] * checkpoint.seeded + checkpoint.notes + list(reference.verify(file).notes if file else ())
    )
    if file and file.label and problems:
        origin = file.format.origin(file.path)
        if origin.digest not in (None, checkpoint.digest()):
            notes.append(
                f"{file.label} was converted from another checkpoint, {origin.source}; name it with --model"
            )
    if file and (trusted := reference.verify(file).trusted):
        notes.append(f"taken on trust, since the checkpoint does not settle them: {', '.join(trusted)}")
    if unread := loaders.trusted(checkpoint) + (audit.trusted(checkpoint) if file else []):
        notes.append(f"taken on trust, with no loader of upstream's to check it: {'; '.join(unread)}")
    return notes


def file_problems(reference: Reference, file: ModelFile | None) -> list[Problem]:
    """What the file holds that the checkpoint does not."""
    return [Problem(each.name, each.message) for each in reference.verify(file).problems] if file else []


def model_provenance(reference: Reference, file: ModelFile | None) -> dict[str, str]:
    hashes = {"checkpoint sha256": reference.checkpoint.digest()}
    if commit := reference.checkpoint.commit:
        hashes["checkpoint commit"] = commit
    if file:
        hashes[f"{file.format.kind.lower()} sha256"] = file.digest
    return hashes | library_versions()
