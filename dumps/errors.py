import errno
import re


class DumpError(Exception):
    """A dump that cannot be read, or a reference that cannot be built. The message gives cause and fix."""


def out_of_memory(error: BaseException) -> bool:
    """torch and the system each have their own way to say it."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    said = re.search(
        "can't allocate memory|bad_alloc|could not create a primitive|can't start new thread", str(error)
    )
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(said))
