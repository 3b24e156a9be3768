"""Keep an object in a child process, so that a crash is a reported failure and each ggml stays apart."""

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from parity.errors import LESS_MEMORY, EngineCrash, ParityError
from parity.shadowing import require_ours

_NO_MEMORY = re.compile(
    rb"MemoryError|bad_alloc|[Oo]ut of memory|(Cannot|can't|failed to) allocate|insufficient memory"
)


@contextlib.contextmanager
def native_package() -> Iterator[Any]:
    """The `native` package, with its errors turned into ours. It loads our ggml, so only a child uses it."""
    require_ours("native")
    import native

    try:
        yield native
    except native.EngineError as error:
        raise ParityError(str(error)) from None


def failure(status: int, log: bytes) -> Exception:
    """Running out of memory says nothing of parity. Any other bad end is the engine's failure."""
    # The system ends a process that takes too much with SIGKILL, which a shell reports as 137.
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL) or _NO_MEMORY.search(log[-4000:]):
        return ParityError(
            f"the engine {how_it_ended(status, log)}; it seems to have run out of memory.\n{LESS_MEMORY}"
        )
    return EngineCrash(how_it_ended(status, log))


def how_it_ended(status: int, log: bytes) -> str:
    ending = (
        f"was killed by {signal.strsignal(-status)} (signal {-status})"
        if status < 0
        else f"exited with {status}"
    )
    last_lines = log.decode(errors="replace").strip().splitlines()[-3:]
    return ending + (": " + " | ".join(last_lines)[-600:] if last_lines else "")


class Child:
    """`factory(*arguments)` lives in the child; `call` runs one of its methods there."""

    def __init__(
        self, factory: Callable[..., Any], *arguments: Any, environment: Mapping[str, str] | None = None
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # -P keeps the working directory off the path: users have a convert.py or a dumps/ of their own.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **(environment or {})},
        )
        try:
            self._exchange((factory, arguments))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(self, method: str, *arguments: Any) -> Any:
        return self._exchange((method, arguments))

    def _exchange(self, request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            answer, error = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self._process.wait()
            self._log.seek(0)
            raise failure(status, self._log.read()) from None
        if error:
            raise error
        return answer

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError, ValueError):
            self._process.communicate()
        self._log.close()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # engines print
    hosted = None
    with contextlib.suppress(EOFError):
        while True:
            target, arguments = pickle.load(sys.stdin.buffer)
            answer, error = None, None
            try:
                if hosted is None:
                    hosted = target(*arguments)
                else:
                    answer = getattr(hosted, target)(*arguments)
            except (ParityError, EngineCrash) as refusal:
                error = refusal
            pickle.dump((answer, error), answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
            del answer  # the taps of a large model


if __name__ == "__main__":
    _serve()
