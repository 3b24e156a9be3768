"""Made-up inputs that expose ports, each named by KIND:LENGTH so that a command can repeat it."""

import functools
import math
from collections.abc import Callable

import numpy as np

from dumps.format import Array
from dumps.front_end import SAMPLE_RATE
from parity.errors import ParityError
from parity.inputs import audio

MAX_TOKENS = 32768


@functools.cache
def _sample() -> Array:
    samples = audio.decode(audio.SPEECH)
    return samples[np.argmax(np.abs(samples) > 0.1) :]  # so that even the shortest cut is not silence


def _speech(length: int) -> Array:
    return np.resize(_sample(), length)


def _uniform(length: int) -> Array:
    """From the raw stream, which NumPy promises never to change: goldens hold these inputs' hashes."""
    return np.asarray((np.random.PCG64(0).random_raw(length) >> 11) / 2**53)


AUDIO: dict[str, Callable[[int], Array]] = {
    "speech": _speech,
    "silence": np.zeros,
    "clipping": lambda length: 20 * _speech(length),
    "quiet": lambda length: 0.001 * _speech(length),
    "dc-offset": lambda length: 0.5 * _speech(length) + 0.25,
    "noise": lambda length: _uniform(length) - 0.5,
}


def picture(shape: tuple[int, ...]) -> Array:
    """Patches of colour with a fine grain, of about the size that an image processor gives."""
    *others, height, width = shape
    patches = _uniform(math.prod(others) * 25).reshape(*others, 5, 5)
    coarse = patches[..., np.arange(height) * 5 // height, :][..., np.arange(width) * 5 // width]
    return np.asarray(2 * coarse + _uniform(math.prod(shape)).reshape(shape) - 1.5, np.float32)


def make(name: str, vocabulary: Callable[[], int] | None) -> Array:
    """Samples, or token ids for a model that has a `vocabulary`."""
    kind, _, digits = name.partition(":")
    kinds, most = (["tokens"], MAX_TOKENS) if vocabulary else (list(AUDIO), audio.MAX_SECONDS * SAMPLE_RATE)
    if kind not in kinds or not (digits.isdecimal() and len(digits) < 12 and 0 < int(digits) <= most):
        raise ParityError(
            f"--signal {name} is not KIND:LENGTH.\nKIND is one of {', '.join(kinds)}; LENGTH is from 1 to {most}."
        )
    if vocabulary:
        return (_uniform(int(digits)) * vocabulary()).astype(np.int64)
    return audio.on_pcm16_grid(AUDIO[kind](int(digits)))
