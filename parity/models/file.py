"""The file under test: one that the user gave, or one that is converted for the run."""

from __future__ import annotations

import hashlib
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import convert
from convert.formats.base import Format
from convert.formats.gguf_reader import split_parts
from convert.system.files import file_digest
from parity import cache

if TYPE_CHECKING:
    from parity.models.reference import Reference

_DIGESTS = "sha256"


class ModelFile:
    label: str | None  # as the user named it; None if it is our own conversion

    def __init__(self, format: Format, path: Path, label: str | None = None) -> None:
        self.format, self._path, self.label = format, path, label or str(path)

    @property
    def path(self) -> Path:
        return self._path

    @cached_property
    def digest(self) -> str:
        files = self.format.parts(self.path).values() or [self.path]
        digests = sorted(
            file_digest(part) for file in files for part in split_parts(file) if part == file or part.exists()
        )
        return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()

    @cached_property
    def encoder_types(self) -> set[str]:
        return self.format.encoder_types(self.path)


class ConvertedFile(ModelFile):
    """The reference's checkpoint, converted when first used and kept in the cache."""

    def __init__(self, format: Format, reference: Reference, type: str, store: cache.Cache) -> None:
        self.format, self.label = format, None
        self._reference, self._type, self._store = reference, type, store

    @cached_property
    def path(self) -> Path:
        arch, checkpoint = self._reference.architecture.name, self._reference.checkpoint
        name = f"model{self.format.suffix}"

        def fill(folder: Path) -> None:
            convert.convert(arch, checkpoint, folder / name, type=self._type, format=self.format.name)
            (folder / _DIGESTS).write_bytes(_digests(folder))

        def sound(folder: Path) -> bool:
            return (folder / _DIGESTS).is_file() and (folder / _DIGESTS).read_bytes() == _digests(folder)

        key = cache.key(
            ("convert",), self._reference.identity(), checkpoint.label, self.format.name, self._type
        )
        return self._store.folder(key, fill, sound) / name


def weight_types(file: ModelFile | None) -> set[str]:
    return file.encoder_types if file else set()


def _digests(folder: Path) -> bytes:
    files = sorted(file for file in folder.iterdir() if file.is_file() and file.name != _DIGESTS)
    return "".join(f"{file_digest(file)}  {file.name}\n" for file in files).encode()
