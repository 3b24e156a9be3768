"""The dump format: one safetensors file, a tensor per tap, and a versioned manifest in its metadata."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from dumps.errors import DumpError

Array = NDArray[Any]

MANIFEST_KEY = "ggml_parity"
VERSION = 3
_TEXT_FIELDS = ("arch", "engine", "device", "precision", "input_hash", "model_hash", "gguf_hash")


@dataclass
class Dump:
    """Tensors in execution order. `manifest` says what made them; it is empty for a file of another tool."""

    tensors: dict[str, Array]
    manifest: dict[str, Any] = field(default_factory=dict)

    @property
    def promised(self) -> list[str]:
        """The taps that the writer listed. One that is listed and absent was lost, not left out."""
        return list(self.manifest.get("order", self.tensors))

    def to_bytes(self) -> bytes:
        manifest = {**self.manifest, "version": VERSION, "order": list(self.tensors)}
        tensors = {
            name: np.ascontiguousarray(value, np.int64 if value.dtype.kind in "iub" else np.float32)
            for name, value in self.tensors.items()
        }
        return safetensors.numpy.save(tensors, {MANIFEST_KEY: json.dumps(manifest, allow_nan=False)})


def read_manifest(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    if MANIFEST_KEY not in metadata:
        return {}
    try:
        manifest = json.loads(metadata[MANIFEST_KEY])
    except (ValueError, RecursionError):
        manifest = None
    version = manifest.get("version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise DumpError(
            f"{path} is a version {version} dump, and this ggml-parity reads up to version {VERSION}.\n"
            "Upgrade ggml-parity."
        )
    if version not in range(1, VERSION + 1) or not _well_formed(manifest):
        raise DumpError(f"{path} has a damaged manifest.\nWrite the dump again.")
    return dict(manifest)


def _well_formed(manifest: dict[str, Any]) -> bool:
    order = manifest.get("order")
    return (
        isinstance(order, list)
        and all(isinstance(name, str) for name in order)
        and all(isinstance(manifest.get(key), str | None) for key in _TEXT_FIELDS)
        and all(
            isinstance(manifest.get(key, {}), dict)
            for key in ("options", "versions", "floors", "work_floors", "skips", "ties")
        )
        and isinstance(manifest.get("allow", []), list)
    )
