"""Checks a converted file against its checkpoint: every tensor, and the metadata."""

import os
from pathlib import Path

from convert.checkpoint import Checkpoint
from convert.formats import registry
from convert.formats.stored import Verification
from convert.planning import recognise


def verify(arch: str, checkpoint: Checkpoint, gguf_path: str | os.PathLike[str]) -> Verification:
    """Check a model file of any format."""
    arch, path = recognise(arch, checkpoint)[0], Path(gguf_path)
    return registry.of_file(arch, path).verify(arch, checkpoint, path)
