"""embed_tokens.bin: little-endian u32 V and u32 H, then the V x H embedding in float32."""

import struct
from pathlib import Path
from typing import BinaryIO

from convert.checkpoint import Checkpoint
from convert.checkpoint.containers import map_file, mapped_bytes
from convert.errors import ConvertError
from convert.formats.gguf_writer import encoded_chunks
from convert.formats.stored import Mismatch
from convert.formats.weight_check import compare_stored
from convert.models.qwen3_embedding import EMBEDDING
from convert.spec import Plan

NAME = "embed_tokens.bin"
HEADER = struct.Struct("<II")


def write(plan: Plan, file: BinaryIO) -> None:
    tensor = next(tensor for tensor in plan.tensors if tensor.sources == (EMBEDDING,))
    file.write(HEADER.pack(*tensor.shape))
    file.writelines(chunk.data for chunk in encoded_chunks(plan, tensor, "f32"))


def verify(checkpoint: Checkpoint, path: Path) -> list[Mismatch]:
    message = _fault(checkpoint, path)
    return [Mismatch(path.name, message)] if message else []


def _fault(checkpoint: Checkpoint, path: Path) -> str | None:
    """Why the file is not this checkpoint's table, or None if it is."""
    rows, width = checkpoint.shape(EMBEDDING)
    try:
        mapping = map_file(path)
    except ConvertError as error:
        return f"is unusable: {error}"
    if len(mapping) >= HEADER.size and (shape := HEADER.unpack_from(mapping)) != (rows, width):
        return f"has shape {list(shape)}, not {[rows, width]}"
    if len(mapping) != (size := HEADER.size + 4 * rows * width):
        return f"has {len(mapping):,} bytes, not {size:,}"
    data = mapped_bytes(mapping, HEADER.size, size - HEADER.size).reshape(rows, -1)
    return compare_stored(checkpoint.tensor(EMBEDDING), data, "f32")[0]
