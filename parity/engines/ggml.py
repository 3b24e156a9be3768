"""Our own engine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dumps import Dump
from parity.engines import Engine, EngineInfo
from parity.engines.child import Child
from parity.errors import ParityError

if TYPE_CHECKING:
    from dumps.format import Array
    from parity.jobs.job import Job
    from parity.models.model import Model


def all_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def refusals() -> Iterator[Any]:
    """The `native` package, with its errors turned into ours."""
    import native

    try:
        yield native
    except native.EngineError as error:
        raise ParityError(str(error)) from None


class _Host:
    def __init__(self, path: Path, arch: str, settings: dict[str, Any]) -> None:
        with refusals() as native:
            self._encoder = encoder = native.load(path, **settings)
        if encoder.arch != arch:
            raise ParityError(f"{path} holds {encoder.arch}, not {arch}.\nPass --arch {encoder.arch}.")
        self._on_cpu = on_cpu = encoder.device.lower().startswith("cpu")
        self._info = EngineInfo(
            "native",
            encoder.device,
            encoder.precision,
            {"kernels": f"{encoder.kernels}, {'flash' if encoder.flash else 'manual'} attention"},
            {"ggml": native.ggml_version()},
            complete=True,
            batches=True,
            selects_taps=True,
            threads=settings["threads"] or all_cores(),
            exact=on_cpu,
            exact_batches=on_cpu and not encoder.flash,
        )

    def info(self) -> EngineInfo:
        return self._info

    def run(self, sources: list[Array], tapped: bool, options: dict[str, Any]) -> list[dict[str, Array]]:
        kind = "tokens" if sources[0].dtype.kind == "i" else "samples"
        with refusals():
            return list(
                self._encoder.run_batch(
                    **{kind: sources}, taps=self._encoder.taps if tapped else None, **options
                )
            )

    def notes(self) -> list[str]:
        if self._on_cpu:
            return []
        left = self._encoder.cpu_fallbacks
        names = ", ".join(f"{name} x{count}" for name, count in left.items())
        return [f"{sum(left.values())} operations left on the CPU" + (f": {names}" if names else "")]


class Native(Engine):
    def __init__(self, job: Job, model: Model) -> None:
        settings = {"device": job.device, "threads": job.threads, "flash": job.flash, "kernels": job.kernels}
        self._options = asdict(job.options)
        self._child = Child(_Host, model.gguf, job.arch, settings)
        self.info = self._child.call("info")

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[Dump]:
        return [Dump(taps) for taps in self._child.call("run", list(sources), tapped, self._options)]

    def notes(self) -> list[str]:
        return list(self._child.call("notes"))

    def close(self) -> None:
        self._child.close()
