"""SenseVoice has no decoder: each frame of its output already scores the tokens."""

import re
from collections.abc import Sequence

from torch import Tensor, nn

from convert.checkpoint import Checkpoint
from dumps.architectures import sensevoice
from dumps.decoders.base import Decoder
from dumps.decoders.speech import DecodedText, DecodeOptions

_TAG = re.compile(r"<\|(.*?)\|>")  # the language, the emotion and the like


class SenseVoice(Decoder):
    library, languages, takes = "funasr", ("zh", "en", "yue", "ja", "ko"), ("itn",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.model, self._checkpoint = nn.Identity(), checkpoint

    def prompt(self, frames: int, asked: DecodeOptions) -> list[int]:
        return []

    def scores(self, ids: Tensor, encoded: Tensor, rows: Sequence[int] | slice) -> Tensor:
        return encoded

    def generate(self, prompt: list[int], encoded: Tensor, most: int) -> tuple[list[int], DecodedText]:
        text = sensevoice.greedy_text(self._checkpoint, encoded.argmax(dim=1).numpy())
        language = next((tag for tag in _TAG.findall(text) if tag in self.languages), None)
        return [], DecodedText(_TAG.sub("", text).strip(), language=language)
