"""Runs an unmodified program with the capture library preloaded, and holds it still at each of its graphs."""

import contextlib
import math
import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, Self

from parity.capture.live import Live, Unreadable
from parity.errors import ParityError
from parity.graph.tensor import Frame
from parity.processes import Process

LIBRARY = "ggml-parity-capture.so"
_OTHER_WAY = "have it write a dump, and pass it to `parity run` as --command"
_UNREADABLE = {
    "symbol": "the ggml in {program} is too old to be captured: it has no {detail}.\nUpdate it, or "
    + _OTHER_WAY
    + ".",
    "layout": "the ggml in {program} lays its tensors out in an unknown way.\nInstead, " + _OTHER_WAY + ".",
    "repacked": "{program} has repacked its weight {detail}, and no copy of that could be kept in {folder}.\n"
    "Free some space there, or set TMPDIR.",
}
_SHARED = f"Build it with -DBUILD_SHARED_LIBS=ON, or {_OTHER_WAY}."
_GLANCE = 0.02  # seconds between looks at whether it has ended


def can_capture() -> bool:
    return sys.platform == "linux"


def library() -> Path:
    if not can_capture():
        raise ParityError(
            "a running program can be judged on Linux only.\nWrite it down with `parity record`, and pass --recording."
        )
    return installed(LIBRARY)


def installed(name: str) -> Path:
    """It lies in `native`, which is not imported, as that would load our ggml and a user's module may hide it."""
    places = (Path(folder, "native", name) for folder in (str(Path(__file__).parents[2]), *sys.path))
    if found := next((place for place in places if place.is_file()), None):
        return found
    raise ParityError(f"this installation lacks {name}.\nInstall ggml-parity again.")


def preloading(preloaded: Path, folder: Path) -> dict[str, str]:
    """The environment that loads a library into a program. `folder` may get a link to it."""
    if {" ", ":"} & set(str(preloaded)):  # which separate the paths of LD_PRELOAD
        (folder / preloaded.name).symlink_to(preloaded)
        preloaded = folder / preloaded.name
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {preloaded}".strip()}


def still_preloading(words: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """A command's own `env LD_PRELOAD=...` would take our library out again, so it adds to ours."""
    if Path(words[0]).name != "env" or "LD_PRELOAD" not in environment:
        return list(words)
    ours = f"LD_PRELOAD={environment['LD_PRELOAD']} "
    return [re.sub("^LD_PRELOAD=", lambda _: ours, word) for word in words]


@contextlib.contextmanager
def _listening(folder: Path) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        opened = os.open(folder, os.O_RDONLY)  # its path may be too long for a socket's address
        stack.callback(os.close, opened)
        listener.bind(f"/proc/self/fd/{opened}/socket")
        stack.callback((folder / "socket").unlink)
        listener.listen()
        listener.settimeout(_GLANCE)
        yield listener


@dataclass
class Program:
    """One that is running."""

    name: str
    folder: Path
    listener: socket.socket
    process: Process
    timeout: float
    count: int = 0  # of its graphs so far

    def __post_init__(self) -> None:
        self._frames: dict[int, Frame] = {}
        self._waited = 0.0  # for the program; the time that its graphs take us is not its own
        self._connection = contextlib.ExitStack()

    def graphs(self) -> Iterator[Live]:
        """Each waits until the next is asked for."""
        while connection := self._next():
            self._connection.enter_context(connection)
            connection.settimeout(min(max(self.timeout - self._waited, _GLANCE), 1e9))
            channel = self._connection.enter_context(connection.makefile("rwb"))
            try:
                live = Live(channel, self._lost, self._frames)  # type: ignore[arg-type]
            except Unreadable as why:
                said = {"program": self.name, "detail": why.args[1], "folder": self.folder.parent}
                raise ParityError(_UNREADABLE[why.args[0]].format(**said)) from None
            self.count += 1
            yield live
            live.finish()
            self.let_go()

    def let_go(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.close()

    def _next(self) -> socket.socket | None:
        while True:
            done, started = self.process.status is not None, time.monotonic()
            try:
                return self.listener.accept()[0]
            except TimeoutError:
                if done:
                    return None
            finally:
                self._waited += time.monotonic() - started
            if self._waited > self.timeout:
                self.process.time_out(self.timeout)
                raise self.process.failure()

    def _lost(self) -> NoReturn:
        if isinstance(sys.exception(), TimeoutError):
            self.process.time_out(self.timeout)
        with self.process.within(self.timeout):
            raise self.process.failure() from None

    def require_an_orderly_end(self) -> None:
        loaded = (self.folder / "loaded").exists()
        if self.process.status and loaded:
            raise self.process.failure()
        if self.count:
            return
        if not loaded:
            raise ParityError(
                f"{self.name} did not load the capture library, so it is statically linked, setuid or in a "
                f"container.\n{_SHARED}"
            )
        raise ParityError(
            f"{self.name} ran no ggml graph that could be seen: either ggml is linked statically into it, a script "
            "replaced LD_PRELOAD, or it skipped this input, as whisper.cpp does very short audio.\nCheck that the command "
            f"does its work when run alone, and only adds to LD_PRELOAD. Its ggml must be a shared library. {_SHARED}"
        )


@dataclass(frozen=True)
class Captured:
    """A program on one input. It runs, each time anew, when its graphs are asked for."""

    words: Callable[[Path], Sequence[str]]  # its command line, given an empty folder for its files
    cwd: Path
    timeout: float = math.inf
    environment: Mapping[str, str] = field(default_factory=dict)
    in_pieces: bool = False  # only at its end is it known how many pieces it has cut the input into
    tries_again: bool = False  # with another graph, after one that has overflowed

    def uninterrupted(self) -> Self:
        """The same, for a run that is to stop at no node."""
        return self

    @contextlib.contextmanager
    def running(self) -> Iterator[Program]:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="parity-")))
            words, listener = self.words(folder), stack.enter_context(_listening(folder))
            own = preloading(library(), folder) | {"GGML_PARITY_CAPTURE": str(folder)}
            process = Process(still_preloading(words, own), self.cwd, {**self.environment, **own})
            program = Program(words[0], folder, listener, process, self.timeout)
            stack.callback(program.let_go)
            with process:
                yield program
