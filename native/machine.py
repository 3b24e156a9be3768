"""What this machine offers: ggml's devices, and processor cores."""

import os
import subprocess
import sys
from typing import NamedTuple

from native import _engine
from native.errors import EngineError

_MOST_THREADS = 512  # ggml's limit


class Device(NamedTuple):
    """A device that ggml can run on. `name` and `kind` are both accepted by `load`."""

    name: str
    kind: str
    description: str
    free_bytes: int
    total_bytes: int


def devices() -> list[Device]:
    """Every device in ggml's registry."""
    return [Device(*fields) for fields in _engine.devices()]


def ggml_version() -> str:
    """The version of the ggml library that is loaded."""
    return _engine.ggml_version()


def thread_count(threads: int | None) -> int:
    """`threads`, or every core that this process may use; on Apple silicon, the fast ones."""
    if threads is None and sys.platform == "darwin":
        said = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True)
        threads = int(said.stdout) if said.stdout.strip().isdigit() else None
    if threads is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not isinstance(threads, int) or not 1 <= threads <= _MOST_THREADS:
        raise EngineError(f"threads must be from 1 to {_MOST_THREADS}, not {threads!r}.")
    return threads
