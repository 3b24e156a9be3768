"""Give freed memory back to the system.

glibc seldom reuses the room of a freed tensor, since torch aligns its allocations. Left alone, a pass through
whisper-large-v3-turbo grows by 80 MB a block.
"""

import ctypes
import resource

_LARGE = 1_500_000
_GROWTH = 32 << 10  # kB
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it, or needs it
_peak = 0


def release(values: int) -> None:
    """After a step that gave so many values. Taking memory again is slow, so a small step waits for a new peak."""
    global _peak
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if _trim and (values > _LARGE or peak > _peak + _GROWTH):
        _trim(0)
        _peak = peak
