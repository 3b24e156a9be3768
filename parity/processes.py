"""Every program that we start: in a process group of its own, bounded in time, and ended with all that it started."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Self

from parity.errors import LESS_MEMORY, EngineCrash, ParityError

_GRACE = 2.0  # seconds between SIGTERM and SIGKILL
_KEPT = 1 << 18  # bytes at each end of a program's output
# Its input ends when we close it, or die with no chance to. It then kills the group that it was told, and whatever has
# the mark. It starts before the program, since we may die at any moment.
_KEEPER = """read group && { read line; kill -s KILL -- -$group; }
for file in $(grep -ls "$1" /proc/[0-9]*/environ); do file=${file#/proc/}; kill -s KILL "${file%/*}"; done"""
_TAIL = 4096  # bytes of output that a message draws on
_NO_MEMORY = re.compile(
    rb"MemoryError|bad_alloc|[Oo]ut of memory|(Cannot|can't|failed to) allocate|insufficient memory"
)
_NO_ROOM = re.compile(rb"No space left on device|Disk quota exceeded|File too large")
_LEAST_ROOM = 1 << 16  # with fewer bytes free, a program may not even have been able to complain


class Process:
    """A running program. Only both ends of its output are kept, and nothing that it leaves behind can hold us up.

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
        # All that it starts inherits this mark, also what leaves its process group.
        mark, self._log = f"GGML_PARITY_STARTED_{uuid.uuid4().hex}", bytearray()
        with contextlib.ExitStack() as stack:
            quiet = subprocess.DEVNULL
            keeper = ["/bin/sh", "-c", _KEEPER, "sh", mark]
            self._keeper = stack.enter_context(
                subprocess.Popen(
                    keeper, bufsize=0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
                )
            )
            log, into_log = os.pipe()
            self._reader = threading.Thread(target=self._read, args=[log], daemon=True)
            self._reader.start()
            try:
                self._popen = subprocess.Popen(
                    words,
                    cwd=cwd,
                    env={**os.environ, **(environment or {}), mark: "1"},
                    stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                    stdout=subprocess.PIPE if piped else into_log,
                    stderr=into_log,
                    process_group=0,
                )
            except OSError as error:
                raise ParityError(f"cannot start {words[0]}: {error.strerror}.\nCheck its path.") from error
            finally:
                os.close(into_log)
            stack.callback(self._release)
            stack.callback(self.stop)
            assert self._keeper.stdin
            self._keeper.stdin.write(b"%d\n" % self._popen.pid)
            self._resources = stack.pop_all()

    def _read(self, log: int) -> None:
        with os.fdopen(log, "rb", buffering=0) as pipe:
            while data := pipe.read(_KEPT):
                self._log += data
                del self._log[_KEPT:-_KEPT]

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
        """What it has printed, or the `last` bytes of that. It is ended first."""
        self.stop()
        self._reader.join(_GRACE)
        return bytes(self._log[-last if last else 0 :])

    def has_printed(self, words: bytes) -> bool:
        return words in self._log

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
        text = log.decode(errors="replace").replace("Traceback (most recent call last):", "")
        lines = text.strip().splitlines()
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
        """End it, and all that it started. SIGTERM comes first, which a wrapper such as `docker run` passes on."""
        assert self._keeper.stdin
        try:
            with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                if self._keeper.returncode is None:
                    os.killpg(self._popen.pid, signal.SIGTERM)
                    self._popen.wait(_GRACE)
        finally:
            self._keeper.stdin.close()
            self._keeper.wait()

    def close(self) -> None:
        self._resources.close()

    def _release(self) -> None:
        self._popen.kill()
        self._popen.wait()
        for pipe in filter(None, (self._popen.stdin, self._popen.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()


def run_program(words: Sequence[str], timeout: float | None, cwd: Path | None = None) -> None:
    """Run an engine to its end. A bad end or a hang raises `Process.failure`."""
    with Process(words, cwd) as process:
        process.finish(timeout)


def libraries_of(program: Path) -> list[Path]:
    """Those that the system loads with it; none for a script, or where there is no ldd."""
    if not shutil.which("ldd"):
        return []
    listed = subprocess.run(["ldd", program.resolve()], capture_output=True, text=True, check=False).stdout
    return list(map(Path, re.findall(r"=> (/.*) \(0x", listed)))


def crash(what: str, no_room: bool = False) -> Exception:
    """What the engine did, as its failure; unless it had no room to write."""
    folder = tempfile.gettempdir()
    if no_room or shutil.disk_usage(folder).free < _LEAST_ROOM:
        return ParityError(
            f"the engine {what}; it seems to have had no room to write.\nFree some space in {folder}, or set TMPDIR."
        )
    return EngineCrash(what)
