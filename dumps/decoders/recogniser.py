"""Upstream's whole model in float32, from samples to text."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from convert.checkpoint import Checkpoint
from dumps import decoders
from dumps.decoders import streamed
from dumps.decoders.speech import DecodedText, DecodeOptions, most_tokens
from dumps.format import Array
from dumps.loaders.quiet import quietly
from dumps.upstream import Architecture, Options

_SHARE_OF_MEMORY = 0.25  # that a decoder's weights may take while it generates


class Recogniser:
    def __init__(self, architecture: Architecture, checkpoint: Checkpoint, options: Options) -> None:
        self.encoder = architecture.load(checkpoint)
        self.decoder = decoders.load(architecture.name, checkpoint)
        self.options = options
        self.encoding, self.decoding = (
            streamed.Streamed(each.model) for each in (self.encoder, self.decoder)
        )
        self.forget()

    def forget(self) -> None:
        """Let go of the weights that generating has kept."""
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._keeping = streamed.keeping(int(_SHARE_OF_MEMORY * memory))

    def features(self, samples: Array) -> Tensor:
        assert self.encoder.front_end
        return torch.tensor(self.encoder.front_end(samples), dtype=torch.float32)

    def encode(self, features: Tensor) -> Tensor:
        output: Tensor = self.encoder.forward(self.encoder.model, features[None].clone(), self.options)
        return output.reshape(output.shape[-2:])

    def transcribe(
        self, encoded: Tensor, asked: DecodeOptions, samples: int = 0
    ) -> tuple[DecodeOptions, list[int], list[int], DecodedText]:
        with self.decoding.using(self._keeping):
            return self.decoder.transcribe(encoded, asked, most_tokens(samples))

    def window_by_window(self, samples: Array, asked: DecodeOptions) -> DecodedText:
        front_end, spec = self.encoder.long_front_end, self.encoder.spec
        assert front_end and spec
        features = torch.tensor(front_end(samples), dtype=torch.float32)
        with torch.no_grad(), quietly(), self.decoding.using(self._keeping):
            return self.decoder.window_by_window(features, spec.at_least // spec.hop, self.encode, asked)

    def scores(self, encoded: Tensor, prompt: Sequence[int], tokens: Sequence[int]) -> Tensor:
        """The logits from which each of `tokens` was chosen."""
        ids = torch.tensor([*prompt, *tokens[:-1]], dtype=torch.long)
        return self.decoder.scores(ids, encoded, slice(len(prompt) - 1, None))
