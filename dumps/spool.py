"""Named arrays that go to disk once a process holds many, so that a large model's taps need little memory."""

import contextlib
import itertools
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path

import numpy as np

from dumps.format import Array

IN_MEMORY = 160 << 20  # bytes, of all spools together


class Spool(MutableMapping[str, Array]):
    """Its arrays are not to be changed in place: one that is on disk is read anew each time."""

    _in_memory = 0
    _numbers = itertools.count()

    def __init__(
        self, arrays: Mapping[str, Array] | Iterable[tuple[str, Array]] = (), on_disk: bool = False
    ) -> None:
        self._room = 0 if on_disk else IN_MEMORY
        self._entries: dict[str, Array | Path] = {}
        self._folder: Path | None = None
        self.shapes: dict[str, tuple[int, ...]] = {}
        weakref.finalize(self, Spool._release, self._entries.values())
        self.update(arrays)

    def __setitem__(self, name: str, value: Array) -> None:
        if name in self:
            Spool._release([self._entries[name]])
        self.shapes[name] = value.shape
        if Spool._in_memory + value.nbytes <= self._room:
            self._entries[name] = value
            Spool._in_memory += value.nbytes
            return
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="parity-"))
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        path = self._entries[name] = self._folder / f"{next(self._numbers)}.npy"
        np.save(path, value)

    def __getitem__(self, name: str) -> Array:
        entry = self._entries[name]
        return np.asarray(np.load(entry)) if isinstance(entry, Path) else entry

    def __delitem__(self, name: str) -> None:
        Spool._release([self._entries.pop(name)])
        del self.shapes[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def reorder(self, names: Iterable[str]) -> None:
        for name in filter(self.__contains__, names):
            self._entries[name], self.shapes[name] = self._entries.pop(name), self.shapes.pop(name)

    @staticmethod
    def _release(entries: Iterable[Array | Path]) -> None:
        for entry in entries:
            if isinstance(entry, Path):
                with contextlib.suppress(OSError):
                    entry.unlink()
            else:
                Spool._in_memory -= entry.nbytes
