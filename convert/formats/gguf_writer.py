"""Writes a plan as GGUF, a piece of a tensor at a time."""

import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tqdm import tqdm

from convert.checkpoint import Checkpoint
from convert.checkpoint.containers import Array
from convert.formats import weight_types
from convert.spec import Plan, PlannedTensor, Value, row_chunks

FORMAT_VERSION = 1
_PENDING_DIGEST = "<the source's SHA-256 is not yet known>".ljust(64, "-")
_VALUE_TYPES = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
}
_ITEM_TYPES = {**_VALUE_TYPES, int: gguf.GGUFValueType.INT32}


def provenance(checkpoint: Checkpoint, digest: str) -> dict[str, Value]:
    """Where a file came from. A local source is recorded by its name alone, since files get shared."""
    try:
        version = metadata.version("ggml-parity")
    except metadata.PackageNotFoundError:
        version = "unknown"
    path = Path(checkpoint.label)
    source = path.absolute().name if path.exists() else checkpoint.label
    return {
        "ggml_parity.format": FORMAT_VERSION,
        "ggml_parity.version": version,
        "ggml_parity.source": source.encode(errors="replace").decode(),
        "ggml_parity.source_sha256": digest,
        "ggml_parity.seeded": checkpoint.seeded,
        **({"ggml_parity.source_commit": checkpoint.commit} if checkpoint.commit else {}),
    }


def progress_bar(total: int) -> "tqdm[Any]":
    """Shown on a terminal, once the work has taken a second."""
    return tqdm(desc="writing", total=total, unit="B", unit_scale=True, delay=1, leave=False, disable=None)


def encoded_chunks(plan: Plan, tensor: PlannedTensor, type: str) -> Iterator[Array]:
    """The tensor's stored bytes, in order."""
    for source, values in plan.parts(tensor):
        where = f"{plan.checkpoint.label}: {source}"
        if tensor.calibrated and (chosen := tensor.calibrated(source, type)) is not None:
            yield chosen.reshape(-1)
            continue
        for rows in row_chunks(values):
            encoded = weight_types.encode_checked(rows, type, source=where, name=tensor.name)
            yield encoded.reshape(-1).view(np.uint8)


def write_gguf(plan: Plan, types: Mapping[str, str], path: Path, architecture: str) -> None:
    sizes = {
        tensor.name: weight_types.stored_size(tensor.shape, types[tensor.name]) for tensor in plan.tensors
    }
    # Hashing takes as long as writing, so it runs alongside and its result is filled in at the end.
    with ThreadPoolExecutor(1) as pool, path.open("r+b") as file, progress_bar(sum(sizes.values())) as bar:
        digest = pool.submit(plan.checkpoint.digest)
        _write_header(plan, types, sizes, path, architecture)
        digest_at = file.read().index(_PENDING_DIGEST.encode())
        for tensor in plan.tensors:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            for chunk in encoded_chunks(plan, tensor, types[tensor.name]):
                bar.update(file.write(chunk.data))
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
        file.seek(digest_at)
        file.write(digest.result().encode())


def _write_header(
    plan: Plan, types: Mapping[str, str], sizes: Mapping[str, int], path: Path, architecture: str
) -> None:
    origin = provenance(plan.checkpoint, _PENDING_DIGEST)
    entries = {
        "general.name": origin["ggml_parity.source"],
        "general.file_type": weight_types.FILE_TYPES[weight_types.main_type(plan, types)],
        **origin,
        **plan.labels,
        **plan.metadata,
    }
    if not set(types.values()) <= set(weight_types.FLOATS):
        entries["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    with contextlib.closing(gguf.GGUFWriter(path, architecture)) as writer:
        for key, value in entries.items():
            if isinstance(value, bool | int | float | str):
                writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
            elif value:
                writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, _ITEM_TYPES[type(value[0])])
        for tensor in plan.tensors:
            stored = weight_types.ggml_type(types[tensor.name])
            writer.add_tensor_info(
                tensor.name, tensor.shape, np.dtype(np.float32), sizes[tensor.name], stored
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
