"""A recording's lines, checked, and the bytes that they point to. Nothing in it is run."""

import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NoReturn

from parity.errors import ParityError

MAGIC, VERSION = "ggml-parity recording", 1
_LONGEST_LINE, _MOST_GRAPHS = 2048, 1 << 22
# What follows each kind of line: texts, and integers.
_FIELDS = {MAGIC: "i", "pass": "it", "model": "ti", "bytes": "iii", "graph": "i", "leaf": "t{3}i{39}"}
_FIELDS |= {"node": "t{3}i{39}", "holds": "i{6}", "ran": "itii*", "results": "", "end": "ii"}
Line = list[Any]


@dataclass(frozen=True)
class Blob:
    model: tuple[str, int] | None  # the name and size of the file that holds it, if not the recording
    position: int
    size: int
    crc: int


@dataclass
class Listing:
    """Of one graph in one pass."""

    number: int
    models: Sequence[tuple[str, int]]
    lines: list[Line] = field(default_factory=list)
    status: int = 0


class RecordingFile:
    def __init__(self, path: Path, model: Path | None = None) -> None:
        """A model file is sought at `model`, beside that, beside the recording, and in the current folder."""
        self.path, self._model, self.machine = path, model, ""
        self.passes: list[dict[int, Listing]] = []
        self._sound: set[Blob] = set()
        if not path.is_file():
            raise ParityError(f"{path} is not a file.\nPass what `parity record` wrote.")
        self.size = path.stat().st_size
        with path.open("rb") as file:
            self._sort(self._lines(file))
        self.models = {each for graphs in self.passes for graph in graphs.values() for each in graph.models}

    def damaged(self, why: str) -> NoReturn:
        raise ParityError(f"{self.path} is damaged: {why}.\nCopy it again, or record it again.")

    def _lines(self, file: IO[bytes]) -> Iterator[Line]:
        crc = 0
        if not file.read(len(MAGIC) + 4) == f'["{MAGIC}",'.encode():
            raise ParityError(
                f"{self.path} is no recording.\nPass what `parity record` wrote, or a model file as --file."
            )
        file.seek(0)
        while text := file.readline(_LONGEST_LINE):
            line = _parsed(text) or self.damaged(f"the line that ends at byte {file.tell()} cannot be read")
            if line[0] == MAGIC and line[1] != VERSION:
                raise ParityError(
                    f"{self.path} is a recording of version {line[1]}, and this reads {VERSION}.\nUpdate ggml-parity."
                )
            if line[0] == "end" and line[2] != crc:
                self.damaged(f"the graph that ends at byte {file.tell()} has the wrong checksum")
            crc = 0 if line[0] == "end" else zlib.crc32(text, 0 if line[:2] == ["pass", 2] else crc)
            if line[0] == "bytes":
                if not 0 <= line[1] <= self.size - file.tell():
                    self.damaged("it is cut short")
                file.seek(line[1], 1)
            elif line[0] != MAGIC:
                yield line

    def _sort(self, lines: Iterator[Line]) -> None:
        graph, models = None, list[tuple[str, int]]()
        for line in lines:
            if graph and line[0] == "end":
                graph.status, graph = line[1], None
            elif graph and line[0] not in ("pass", "model", "graph"):
                graph.lines.append(line)
            elif not graph and line[0] == "pass" and line[1] == len(self.passes) + 1 <= 2:
                self.passes.append({})
                self.machine, models = line[2], []
            elif not graph and line[0] == "model":
                models.append((line[1], line[2]))
            elif (
                not graph
                and line[0] == "graph"
                and self.passes
                and max(self.passes[-1], default=-1) < line[1] < _MOST_GRAPHS
            ):
                graph = self.passes[-1][line[1]] = Listing(line[1], models)
            else:
                self.damaged(f"a line of the kind {line[0]} is out of place")
        if graph:
            self.damaged(f"it ends inside graph {graph.number}, where the program may have crashed")
        if not (self.passes and self.passes[0]):
            self.damaged("it holds no graph")

    def place_of(self, blob: Blob) -> tuple[Path, int]:
        """Once its bytes have been found sound."""
        if blob not in self._sound:
            list(self.read([blob]))
        return self._holder(blob), blob.position

    def read(self, blobs: Iterable[Blob]) -> Iterator[bytes]:
        for _, alike in itertools.groupby(blobs, lambda each: each.model):
            with (path := self._holder((together := list(alike))[0])).open("rb") as file:
                yield from (self._checked(blob, file, path) for blob in together)

    def _checked(self, blob: Blob, file: IO[bytes], path: Path) -> bytes:
        size = blob.model[1] if blob.model else self.size
        if not 0 <= blob.position <= blob.position + blob.size <= size:
            self.damaged("it points past the end of a file")
        file.seek(blob.position)
        data = file.read(blob.size)
        if blob not in self._sound and zlib.crc32(data) != blob.crc:
            if not blob.model:
                self.damaged(f"the bytes at {blob.position} have the wrong checksum")
            raise ParityError(
                f"{path} is not the file that {self.path} was recorded with.\nPass that as --file."
            )
        self._sound.add(blob)
        return data

    def _holder(self, blob: Blob) -> Path:
        if not blob.model:
            return self.path
        name, size = blob.model
        folders = [*([self._model.parent] if self._model else []), self.path.parent, Path()]
        places = [self._model, *(folder / name for folder in folders if re.fullmatch(r"[^/\0]{1,200}", name))]
        if found := next(
            (each for each in places if each and each.is_file() and each.stat().st_size == size), None
        ):
            return found
        raise ParityError(
            f"{self.path} needs the model file {name}, of {size:,} bytes.\nPut it in the same folder, or pass it as --file."
        )


def _parsed(text: bytes) -> Line | None:
    try:
        line = json.loads(text.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    if not (text.endswith(b"\n") and isinstance(line, list) and line and isinstance(line[0], str)):
        return None
    kinds = "".join(
        "t" if isinstance(each, str) else "i" if type(each) is int and abs(each) < 1 << 64 else "?"
        for each in line[1:]
    )
    return line if line[0] in _FIELDS and re.fullmatch(_FIELDS[line[0]], kinds) else None
