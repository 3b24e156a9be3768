"""Tells CrispASR's files from other GGUFs."""

import contextlib
from pathlib import Path

from convert.errors import ConvertError
from convert.formats.gguf_reader import GgufFile, stated_architecture

# Ours -> general.architecture, which also starts every key.
ARCHITECTURES = {"qwen3-asr": "qwen3asr", "sensevoice": "sensevoice", "funasr-nano": "funasr"}


def held_in(path: Path) -> str | None:
    """Our name for the architecture, if the file is CrispASR's. transcribe.cpp calls SenseVoice the same."""
    stated = stated_architecture(path)
    if stated == "sensevoice":
        with contextlib.suppress(ConvertError):
            if any(name.startswith("sensevoice.") for name in GgufFile(path).tensors):
                return stated
        return None
    return next((ours for ours, theirs in ARCHITECTURES.items() if theirs == stated), None)
