"""Every program that we start: in a process group of its own, bounded in time, and ended with all that it started."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Self

from parity.errors import LESS_MEMORY, EngineCrash, ParityError

_GRACE = 2.0  # seconds between SIGTERM and SIGKILL
_TAIL = 4096  # bytes of output that a message draws on
_NO_MEMORY = re.compile(
    rb"MemoryError|bad_alloc|[Oo]ut of memory|(Cannot|can't|failed to) allocate|insufficient memory"
)
_NO_ROOM = re.compile(rb"No space left on device|Disk quota exceeded|File too large")
_LEAST_ROOM = 1 << 16  # with fewer bytes free, a program may not even have been able to complain


class Process:
    """A running program. Its output goes to a file, so nothing that it leaves behind can hold us up.

    With `piped`, stdin and stdout are pipes and the log is stderr alone. `environment` adds to ours.
    """

    def __init__(
        self,
        words: Sequence[str],
        cwd: Path | None = None,
        environment: Mapping[str, str] | None = None,
        piped: bool = False,
    ) -> None:
        self._overdue: float | None = None
        with contextlib.ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile())
            try:
                self._popen = subprocess.Popen(
                    words,
                    cwd=cwd,
                    env={**os.environ, **(environment or {})},
                    stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                    stdout=subprocess.PIPE if piped else self._log,
                    stderr=self._log,
                    process_group=0,
                )
            except OSError as error:
                raise ParityError(f"cannot start {words[0]}: {error.strerror}.\nCheck its path.") from error
            stack.callback(self._release)
            # Should we die with no chance to clean up, this shell's input ends, and it ends the group.
            keeper = subprocess.Popen(
                ["/bin/sh", "-c", f"read line; kill -s KILL -- -{self._popen.pid}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
            stack.enter_context(keeper)
            stack.callback(keeper.kill)
            stack.callback(self.stop)
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def pipes(self) -> tuple[IO[bytes], IO[bytes]]:
        """To it, and from it."""
        assert self._popen.stdin and self._popen.stdout
        return self._popen.stdin, self._popen.stdout

    @property
    def status(self) -> int | None:
        """None while it runs."""
        return self._popen.poll()

    def output(self, last: int | None = None) -> bytes:
        """What it has printed, or the `last` bytes of that."""
        size = os.fstat(self._log.fileno()).st_size
        start = 0 if last is None else max(0, size - last)
        return os.pread(self._log.fileno(), size - start, start)

    @contextlib.contextmanager
    def within(self, seconds: float | None) -> Iterator[None]:
        """It is stopped if this block takes longer, and `failure` then says so."""
        timer = threading.Timer(min(seconds or threading.TIMEOUT_MAX, 1e9), self.time_out, [seconds])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def time_out(self, seconds: float) -> None:
        self._overdue = seconds
        self.stop()

    def wait(self) -> int:
        return self._popen.wait()

    def finish(self, timeout: float | None) -> None:
        """Wait for it, and raise its `failure` unless it succeeds in time."""
        with self.within(timeout):
            status = self.wait()
        if status or self._overdue:
            raise self.failure()

    def failure(self) -> Exception:
        """Running out of memory or of disk says nothing of parity. Any other bad end is the engine's failure."""
        status, log = self.wait(), self.output(_TAIL)
        # Python's heading, on a line of ours, would read as our own crash.
        lines = (
            log.decode(errors="replace")
            .replace("Traceback (most recent call last):", "")
            .strip()
            .splitlines()
        )
        last_lines = " | ".join(filter(None, lines[-3:]))[-600:]
        if self._overdue:
            said = f"its last output was: {last_lines}" if last_lines else "it printed nothing"
            return EngineCrash(f"did not finish in {self._overdue:g} s (--timeout), and was stopped; {said}")
        ending = (
            f"was killed by {signal.strsignal(-status)} (signal {-status})"
            if status < 0
            else f"exited with {status}"
        ) + (last_lines and f": {last_lines}")
        # The system ends a process that takes too much with SIGKILL, which a shell reports as 137.
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL) or _NO_MEMORY.search(log):
            return ParityError(f"the engine {ending}; it seems to have run out of memory.\n{LESS_MEMORY}")
        return crash(ending, status in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ) or bool(_NO_ROOM.search(log)))

    def stop(self) -> None:
        """End the whole group. SIGTERM comes first, which a wrapper such as `docker run` passes on."""
        try:
            self._signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(_GRACE)
        finally:
            self._signal(signal.SIGKILL)

    def close(self) -> None:
        self._resources.close()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._popen.pid, number)

    def _release(self) -> None:
        self._popen.kill()
        self._popen.wait()
        for pipe in filter(None, (self._popen.stdin, self._popen.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()


def run_program(
    words: Sequence[str],
    timeout: float | None,
    cwd: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> None:
    """Run an engine to its end. A bad end or a hang raises `Process.failure`."""
    with Process(words, cwd, environment) as process:
        process.finish(timeout)


def crash(what: str, no_room: bool = False) -> Exception:
    """What the engine did, as its failure; unless it had no room to write."""
    folder = tempfile.gettempdir()
    if no_room or shutil.disk_usage(folder).free < _LEAST_ROOM:
        return ParityError(
            f"the engine {what}; it seems to have had no room to write.\nFree some space in {folder}, or set TMPDIR."
        )
    return EngineCrash(what)
