"""The objects of one case."""

from dataclasses import dataclass

from parity.cache import Cache
from parity.engines.base import Engine
from parity.gates.config import Entry
from parity.models.file import ModelFile
from parity.models.reference import Reference


@dataclass(frozen=True)
class Parts:
    entry: Entry
    reference: Reference
    file: ModelFile | None
    engine: Engine

    @classmethod
    def of(cls, entry: Entry, store: Cache) -> "Parts":
        reference, engine = entry.job.reference(), entry.job.engine()
        return cls(entry, reference, entry.job.file(reference, store, engine.needs_file), engine)

    @property
    def converts(self) -> bool:
        """Whether the file under test is made from the checkpoint on every run."""
        return bool(self.file and not self.file.label)

    @property
    def opens_checkpoint(self) -> bool:
        """Whether a gate has the checkpoint at hand."""
        return self.converts or (self.reference.is_local and not self.entry.job.path)
