"""What each architecture's decoder gives."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dumps.decoders.speech import MOST_TOKENS, DecodedText, DecodeOptions
from dumps.errors import DumpError
from dumps.upstream import Site

EMBEDDED, BLOCK, LOGITS = "dec_embed_out", "dec_block_{n}_out", "dec_logits"


class Decoder:
    """`encoded` is always the encoder's output tap: [frames, channels]."""

    library = "transformers"
    model: nn.Module  # its matrices are still in their files
    sites: Mapping[str, Site] = {}
    width: int
    vocabulary: int
    languages: Collection[str] = ()  # the codes that it can be told
    takes: Collection[str] = ()  # of "prompt" and "itn"

    def check(self, asked: DecodeOptions) -> None:
        if asked.language not in (None, *self.languages):
            raise DumpError(
                f"this model has no language {asked.language!r:.40}.\nPass one of {', '.join(self.languages)}."
            )
        for name in ("prompt", "itn"):
            if getattr(asked, name) and name not in self.takes:
                raise DumpError(f"--{name} does not apply to this model.\nLeave it out.")

    def settled(self, encoded: Tensor, asked: DecodeOptions) -> DecodeOptions:
        """With whatever the prompt needs and the audio decides."""
        return asked

    def asked_by(self, prompt: Sequence[int]) -> DecodeOptions:
        """The choices that someone else's prompt has made, as far as they can be read from it."""
        return DecodeOptions()

    def prompt(self, frames: int, asked: DecodeOptions) -> list[int]:
        raise NotImplementedError

    def scores(self, ids: Tensor, encoded: Tensor, rows: Sequence[int] | slice) -> Tensor:
        """Teacher-forced: the logits of what follows each of these `rows` of `ids`, as [rows, vocabulary]."""
        raise NotImplementedError

    def generate(self, prompt: list[int], encoded: Tensor, most: int) -> tuple[list[int], DecodedText]:
        """Greedily: the tokens after the prompt, with the one that ends them, and their text."""
        raise NotImplementedError

    def transcribe(
        self, encoded: Tensor, asked: DecodeOptions, most: int = MOST_TOKENS
    ) -> tuple[DecodeOptions, list[int], list[int], DecodedText]:
        """What was asked in the end, the prompt, the tokens after it and their text."""
        with torch.no_grad():
            asked = self.settled(encoded, asked)
            prompt = self.prompt(len(encoded), asked)
            tokens, said = self.generate(prompt, encoded, most)
        return (
            asked,
            prompt,
            tokens,
            replace(said, language=asked.language or said.language, tokens=len(tokens)),
        )

    def window_by_window(
        self, features: Tensor, window: int, encode: Callable[[Tensor], Tensor], asked: DecodeOptions
    ) -> DecodedText:
        """Upstream's own way with more frames than its encoder takes at once."""
        raise NotImplementedError


def sites(stack: str, blocks: int, head: str) -> dict[str, Site]:
    return {
        EMBEDDED: Site("input", f"{stack}.0"),
        **{BLOCK.format(n=n): Site("output", f"{stack}.{n}") for n in range(blocks)},
        LOGITS: Site("output", head),
    }


def greedily(
    model: Any, most: int, ends: Sequence[int], settings: Mapping[str, Any], **inputs: Any
) -> list[int]:
    """transformers' own loop, with no setting of the checkpoint's but `settings`."""
    from transformers import GenerationConfig, GenerationMixin

    model.generation_config = GenerationConfig(
        do_sample=False, num_beams=1, max_new_tokens=most, eos_token_id=ends, pad_token_id=ends[0], **settings
    )
    return list(GenerationMixin.generate(model, **inputs)[0].tolist())
