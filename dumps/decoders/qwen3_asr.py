"""Qwen3-ASR's prompt and reply."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from convert.checkpoint import Checkpoint
from dumps.decoders.qwen3 import Qwen3
from dumps.decoders.qwen3_chat import AUDIO_PAD, chat, language_names, reply
from dumps.decoders.speech import AUDIO, DecodedText, DecodeOptions


class Qwen3Asr(Qwen3):
    takes = ("prompt",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config.get("thinker_config") or checkpoint.config
        super().__init__(checkpoint, config.get("text_config"))
        self.languages, self._pad = list(language_names()), self.token(AUDIO_PAD)

    def asked_by(self, prompt: Sequence[int]) -> DecodeOptions:
        start = self.tokenizer.decode([each for each in prompt if each != AUDIO]).rpartition("assistant\n")[2]
        return DecodeOptions(reply(start)[1])

    def prompt(self, frames: int, asked: DecodeOptions) -> list[int]:
        text = chat(asked, f"<|audio_start|>{AUDIO_PAD * frames}<|audio_end|>")
        return [
            AUDIO if each == self._pad else each
            for each in self.tokenizer.encode(text, add_special_tokens=False)
        ]

    def generate(self, prompt: list[int], encoded: Tensor, most: int) -> tuple[list[int], DecodedText]:
        ids, said = super().generate(prompt, encoded, most)
        text, language = reply(said.text)
        return ids, replace(said, text=text, language=language)
