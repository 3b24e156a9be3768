"""The ways in which a run ends without a verdict."""

from typing import Any

LESS_MEMORY = "Use a shorter input, fewer inputs or a smaller --type, or give it more memory."


class ParityError(Exception):
    """Nothing could be judged. The message gives the cause and, on its next line, the fix."""

    report: Any = None  # the `Report` of a check that was inconclusive


class DoesNotApply(ParityError):
    """A setting that means nothing beside the others."""

    def __init__(self, message: str, setting: str = "") -> None:
        super().__init__(message)
        self.setting = setting


class Bug(ParityError):
    """A failure of ours. Its `__cause__` is worth reporting."""


class EngineCrash(Exception):
    """The engine died or gave up on valid input, which is a failure of parity and not of usage."""
