"""Give freed memory back to the system.

glibc seldom reuses the room of a freed tensor, since torch aligns its allocations. Left alone, a pass through
whisper-large-v3-turbo grows by 80 MB a block.
"""

import ctypes
import resource

_GROWTH = 32 << 10  # kB
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it, or needs it
_peak = 0


def release() -> None:
    """Taking memory again is slow, so this acts only once the process's peak has grown."""
    global _peak
    if _trim and (peak := resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) > _peak + _GROWTH:
        _trim(0)
        _peak = peak
