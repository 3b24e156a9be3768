"""Progress goes to the logger `parity`. The command shows it on stderr; stdout holds results alone."""

import contextlib
import logging
import math
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_LOGGER = logging.getLogger("parity")
QUIET_SECONDS = 2  # before a terminal shows a wait
LOG_SECONDS = 15  # between lines in a log


@dataclass
class _Wait:
    doing: str
    total: int | None
    done: int = 0
    started: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        now = time.monotonic()
        left = (now - self.started) * (self.total / self.done - 1) if self.total and self.done else math.inf
        count = f"{self.done} of {self.total}, " if self.total else ""
        estimate = f", about {tqdm.format_interval(left)} left" if left < math.inf else ""
        return f"{self.doing}: {count}{tqdm.format_interval(now - self.started)} so far{estimate}"


_WAITS: list[_Wait] = []


def log(message: str) -> None:
    _LOGGER.info(message)


@contextlib.contextmanager
def waiting(doing: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Work that may take long. Call what this gives after each of its `total` parts."""
    wait = _Wait(doing, total)

    def advance() -> None:
        wait.done += 1

    _WAITS.append(wait)
    try:
        yield advance
    finally:
        _WAITS[:] = [each for each in _WAITS if each is not wait]
        for handler in _LOGGER.handlers if not _WAITS else ():
            handler.flush()


def counted(doing: str, items: Sequence[Item]) -> Iterator[Item]:
    with waiting(doing, len(items)) as advance:
        for item in items:
            yield item
            advance()


class _Display(logging.Handler):
    """Messages, and the waits in progress: on a terminal's last line, or now and then in a log."""

    def __init__(self) -> None:
        super().__init__()
        self._on_terminal = bool(sys.stderr and sys.stderr.isatty())
        self._drawn, self._spoke = False, time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        self.flush()
        self._write(record.getMessage() + "\n")
        self._spoke = time.monotonic()

    def flush(self) -> None:
        if self._drawn:
            self._write("\r\x1b[K")
        self._drawn = False

    def show_waits(self) -> None:
        waits, now = list(_WAITS), time.monotonic()
        if not waits or now - max(self._spoke, waits[0].started) < (
            QUIET_SECONDS if self._on_terminal else LOG_SECONDS
        ):
            return
        # An outer count, such as of the inputs, says more than the pass inside it.
        counted = [wait for wait in waits[:-1] if (wait.total or 0) > 1]
        line = "; ".join(map(str, [*counted[:1], waits[-1]]))
        if self._on_terminal:
            self._write(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K")
            self._drawn = True
        else:
            log(line)

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # progress is not worth a failure
            sys.stderr.write(text)
            sys.stderr.flush()


@contextlib.contextmanager
def on_stderr() -> Iterator[None]:
    display, over, level, propagate = _Display(), threading.Event(), _LOGGER.level, _LOGGER.propagate

    def watch() -> None:
        while not over.wait(0.5):
            display.show_waits()

    _LOGGER.addHandler(display)
    _LOGGER.setLevel(logging.INFO)
    _LOGGER.propagate = False
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
        display.flush()
        _LOGGER.removeHandler(display)
        _LOGGER.setLevel(level)
        _LOGGER.propagate = propagate
