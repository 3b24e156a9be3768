"""The one exception that this package raises on purpose."""


class ConvertError(Exception):
    """A refusal. The message names the file, the cause and the fix."""
