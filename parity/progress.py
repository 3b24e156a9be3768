"""Progress goes to the logger `parity`. The command shows it on stderr; stdout holds results alone."""

import contextlib
import logging
import sys
from collections.abc import Iterator

_LOGGER = logging.getLogger("parity")


def log(message: str) -> None:
    _LOGGER.info(message)


@contextlib.contextmanager
def on_stderr() -> Iterator[None]:
    handler, level, propagate = logging.StreamHandler(sys.stderr), _LOGGER.level, _LOGGER.propagate
    _LOGGER.addHandler(handler)
    _LOGGER.setLevel(logging.INFO)
    _LOGGER.propagate = False
    try:
        yield
    finally:
        _LOGGER.removeHandler(handler)
        _LOGGER.setLevel(level)
        _LOGGER.propagate = propagate
