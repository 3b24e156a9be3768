"""The checkpoint that a file says it was converted from."""

import contextlib
import os
from pathlib import Path

from convert import ConvertError, seeded
from convert.checkpoint import Checkpoint
from convert.sources import local_path, open_from
from parity.errors import ParityError
from parity.subjects.file import ModelFile


def open_recorded(file: ModelFile, arch: str, base: str | None, folder: Path) -> Checkpoint:
    """A file that records no source is taken to hold the published model."""
    origin, holds = file.format.origin(file.path), file.format.architecture(file.path)
    source = origin.source if holds == arch else None
    if not source or source in seeded.SIZES or "/" in source:
        found = open_from(folder, arch, source or None, base)
        if origin.commit and found.commit not in (None, origin.commit) and "@" not in found.label:
            return open_from(folder, arch, f"{found.label}@{origin.commit}", base)  # the hub has moved on
        return found

    # A local source is recorded by its name alone. Of the places where it may be, its hash picks one.
    beside = os.path.relpath(file.path.parent / source, folder)
    namesake: Checkpoint | ConvertError | None = None
    for place in filter(lambda place: local_path(folder, place), dict.fromkeys([source, beside])):
        try:
            found = open_from(folder, arch, place, base)
        except ConvertError as error:
            namesake = namesake or error
            continue
        if found.digest() == origin.digest:
            return found
        namesake = namesake if isinstance(namesake, Checkpoint) else found
    if isinstance(namesake, Checkpoint):
        namesake.note(f"{namesake.label} has changed since {file.label} was converted from it")
        return namesake
    with contextlib.suppress(ConvertError):
        if (published := open_from(folder, arch, None, base)).digest() == origin.digest:
            return published
    why = f"cannot be opened here: {namesake}" if namesake else "is neither here nor beside it."
    raise ParityError(
        f"{file.label} was converted from {source:.200}, which {why}\nName that checkpoint with --model."
    )
