"""Every reason for exit status 2 as one exception, for the command line and the Python API alike."""

import contextlib
from collections.abc import Iterator

from convert import ConvertError
from dumps import DumpError
from parity.errors import EngineCrash, ParityError


class Bug(ParityError):
    """A failure of ours. Its `__cause__` is worth reporting."""


@contextlib.contextmanager
def as_parity_error() -> Iterator[None]:
    try:
        yield
    except (ParityError, EngineCrash, BrokenPipeError):
        raise
    except (ConvertError, DumpError) as error:
        raise ParityError(str(error)) from error
    except OSError as error:
        raise ParityError(
            f"{error.filename or 'input or output'}: {error.strerror or error}.\n"
            "Check the path, its rights and the free space."
        ) from error
    except MemoryError as error:
        raise ParityError("out of memory.\nUse a shorter input or a smaller model.") from error
    except Exception as error:
        raise Bug(
            "this is a bug in ggml-parity, and nothing was judged.\nPlease report it with the lines above."
        ) from error
