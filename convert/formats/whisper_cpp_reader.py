"""Reads whisper.cpp's model file: a header, the filterbank, the tokens, and then tensors to the end."""

import os
import struct
from pathlib import Path
from typing import Any

import gguf

from convert.checkpoint import bounds
from convert.checkpoint.containers import Array, map_file, mapped_bytes
from convert.errors import ConvertError
from convert.formats import weight_types
from convert.formats.stored import AGAIN, StoredModel, TensorRecord
from convert.models.bpe import BYTE_ALPHABET
from convert.system.files import refuse_placeholder

MAGIC = b"lmgg"
# The header, in whisper.cpp's words.
_OF_A_SIDE = ("ctx", "state", "head", "layer")
SIZES = ("n_vocab", *(f"n_{side}_{size}" for side in ("audio", "text") for size in _OF_A_SIDE), "n_mels")
FILE_TYPES = {"f32": 0, "f16": 1, "bf16": 24, "q8_0": 7, "q5_0": 8, "q5_1": 9, "q4_0": 2, "q4_1": 3}
FILE_TYPES |= {f"q{bits}_k": 8 + bits for bits in range(6, 1, -1)}
QUANTIZED = 1000 * gguf.GGML_QUANT_VERSION  # added to the file type
FILTERBANK = "frontend.mel_filterbank"  # it has no name in the file
_LONGEST_NAME = 1024


class WhisperCppFile(StoredModel):
    type: str  # of its matrices

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(Path(path))
        self._map, self._at = map_file(self.path), 0
        refuse_placeholder(self.path, self._map[:64])
        if self._map[:4] != MAGIC:
            raise ConvertError(f"{self.path} is not a file of whisper.cpp. Pass its ggml-NAME.bin.")
        self._read_sizes()
        self.metadata["tokens"], self.value_types["tokens"] = [], "string[]"
        if self._at < len(self._map):  # the sizes alone are enough to say what a model is
            self._add(FILTERBANK, self._numbers(2), "f32")
            self._read_tokens()
        while self._at < len(self._map):
            self._within(len(self.tensors) + 1, bounds.TENSORS, "tensors")
            self._read_tensor()

    def stored_bytes(self, record: TensorRecord) -> Array:
        return mapped_bytes(self._map, record.offset, record.nbytes)

    def _read_sizes(self) -> None:
        _, *sizes, code = self._numbers(len(SIZES) + 2)
        self.metadata.update(zip(SIZES, sizes, strict=True), ftype=code)
        self.value_types.update(dict.fromkeys(self.metadata, "uint32"))
        types = {number: name for name, number in FILE_TYPES.items()}
        if code % 1000 not in types or 0 in sizes:  # early llama.cpp and others used the same four bytes
            raise self._damaged("its header is not that of a Whisper model, in a type that whisper.cpp loads")
        self.type = types[code % 1000]
        if self.type not in weight_types.FLOATS and code - code % 1000 != QUANTIZED:
            raise ConvertError(
                f"{self.path} has blocks of quantization version {code // 1000}, which ggml no longer reads. {AGAIN}"
            )

    def _read_tokens(self) -> None:
        (count,) = self._numbers(1)
        self._within(count, bounds.TOKENS, "tokens")
        tokens = self.metadata["tokens"]
        for _ in range(count):
            (length,) = self._numbers(1)
            self._within(self._at + length, bounds.GGUF_HEADER_BYTES, "bytes of header")
            tokens.append(self._take(length).decode("latin-1").translate(BYTE_ALPHABET))

    def _read_tensor(self) -> None:
        rank, length, code = self._numbers(3)
        if not 1 <= rank <= 4:
            raise self._damaged(f"a tensor has {rank} axes")
        self._within(length, _LONGEST_NAME, "bytes in a tensor's name")
        shape, name = self._numbers(rank)[::-1], self._take(length).decode(errors="replace")
        if code not in gguf.GGML_QUANT_SIZES:
            raise self._damaged(f"the tensor {name[:80]!r} has the unknown type {code}")
        self._add(name, shape, gguf.GGMLQuantizationType(code).name.lower())

    def _add(self, name: str, shape: tuple[int, ...], type: str) -> None:
        shown = repr(name[:80])
        if name in self.tensors:
            raise self._damaged(f"the tensor {shown} appears twice")
        if 0 in shape or shape[-1] % weight_types.block_size(type):
            raise self._damaged(f"the tensor {shown} cannot have shape {list(shape)} as {type}")
        self.tensors[name] = record = TensorRecord(
            shape, type, weight_types.stored_size(shape, type), self._at
        )
        self._at += record.nbytes
        if self._at > len(self._map):
            raise ConvertError(f"{self.path} is truncated: it ends before the end of {shown}. {AGAIN}")

    def _numbers(self, count: int) -> tuple[Any, ...]:
        """Read as unsigned, so that a negative one is over every limit."""
        return struct.unpack(f"<{count}I", self._take(4 * count))

    def _take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._map):
            raise ConvertError(f"{self.path} is truncated: it ends inside a header. {AGAIN}")
        return self._map[self._at - size : self._at]

    def _within(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise self._damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")

    def _damaged(self, reason: str) -> ConvertError:
        return ConvertError(f"{self.path} is damaged: {reason}. {AGAIN}")
