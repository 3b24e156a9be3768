"""A runtime that is timed. Each lives in a process of its own, and starts from the same features."""

import contextlib
import importlib.metadata
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dumps.format import Array
from parity.cache import Cache
from parity.engines.child import Child
from parity.errors import ParityError
from parity.studies.bench.export import require
from parity.studies.bench.work import Work


def memory(field: str) -> int | None:
    with contextlib.suppress(OSError):
        if match := re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    return None


class Peer:
    """Built in its own process, from the work and what `prepare` gives."""

    name: str
    package: str
    _setting: str | None = None  # if it is not the one that was asked for
    _baseline: int | None = None

    @classmethod
    def runs(cls, arch: str) -> bool:
        return True

    @classmethod
    def settings(cls, work: Work) -> Sequence[str]:
        """Those that might be its fastest at an error like ours. Each is timed."""
        return ["f32"]

    @classmethod
    def prepare(cls, work: Work, store: Cache) -> tuple[Any, ...]:
        """A ParityError says why it cannot do this work."""
        if not cls.runs(arch := work.reference.architecture.name):
            raise ParityError(f"it does not run {arch}")
        if not work.on_cpu:
            raise ParityError("it is timed on the CPU only")
        require(cls.package)
        return ()

    @classmethod
    def result(cls, work: Work, running: Child) -> Array | None:
        """Its output, if it shows one. This also warms it up."""
        output: Array | None = running.call("output")
        return output

    def output(self) -> Array | None:
        """Run once, and give the first utterance's output."""
        raise NotImplementedError

    def time(self) -> float:
        started = time.perf_counter()
        self.output()
        return time.perf_counter() - started

    def version(self) -> str:
        return importlib.metadata.version(self.package)

    def setting(self) -> str | None:
        return self._setting

    def count_memory_from_here(self) -> None:
        self._baseline = memory("VmRSS")

    def peak_bytes(self) -> int | None:
        """The most that the process has held, beyond what its imports took."""
        peak = memory("VmHWM")
        return peak - self._baseline if peak and self._baseline else None


def first_of(output: Array, batch: int) -> Array:
    """Some models give a batch axis, and some join the utterances' rows."""
    return np.asarray(output.reshape(batch, -1, output.shape[-1])[0])
