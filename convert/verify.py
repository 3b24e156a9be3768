"""Checks a converted file against its checkpoint: every tensor, and the metadata."""

import os
from pathlib import Path

from convert.checkpoint import Checkpoint
from convert.formats import embedding_table, registry
from convert.formats.stored import Mismatch as Problem
from convert.formats.stored import Verification
from convert.planning import recognise

__all__ = ["Problem", "Verification", "verify", "verify_table"]


def verify(arch: str, checkpoint: Checkpoint, gguf_path: str | os.PathLike[str]) -> Verification:
    """Check a model file of any format."""
    arch, path = recognise(arch, checkpoint)[0], Path(gguf_path)
    return registry.of_file(arch, path).verify(arch, checkpoint, path)


def verify_table(checkpoint: Checkpoint, path: str | os.PathLike[str]) -> list[Problem]:
    """Check an embed_tokens.bin, value for value, against a Qwen3-Embedding checkpoint."""
    return embedding_table.verify(checkpoint, Path(path))
