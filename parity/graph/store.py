"""The bytes that were read from a program. Large ones lie in a file, and equal ones are kept once."""

import contextlib
import hashlib
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dumps.format import Array
from parity.errors import ParityError
from parity.graph.tensor import decoded

_IN_MEMORY, _PARKED = 1 << 14, 1 << 23  # bytes


@dataclass(frozen=True)
class Stored:
    type: str
    size: int  # in bytes
    where: bytes | tuple[Path, int]  # the bytes themselves, or a file and an offset

    def data(self, start: int = 0, size: int | None = None) -> Array:
        count = self.size - start if size is None else size
        if isinstance(self.where, tuple):
            return np.fromfile(self.where[0], np.uint8, count, offset=self.where[1] + start)
        return np.frombuffer(self.where, np.uint8, count, start)

    def values(self) -> Array:
        return decoded(self.data(), self.type)

    def digest(self) -> str:
        return hashlib.sha256(self.data().data).hexdigest()[:32]


class Store:
    def __init__(self, folder: Path) -> None:
        self._path, self._kept = folder / "values", dict[bytes, int]()

    def keep(self, data: Array, type: str) -> Stored:
        data = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        if len(data) <= _IN_MEMORY:
            return Stored(type, len(data), data.tobytes())
        if (digest := hashlib.sha256(data.data).digest()) not in self._kept:
            with _writing(), self._path.open("ab") as file:
                self._kept[digest] = file.tell()
                file.write(data.data)
        return Stored(type, len(data), (self._path, self._kept[digest]))

    def keep_values(self, values: Array) -> Stored:
        return self.keep(values, f"{values.dtype.kind}{8 * values.itemsize}")


def mark(*arrays: Array) -> tuple[int, ...]:
    """Equal where their bits are."""
    return tuple(zlib.crc32(np.ascontiguousarray(each).data) if each.size else 0 for each in arrays)


def parked(values: Array) -> Array:
    """The same values. Large ones lie in a file, which goes when they do."""
    if values.nbytes < _PARKED:
        return values
    with _writing(), tempfile.TemporaryFile(prefix="parity-") as file:
        file.write(np.ascontiguousarray(values).data)
        file.flush()
        return np.asarray(np.memmap(file, values.dtype, "r", shape=values.shape))


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ParityError(
            f"the program's tensors cannot be written to {tempfile.gettempdir()}: {error.strerror}.\n"
            "Free some space there, or set TMPDIR."
        ) from None
