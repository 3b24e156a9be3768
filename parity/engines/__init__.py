"""The things that can be judged. Each turns inputs into dumps, and knows nothing of the verdict."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from dumps import Dump
    from dumps.format import Array
    from parity.jobs.job import Job
    from parity.models.model import Model

_ENGINES = {
    "native": ("ggml", "Native"),
    "transcribe-cpp": ("transcribe", "Transcribe"),
    "onnxruntime": ("onnx", "Onnx"),
    "command": ("external", "Command"),
    "dump": ("external", "Dumped"),
}


@dataclass
class EngineInfo:
    name: str
    device: str = "unknown"
    precision: str | None = None  # None: it declares nothing
    facts: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    complete: bool = False  # it gives every tap, so that an absent one is a failure
    batches: bool = False
    selects_taps: bool = False
    threads: int | None = None  # None: the count is not ours to choose
    exact: bool = False  # it promises the same bits for any thread count, taps and earlier calls
    exact_batches: bool = False


class Engine:
    info: EngineInfo

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[Dump]:
        """A dump per input; several go as one batch. Untapped, each needs only the output tap."""
        raise NotImplementedError

    def notes(self) -> list[str]:
        """What the report should say about the last run."""
        return []

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_engine(job: Job, model: Model) -> Engine:
    module, name = _ENGINES[job.engine_name]
    engine: Engine = getattr(importlib.import_module(f"{__name__}.{module}"), name)(job, model)
    return engine
