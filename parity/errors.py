"""The two ways in which a run ends without a table of taps."""


class ParityError(Exception):
    """Nothing could be judged. The message gives the cause and, on its next line, the fix."""


class EngineCrash(Exception):
    """The engine died or gave up on valid input, which is a failure of parity and not of usage."""
