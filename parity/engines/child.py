"""Keep an object in a child process, so that a crash is a reported failure and each ggml stays apart."""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from parity.errors import EngineCrash, ParityError
from parity.processes import Process
from parity.shadowing import require_ours


@contextlib.contextmanager
def native_package() -> Iterator[Any]:
    """The `native` package, with its errors turned into ours. It loads our ggml, so only a child uses it."""
    require_ours("native")
    import native

    try:
        yield native
    except native.EngineError as error:
        raise ParityError(str(error)) from None


class Child:
    """`factory(*arguments)` lives in the child; `call` runs one of its methods there."""

    def __init__(
        self,
        factory: Callable[..., Any],
        *arguments: Any,
        environment: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> None:
        self._timeout = timeout
        # -P keeps the working directory off the path: users have a convert.py or a dumps/ of their own.
        # ggml's backtrace would push the reason for an abort out of the last lines.
        environment = {"GGML_NO_BACKTRACE": "1", **(environment or {})}
        self._process = Process([sys.executable, "-P", "-m", __name__], environment=environment, piped=True)
        try:
            self._exchange((factory, arguments), timeout)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """By default it may take as long as the factory might."""
        return self._exchange((method, arguments), timeout or self._timeout)

    def _exchange(self, request: object, timeout: float | None) -> Any:
        requests, answers = self._process.pipes
        with self._process.within(timeout):
            try:
                pickle.dump(request, requests, pickle.HIGHEST_PROTOCOL)
                requests.flush()
                answer, error = pickle.load(answers)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                raise self._process.failure() from None
        if error:
            raise error
        return answer

    def close(self) -> None:
        self._process.close()


def _serve() -> None:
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
            except ImportError as missing:  # which is the installation's failure, and not the engine's
                error = ParityError(
                    f"the engine cannot be loaded: {missing}.\nInstall that, or ggml-parity again."
                )
            pickle.dump((answer, error), answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
            del answer  # the taps of a large model


if __name__ == "__main__":
    _serve()
