"""What a decoder is asked, and what it says. Upstream and the runtimes share these, and they need no torch."""

import math
from dataclasses import dataclass

from dumps.front_end import SAMPLE_RATE

AUDIO = -1  # in a prompt, the place of a row of the encoder's output
MOST_TOKENS = 444  # for 30 s of audio: what Whisper has room for


def most_tokens(samples: int) -> int:
    return MOST_TOKENS * max(1, math.ceil(samples / (30 * SAMPLE_RATE)))


@dataclass(frozen=True)
class DecodeOptions:
    language: str | None = None  # a code such as "en"; None leaves it to the model
    prompt: str | None = None  # context, or words to expect
    itn: bool = False  # numbers as digits, and punctuation, where the model can be told
    timestamps: bool = False  # by which Whisper goes from one window of a long recording to the next


@dataclass(frozen=True)
class DecodedText:
    text: str
    finished: bool = True  # the decoder came to an end by itself
    seconds: float = 0.0
    language: str | None = None
    tokens: int = 0  # that it wrote in one go, where that is known
