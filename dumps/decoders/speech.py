"""What a decoder is asked, and what it says. Upstream and the runtimes share these, and they need no torch."""

from dataclasses import dataclass

AUDIO = -1  # in a prompt, the place of a row of the encoder's output
MOST_TOKENS = 444  # for one piece of audio: what Whisper has room for


@dataclass(frozen=True)
class DecodeOptions:
    language: str | None = None  # a code such as "en"; None leaves it to the model
    prompt: str | None = None  # context, or words to expect
    itn: bool = False  # numbers as digits, and punctuation, where the model can be told
    timestamps: bool = False


@dataclass(frozen=True)
class DecodedText:
    text: str
    finished: bool = True  # the decoder came to an end by itself
    seconds: float = 0.0
    language: str | None = None
