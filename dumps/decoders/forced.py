"""A decoder as an architecture of its own: it reads token ids, and is teacher-forced on a given encoder output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convert.checkpoint import Checkpoint
from dumps.decoders.base import BLOCK, EMBEDDED, LOGITS, Decoder
from dumps.format import Array
from dumps.reference import HookedModel
from dumps.taps import Tap, TapTable
from dumps.traced.named import NamedModel
from dumps.upstream import Architecture, Options, TextInput, Upstream

TAPS = TapTable(Tap(EMBEDDED), Tap(BLOCK), Tap(LOGITS))


def forced_on(encoded: Array, scored: Sequence[int]) -> Options:
    """The options of a pass. `scored` are the places whose logits are wanted."""
    return {"encoded": torch.tensor(encoded, dtype=torch.float32), "scored": list(scored)}


def hooked(name: str, decoder: Decoder, checkpoint: Checkpoint) -> HookedModel:
    def forward(model: Any, ids: Tensor, options: Options) -> Tensor:
        return decoder.scores(ids[0], options["encoded"].float(), options["scored"])  # in float64, a double

    def no_text(checkpoint: Checkpoint, text: str) -> Array:
        raise NotImplementedError("its ids are the engine's")

    upstream = Upstream("transformers", decoder.model, forward, decoder.sites)
    takes = TextInput((), no_text, lambda _: decoder.vocabulary)
    return NamedModel(Architecture(f"{name}'s decoder", TAPS, lambda _: upstream, takes), checkpoint)
