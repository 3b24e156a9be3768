"""The objects of one case."""

from dataclasses import dataclass

from parity.cache import Cache
from parity.engines.base import Engine
from parity.gates.config import Entry
from parity.subjects.file import ModelFile
from parity.subjects.reference import Reference


@dataclass(frozen=True)
class PreparedCase:
    entry: Entry
    reference: Reference
    file: ModelFile | None
    engine: Engine


def prepare(entry: Entry, store: Cache) -> PreparedCase:
    job, reference = entry.job, entry.job.reference()
    file = job.prepare_file(reference, store) if job.has_file else None
    return PreparedCase(entry, reference, file, job.engine())
