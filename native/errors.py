"""The one exception that the engines raise."""


class EngineError(Exception):
    """A model could not be loaded or run. The message names the cause and the fix."""
