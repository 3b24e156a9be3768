"""How a command ends. Python's own status for an error is 1, which would read as a verdict, so none gets through."""

import contextlib
import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any


class Terminated(BaseException):
    """SIGTERM or SIGHUP. It is not a KeyboardInterrupt, which some work takes as "skip this part"."""


class _Outlet(io.FileIO):
    """A standard stream that drops what it cannot write, and remembers why."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = error
            return len(data)

    def text(self, like: Any) -> io.TextIOWrapper:
        encoding = like.encoding if like else None
        return io.TextIOWrapper(io.BufferedWriter(self), encoding, "backslashreplace", line_buffering=True)


def run_command(work: Callable[[], int], explain: Callable[[Exception], int | None] = lambda _: None) -> int:
    """The exit status of `work`. `explain` tells the user of an error that it knows, and gives its status."""
    if sys.platform == "win32":
        _complain("ggml-parity does not run on Windows itself; install and run it in WSL (wsl --install).")
        return 2
    # A closed descriptor would go to the next file that is opened, and libraries would print into that.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    out, err = (_Outlet(number, "w", closefd=False) for number in (1, 2))
    if sys.stdout is sys.__stdout__:
        sys.stdout = out.text(sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = err.text(sys.stderr)
    status = _status(work, explain)
    sys.stdout.flush()
    if out.error and not isinstance(out.error, BrokenPipeError):
        _complain(f"cannot write to stdout: {out.error.strerror}. Free some space, or send it elsewhere.")
    return 2 if out.error and status < 2 else status


def _status(work: Callable[[], int], explain: Callable[[Exception], int | None]) -> int:
    try:
        with _unwinding_on_signals():
            return work()
    except (KeyboardInterrupt, Terminated):
        _complain("interrupted")
        return 130
    except Exception as error:
        if (known := explain(error)) is not None:
            return known
        if isinstance(error, OSError):
            _complain(f"{error}. Check the path, its rights and the free space.")
        else:
            traceback.print_exception(error)
            _complain("this is a bug in ggml-parity. Please report it with the lines above.")
        return 2


def _complain(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """So that engines are ended, and partial and temporary files removed."""
    in_main = threading.current_thread() is threading.main_thread()
    numbers = [
        n for n in (signal.SIGTERM, signal.SIGHUP) if in_main and signal.getsignal(n) == signal.SIG_DFL
    ]

    def unwind(*_: object) -> None:
        for number in numbers:  # a second one must not cut the cleaning short
            signal.signal(number, lambda *_: None)
        raise Terminated

    for number in numbers:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
