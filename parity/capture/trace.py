"""Reads what the capture library has written: native/src/capture/capture.c describes the folder."""

import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from convert.checkpoint.containers import numpy_type
from parity.capture.candidates import Candidate

_TYPES = {0: "float32", 1: "float16", 26: "int32", 30: "bfloat16"}  # ggml's numbers


class CaptureFolder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._read = folder, 0
        self._pending: list[list[str]] = []
        self.graphs = 0
        self.stopped: tuple[str, str] | None = None  # why the library ended the program, and a detail

    @property
    def loaded(self) -> bool:
        return (self._folder / "index").exists()

    @property
    def size(self) -> int:
        values = self._folder / "values"
        return values.stat().st_size if values.exists() else 0

    def finished_graphs(self) -> Iterator[tuple[int, list[Candidate]]]:
        """Those since the last call, each with its tensors."""
        for kind, *fields in self._new_lines():
            if kind == "tensor":
                self._pending.append(fields)
            elif kind == "stop":
                self.stopped = fields[0], fields[1]
            elif kind == "graph":
                self.graphs += 1
                tensors, self._pending = self._pending, []
                graph, nodes = map(int, fields[0].split())
                yield graph, [self._candidate(graph, nodes, *each) for each in tensors]

    def _new_lines(self) -> list[list[str]]:
        if not self.loaded:
            return []
        with (self._folder / "index").open("rb") as index:
            index.seek(self._read)
            text = index.read()
        whole = text[: text.rfind(b"\n") + 1]
        self._read += len(whole)
        return [line.split("\t") for line in whole.decode(errors="replace").splitlines()]

    def _candidate(self, graph: int, nodes: int, numbers: str, operation: str, name: str) -> Candidate:
        node, read_later, type, offset, size, *axes = map(int, numbers.split())
        start = offset - offset % mmap.ALLOCATIONGRANULARITY
        with (self._folder / "values").open("rb") as file:
            data = mmap.mmap(file.fileno(), offset - start + size, access=mmap.ACCESS_READ, offset=start)
        value = np.ndarray(axes[::2], numpy_type(_TYPES[type]), data, offset - start, axes[1::2])
        where = f"graph {graph}, node {node} {operation}" if node >= 0 else f"graph {graph}, leaf {-node}"
        own_name = name.strip() and not name.startswith(("node_", "leaf_", " "))  # ggml makes those up
        return Candidate(
            f"{where} {name}" if own_name else where,
            value,
            (graph,),
            (nodes, node),
            bool(read_later),
            operation,
        )
