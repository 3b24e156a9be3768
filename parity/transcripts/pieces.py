"""Long audio, cut at its pauses."""

import numpy as np

from dumps.format import Array
from dumps.front_end import SAMPLE_RATE
from parity.inputs.clip import Clip
from parity.subjects.reference import Reference

LONGEST = 30 * SAMPLE_RATE
_PAUSE = SAMPLE_RATE // 5


def cut(samples: Array, longest: int = LONGEST) -> list[Array]:
    """Each piece ends at the quietest moment of its last third, and leaves a sixth or more for the last piece."""
    pieces = []
    while len(samples) > longest:
        first, last = 2 * longest // 3, min(longest, len(samples) - longest // 6)
        energy = np.cumsum(np.square(samples[first:last], dtype=np.float64))
        pause = min(_PAUSE, longest // 12)
        at = first + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2
        pieces.append(samples[:at])
        samples = samples[at:]
    return [*pieces, samples]


def window_of(clip: Clip, reference: Reference) -> int:
    """A clip of more samples is a long one."""
    return min(LONGEST, clip.window() or reference.architecture.input.window or LONGEST)


def pieces_of(clip: Clip, reference: Reference) -> list[Array]:
    return cut(clip.source, window_of(clip, reference))
