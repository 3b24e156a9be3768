"""What is known of a model file, whatever its format."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from convert.checkpoint import Checkpoint
from convert.checkpoint.containers import Array
from convert.errors import ConvertError
from convert.formats import weight_types

AGAIN = "Convert or download it again."


def newer_type(path: Path, name: str, type: object) -> ConvertError:
    return ConvertError(
        f"{path} holds {name:.80} as type {type}, which is newer than this reader. "
        "Update the gguf package, or use a file of another type."
    )


@dataclass(frozen=True)
class TensorRecord:
    shape: tuple[int, ...]  # PyTorch order
    type: str  # "f32", "q4_k", ...
    nbytes: int
    offset: int  # from the start of the file
    part: int = 0  # which file, of a model that is split


class StoredModel:
    """An open model file. A reader fills in the three mappings, and gives `stored_bytes`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}  # plain Python values
        self.value_types: dict[str, str] = {}  # "uint32", "string", "int32[]", ...
        self.tensors: dict[str, TensorRecord] = {}

    def stored_bytes(self, record: TensorRecord) -> Array:
        raise NotImplementedError

    def raw(self, name: str) -> memoryview:
        """The tensor's stored bytes, as a view of the file."""
        return self.rows(name).reshape(-1).data

    def rows(self, name: str) -> Array:
        """The tensor's stored bytes as [rows, bytes in a row]."""
        if name not in self.tensors:
            raise ConvertError(f"{self.path} has no tensor {name}. {AGAIN}")
        record = self.tensors[name]
        return self.stored_bytes(record).reshape(math.prod(record.shape[:-1]), -1)

    def values(self, name: str) -> Array:
        """The tensor as float32, dequantized."""
        rows, record = self.rows(name), self.tensors[name]
        try:
            return weight_types.decode(rows, record.type).reshape(record.shape)
        except NotImplementedError:
            raise ConvertError(
                f"{self.path}: {name} is of type {record.type}, which holds no weights."
            ) from None


@dataclass(frozen=True)
class Mismatch:
    name: str  # a tensor or a metadata key
    message: str


@dataclass(frozen=True)
class Verification:
    checked: int  # tensors
    problems: list[Mismatch]
    types: dict[str, str]  # the file's name for a tensor -> stored type
    lossy: bool  # whether rounding changed any weight that the encoder reads
    stored: Checkpoint  # the checkpoint's values, rounded as the file stores them
    source_types: dict[str, str] = field(default_factory=dict)  # as `types`, by the checkpoint's names
    trusted: list[str] = field(default_factory=list)  # keys that a runtime may read, and nothing settles
    unverified: tuple[str, ...] = ()  # the checkpoint's tensors that cannot be told among the file's
    reordered: tuple[str, ...] = ()  # the file's, whose rows have an order that only a run can judge
    notes: tuple[str, ...] = ()  # for the report


@dataclass(frozen=True)
class Origin:
    """What a file says that it was converted from."""

    source: str | None = None
    digest: str | None = None
    seeded: bool = False
    commit: str | None = None  # of a source on the hub

    @classmethod
    def recorded_in(cls, metadata: Mapping[str, Any]) -> "Origin":
        source, digest, seeded = (
            metadata.get(f"ggml_parity.{key}") for key in ("source", "source_sha256", "seeded")
        )
        text = source.replace("\0", "") if isinstance(source, str) else None
        stated = (digest, metadata.get("ggml_parity.source_commit"))
        digest, commit = (each if isinstance(each, str) else None for each in stated)
        return cls(text, digest, str(seeded).lower() == "true", commit)


@dataclass(frozen=True)
class Fingerprint:
    """Short hashes of all that a runtime acts on, so that a change shows with no checkpoint at hand."""

    tensors: dict[str, tuple[str, str]] = field(default_factory=dict)  # name -> type and hash
    metadata: dict[str, str] = field(default_factory=dict)


def short_hash(description: object, data: bytes | memoryview = b"") -> str:
    state = hashlib.sha256(json.dumps(description).encode())
    state.update(data)
    return state.hexdigest()[:16]
