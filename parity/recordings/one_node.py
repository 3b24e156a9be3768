"""Writes a recording of one node, from any run that can be stopped at it."""

import json
import struct
import zlib
from pathlib import Path
from typing import IO

from convert.system.atomic import atomic_output
from parity.graph.tensor import VIEWS, Tensor
from parity.graph.watching import Running, bytes_of
from parity.recordings.file import MAGIC, VERSION


class _Writer:
    def __init__(self, file: IO[bytes], live: Running) -> None:
        self.file, self.live, self.crc, self.numbers = file, live, 0, dict[Tensor | None, int]({None: -1})

    def say(self, *line: object) -> None:
        text = json.dumps(line, separators=(",", ":")).encode() + b"\n"
        self.crc = zlib.crc32(text, self.crc)
        self.file.write(text)

    def describe(self, tensor: Tensor | None, is_node: bool = False) -> int:
        if tensor and tensor not in self.numbers:
            root = self.describe(tensor.view_of)
            sources = [self.describe(None if each is tensor else each) for each in tensor.sources if is_node]
            named = ("node", tensor.op) if is_node else ("leaf", "")
            self.numbers[tensor] = number = len(self.numbers) - 1
            sizes = *tensor.shape[::-1], *tensor.strides[::-1], *struct.unpack("=16i", tensor.params)
            self.say(
                *named,
                tensor.type,
                tensor.name,
                0,
                0,
                number,
                root,
                tensor.offset,
                *sizes,
                *[*sources, *[-1] * 10][:10],
            )
        return self.numbers[tensor]

    def keep(self, tensor: Tensor) -> None:
        start, data = bytes_of(self.live, tensor)
        crc = zlib.crc32(data.data)
        self.say("bytes", len(data), crc, 0)
        position = self.file.tell()
        self.file.write(data.data)
        self.say("holds", self.numbers[tensor.root], start, len(data), -1, position, crc)


def write_node(live: Running, index: int, machine: str, path: Path) -> None:
    """`live` has not started."""
    node = live.nodes[index]
    for each in (each for each in live.nodes[:index] if each.op and each.op not in VIEWS and each.size):
        live.run_to(each)
    with atomic_output(path) as partial, partial.open("wb") as file:
        out = _Writer(file, live)
        for line in ((MAGIC, VERSION), ("pass", 1, machine), ("graph", 0)):
            out.say(*line)
        number = out.describe(node, is_node=True)
        for source in node.sources[: {"CPY": 1, "SET_ROWS": 2}.get(node.op)]:
            if source and source.size:
                out.keep(source)
        live.run_to(node)
        axis, places = node.kept or (3, ())
        out.say("ran", number, node.device, 3 - axis, *places)
        out.keep(node)
        out.say("end", 0, out.crc)
