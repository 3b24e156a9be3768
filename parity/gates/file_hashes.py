"""What a model file is held to by hash, since no tap shows a decoder, a tokenizer or an unused table row."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from convert.formats.embedding_table import NAME as TABLE_NAME
from convert.formats.gguf_reader import GgufFile
from parity import cache
from parity.models.model import Model
from parity.verdict.result import Problem

# Computed from a formula, so another converter or processor may round them otherwise. The first tap shows them.
_COMPUTED = ("frontend.mel_filterbank", "frontend.window")
_MEANINGFUL = ("general.architecture", "general.languages")


@dataclass(frozen=True)
class Held:
    tensors: dict[str, str] = field(default_factory=dict)  # name -> "TYPE HASH"
    metadata: dict[str, str] = field(default_factory=dict)

    def retyped(self, found: "Held") -> list[Problem]:
        """One problem for each change of type, however many tensors it struck."""
        changes: dict[tuple[str, str], list[str]] = {}
        for name, frozen in self.tensors.items():
            types = (_type(found.tensors.get(name, frozen)), _type(frozen))
            if types[0] != types[1]:
                changes.setdefault(types, []).append(name)
        return [
            Problem(
                first + f" and {len(others)} more" * bool(others),
                f"stored as {now}, but frozen as {then}; if that is meant, run parity freeze",
            )
            for (now, then), (first, *others) in changes.items()
        ]

    def changed(self, found: "Held") -> list[Problem]:
        return [*_changed(self.tensors, found.tensors), *_changed(self.metadata, found.metadata)]


def _type(entry: str) -> str:
    return entry.rpartition(" ")[0]


def _changed(frozen: Mapping[str, str], found: Mapping[str, str]) -> Iterator[Problem]:
    for name in {**frozen, **found}:
        if name not in found:
            yield Problem(name, "is missing")
        elif name not in frozen:
            yield Problem(name, "was not in the file that was frozen")
        elif found[name] != frozen[name] and _type(found[name]) == _type(frozen[name]):
            yield Problem(name, "differs from the file that was frozen")


def _hash(description: object, data: bytes | memoryview = b"") -> str:
    state = hashlib.sha256(json.dumps(description).encode())
    state.update(data)
    return state.hexdigest()[:16]


def _describes_origin(key: str) -> bool:
    return key.startswith(("general.", "ggml_parity.", "quantize.")) and key not in _MEANINGFUL


def held(model: Model) -> Held:
    if model.job.engine_name == "onnxruntime":
        table = model.onnx.with_name(TABLE_NAME)
        return Held({TABLE_NAME: cache.file_digest(table)[:16]} if table.exists() else {})
    if not model.uses_gguf:
        return Held()
    file = GgufFile(model.gguf)
    tensors = {
        name: f"{record.type} {_hash(record.shape, b'' if name in _COMPUTED else file.raw(name))}"
        for name, record in file.tensors.items()
    }
    metadata = {
        key: _hash([file.value_types[key], value])
        for key, value in file.metadata.items()
        if not _describes_origin(key)
    }
    return Held(tensors, metadata)
