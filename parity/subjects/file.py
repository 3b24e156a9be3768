"""The file under test: one that the user gave, or one that was converted for the run."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from convert.formats.base import Format
from convert.formats.gguf_reader import split_parts
from convert.system.files import file_digest


@dataclass(frozen=True)
class ModelFile:
    format: Format
    path: Path
    label: str | None = None  # as the user named it; None if it is our own conversion

    @cached_property
    def digest(self) -> str:
        files = self.format.parts(self.path).values() or [self.path]
        digests = sorted(
            file_digest(part) for file in files for part in split_parts(file) if part == file or part.exists()
        )
        return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()

    @cached_property
    def encoder_types(self) -> Counter[str]:
        return self.format.encoder_types(self.path)


def weight_types(file: ModelFile | None) -> Counter[str]:
    return file.encoder_types if file else Counter()
