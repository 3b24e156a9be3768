"""Progress goes to stderr; stdout holds results alone."""

import sys


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
