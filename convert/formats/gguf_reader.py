"""Reads a GGUF file: quickly, within stated limits, and with a clear error for each way it can be wrong."""

import contextlib
import os
import re
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf

from convert.checkpoint import bounds
from convert.checkpoint.containers import Array, map_file, mapped_bytes
from convert.errors import ConvertError
from convert.formats import weight_types
from convert.formats.stored import AGAIN, StoredModel, TensorRecord, newer_type
from convert.system.files import refuse_placeholder

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY, _MOST_TYPES = 8, 9, 256
_LENGTH = struct.Struct("<Q")
_STATED = re.compile(rb"\AGGUF.*?general\.architecture\x08\0\0\0(.)\0{7}", re.DOTALL)


def stated_architecture(path: Path) -> str | None:
    """general.architecture, from a file's first bytes alone: its vocabulary is slow to read."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(4096)
            if found := _STATED.match(head):
                return head[found.end() :][: ord(found[1])].decode(errors="replace")
    return None


def split_parts(path: Path) -> list[Path]:
    """All the files of a model, by the name of one."""
    found = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name, re.ASCII)
    numbers = range(1, int(found[2]) + 1) if found else ()
    return [path.with_name(f"{found[1]}-{number:05}-of-{found[2]}.gguf") for number in numbers if found] or [
        path
    ]


class GgufFile(StoredModel):
    """A whole model. One that llama-gguf-split has cut up is opened by its first part."""

    def __init__(self, path: str | os.PathLike[str], *, part: int = 0) -> None:
        super().__init__(Path(path))
        self._map = map_file(self.path)
        self._at = 0
        self._items_left = 4 * bounds.TOKENS
        self._read_header()
        self._parts = [self._map]
        count = self.metadata.get("split.count")
        if isinstance(count, int) and count > 1 and not part:
            self._join(count)

    def stored_bytes(self, record: TensorRecord) -> Array:
        return mapped_bytes(self._parts[record.part], record.offset, record.nbytes)

    def _join(self, count: int) -> None:
        first, *others = paths = split_parts(self.path)
        if len(paths) != count or first != self.path or self.metadata.get("split.no"):
            wanted = first.name if len(paths) == count else f"NAME-00001-of-{count:05}.gguf"
            raise ConvertError(
                f"{self.path} is one of {count} parts. Pass {wanted}, with the others beside it."
            )
        for number, path in enumerate(others, 1):
            if not path.exists():
                raise ConvertError(f"{path} is missing. Put all {count} parts of the model in one folder.")
            other = GgufFile(path, part=number)
            stated = (other.metadata.get("split.no"), other.metadata.get("split.count"))
            if stated != (number, count) or other.tensors.keys() & self.tensors.keys():
                raise ConvertError(f"{path} is not part {number + 1} of {first.name}. {AGAIN}")
            self._parts.append(other._map)
            self.tensors |= {name: replace(record, part=number) for name, record in other.tensors.items()}

    def _read_header(self) -> None:
        head = self._map[:64]
        refuse_placeholder(self.path, head)
        if head.startswith(b"lmgg"):
            raise ConvertError(
                f"{self.path} is in whisper.cpp's own format, not GGUF. Pass it as --file, with --arch whisper."
            )
        if not head.startswith(b"GGUF"):
            raise ConvertError(f"{self.path} is not a GGUF file. Pass the file that `convert` wrote.")
        _, self.version, tensor_count, key_count = self._unpack("4sIQQ")
        if self.version in (1, 2 << 24, 3 << 24):
            kind = "GGUF version 1" if self.version == 1 else "a GGUF for big-endian machines"
            raise ConvertError(
                f"{self.path} is {kind}, and only little-endian 2 and 3 are read. Convert its checkpoint again."
            )
        if self.version not in (2, 3):
            raise self._damaged(f"its version is {self.version}, and only little-endian 2 and 3 can be read")
        self._within(tensor_count, bounds.TENSORS, "tensors")
        self._within(key_count, bounds.METADATA_KEYS, "metadata keys")
        for _ in range(key_count):
            key = self._strings(1)[0]
            if key in self.metadata:
                raise self._damaged(f"the key {key[:80]!r} appears twice")
            self.metadata[key], self.value_types[key] = self._value(key[:80])

        listed = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = self.metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0 or alignment & (alignment - 1):
            raise self._damaged("general.alignment is not a power of two")
        start = self._at + -self._at % alignment
        end = start
        for name, shape, type_name, offset in listed:
            if name in self.tensors:
                raise self._damaged(f"the tensor {name!r} appears twice")
            if start + offset != end + -end % alignment:  # as ggml requires
                raise self._damaged(f"the tensor {name!r} does not follow the one before it")
            record = TensorRecord(
                shape, type_name, weight_types.stored_size(shape, type_name), start + offset
            )
            end = record.offset + record.nbytes
            if end > len(self._map):
                raise ConvertError(f"{self.path} is truncated: it ends before the end of {name!r}. {AGAIN}")
            self.tensors[name] = record

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], str, int]:
        name = self._strings(1)[0]
        (rank,) = self._unpack("I")
        if not 1 <= rank <= 4:
            raise self._damaged(f"the tensor {name[:80]!r} has {rank} axes")
        *sizes, code, offset = self._unpack(f"{rank}QIQ")
        if max(gguf.GGML_QUANT_SIZES) < code < _MOST_TYPES:
            raise newer_type(self.path, name, code)
        if code not in gguf.GGML_QUANT_SIZES:
            raise self._damaged(f"the tensor {name[:80]!r} has the unknown type {code}")
        type_name = gguf.GGMLQuantizationType(code).name.lower()
        if 0 in sizes or sizes[0] % weight_types.block_size(type_name):
            raise self._damaged(f"the tensor {name[:80]!r} cannot have shape {sizes[::-1]} as {type_name}")
        return name, tuple(sizes[::-1]), type_name, offset

    def _value(self, key: str, depth: int = 0) -> tuple[Any, str]:
        """Within an array of arrays, at a `depth`, the value's type is not stored."""
        (code,) = (_ARRAY,) if depth else self._unpack("I")
        count = None
        if code == _ARRAY:
            code, count = self._unpack("IQ")
            self._within(count, min(bounds.TOKENS, self._items_left), f"items in {key!r}")
            self._items_left -= count
            if code == _ARRAY:
                self._within(depth + 1, bounds.DIMENSIONS, f"levels of arrays in {key!r}")
                return [self._value(key, depth + 1)[0] for _ in range(count)], "array[]"
        if code == _STRING:
            items = self._strings(1 if count is None else count)
        elif code in _SCALARS:
            items = list(self._unpack(f"{1 if count is None else count}{_SCALARS[code]}"))
        else:
            raise self._damaged(f"the key {key!r} has the unknown type {code}")
        name = gguf.GGUFValueType(code).name.lower()
        return (items[0], name) if count is None else (items, f"{name}[]")

    def _strings(self, count: int) -> list[str]:
        data, at, items = self._map, self._at, []
        limit = min(len(data), bounds.GGUF_HEADER_BYTES)
        for _ in range(count):
            start = at + 8
            at = start + (_LENGTH.unpack_from(data, at)[0] if start <= limit else 0)
            if at > limit:
                break
            items.append(data[start:at].decode(errors="replace"))
        self._advance(at - self._at)
        return items

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        start = self._at
        self._advance(struct.calcsize(f"<{layout}"))
        return struct.unpack_from(f"<{layout}", self._map, start)

    def _advance(self, size: int) -> None:
        self._at += size
        self._within(self._at, bounds.GGUF_HEADER_BYTES, "bytes of header")
        if self._at > len(self._map):
            raise ConvertError(f"{self.path} is truncated: it ends inside its header. {AGAIN}")

    def _within(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise self._damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")

    def _damaged(self, reason: str) -> ConvertError:
        return ConvertError(f"{self.path} is damaged: {reason}. {AGAIN}")
