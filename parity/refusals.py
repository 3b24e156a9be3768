"""Every reason for exit status 2 as one exception, for the command line and the Python API alike."""

import contextlib
from collections.abc import Iterator

from convert import ConvertError
from dumps import DumpError
from dumps.errors import out_of_memory
from parity.errors import LESS_MEMORY, Bug, EngineCrash, ParityError

_REPORT_IT = "this is a bug in ggml-parity, and nothing was judged.\nPlease report it with the lines above."


@contextlib.contextmanager
def as_parity_error() -> Iterator[None]:
    try:
        yield
    except (ParityError, EngineCrash, BrokenPipeError):
        raise
    except (ConvertError, DumpError) as error:
        raise ParityError(str(error)) from error
    except (OSError, MemoryError, RuntimeError) as error:
        if out_of_memory(error):
            raise ParityError(f"out of memory.\n{LESS_MEMORY}") from error
        if not isinstance(error, OSError):
            raise Bug(_REPORT_IT) from error
        raise ParityError(
            f"{error.filename or 'input or output'}: {error.strerror or error}.\n"
            "Check the path, its rights and the free space, also that of the temporary folder (TMPDIR)."
        ) from error
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] in ("parity", "convert", "dumps", ""):
            raise Bug(_REPORT_IT) from error
        raise ParityError(
            f"this needs the Python module {error.name}, which is not installed.\nThe light install only gates a "
            "model file. For the rest, install ggml-parity with pip, and with the extra that has that module."
        ) from error
    except Exception as error:
        raise Bug(_REPORT_IT) from error
