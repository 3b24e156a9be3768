"""Upstream's decoders: from an encoder's output to token scores and to text."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from dumps.errors import DumpError, out_of_memory

if TYPE_CHECKING:
    from convert.checkpoint import Checkpoint
    from dumps.decoders.base import Decoder

# Each is imported when it is used, since it imports torch.
DECODERS = {
    "whisper": "whisper.Whisper",
    "qwen3-asr": "qwen3_asr.Qwen3Asr",
    "funasr-nano": "funasr_nano.FunAsrNano",
    "sensevoice": "sensevoice.SenseVoice",
}


def load(arch: str, checkpoint: Checkpoint) -> Decoder:
    from convert.checkpoint import ConvertError

    module, name = DECODERS[arch].split(".")
    try:
        decoder: Decoder = getattr(importlib.import_module(f"{__name__}.{module}"), name)(checkpoint)
    except Exception as error:  # upstream's classes refuse a config or a tokenizer in many ways
        if isinstance(error, DumpError | ConvertError) or out_of_memory(error):
            raise
        raise DumpError(
            f"upstream's decoder cannot be built from {checkpoint.label}: {' '.join(str(error).split()):.300}\n"
            "Check the checkpoint's config and tokenizer."
        ) from error
    return decoder
