"""A recorded graph, which answers as the running one did. Bytes that were not kept read as NaN."""

import math
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import gguf
import numpy as np

from dumps.format import Array
from parity.errors import EngineCrash, ParityError
from parity.graph import operations
from parity.graph.tensor import COPIES, UNKNOWN, VIEWS, Tensor
from parity.recordings.file import Blob, Line, Listing, RecordingFile

_INPUT, _OUTPUT = 1, 2  # a tensor's flags
_FOR_WEIGHTS, _FOR_COMPUTING = 1, 2  # a buffer's usage
_MOST_VALUES, _VALUES_A_BYTE = 1 << 31, 256  # of one tensor; and for each byte of the files


class _Seen(NamedTuple):
    time: float  # how many nodes had run
    offset: int
    blob: Blob


class Recorded:
    def __init__(self, file: RecordingFile, listing: Listing, fill: int = UNKNOWN) -> None:
        self._file, self._listing, self._fill = file, listing, fill
        self.tensors, self.nodes = list[Tensor](), list[Tensor]()
        self.marks: tuple[int, ...] = ()  # equal in both passes if its results are
        self.before_going_on: Callable[[], object] = lambda: None
        self._seen, self._ran = defaultdict[Tensor, list[_Seen]](list), dict[Tensor, tuple[int, str]]()
        self._most = min(_MOST_VALUES, _VALUES_A_BYTE * (file.size + sum(size for _, size in file.models)))
        if listing.status:
            raise EngineCrash(f"could not compute a graph to its end: ggml's status is {listing.status}")
        self._time: float = 0
        for kind, *fields in listing.lines:
            if kind in ("leaf", "node"):
                self.tensors.append(self._tensor(fields, kind == "node"))
                self.nodes += self.tensors[-1:] if kind == "node" else ()
            elif kind == "holds":
                self._holds(*fields)
            elif kind == "ran":
                self._has_run(*fields)
            else:
                self._time = math.inf
        self._time = 0
        for weight in (each for each in self.tensors if each.is_weight and not each.op and self._seen[each]):
            _, _, blob = self._seen[weight][0]
            weight.stamp = blob
            weight.place = file.place_of(blob) if blob.size == weight.bytes_for(weight.layout.end) else None

    def _numbered(self, number: int) -> Tensor:
        if not 0 <= number < len(self.tensors):
            self._file.damaged(f"graph {self._listing.number} has no tensor {number}")
        return self.tensors[number]

    def _tensor(self, fields: Line, is_node: bool) -> Tensor:
        op, type, name, flags, usage, memory, view_of, offset, *numbers = fields
        if not (known := gguf.GGMLQuantizationType.__members__.get(type.upper())) and type.upper() != "F32":
            raise ParityError(
                f"{self._file.path} holds a tensor of type {type}, which is newer than this reader.\n"
                "Update the gguf package."
            )
        shape, strides = tuple(numbers[3::-1]), tuple(numbers[7:3:-1])
        tensor = Tensor(op * is_node, type.lower(), shape, strides, name=name, offset=offset)
        tensor.block = gguf.GGML_QUANT_SIZES[known or gguf.GGMLQuantizationType.F32]
        tensor.params = struct.pack("=16I", *(each & 0xFFFFFFFF for each in numbers[8:24]))
        tensor.is_input, tensor.is_output = bool(flags & _INPUT), bool(flags & _OUTPUT)
        tensor.is_weight = usage == _FOR_WEIGHTS
        if usage != _FOR_COMPUTING and not tensor.is_input:
            tensor.lasting = memory, tensor.type, shape
        tensor.view_of = None if view_of == -1 else self._numbered(view_of)
        if tensor.op:
            tensor.sources = tuple(None if each == -1 else self._numbered(each) for each in numbers[24:])
        if min(*shape, *strides, offset) < 0 or max(tensor.size, tensor.layout.end, *shape) > self._most:
            self._file.damaged(f"its tensor {name} has the shape {list(shape[::-1])}, which cannot be")
        root = tensor.root
        if root.view_of or (tensor.size and tensor.layout.end > root.layout.end - root.layout.offset):
            self._file.damaged(f"its view {name} reaches outside its tensor")
        return tensor

    def _holds(self, number: int, offset: int, size: int, model: int, position: int, crc: int) -> None:
        root, models = self._numbered(number), self._listing.models
        if not (0 <= offset < offset + size <= root.bytes_for(root.layout.end) and -1 <= model < len(models)):
            self._file.damaged(f"it has bytes outside its tensor {root.name}")
        self._seen[root].append(
            _Seen(self._time, offset, Blob(None if model < 0 else models[model], position, size, crc))
        )
        self.marks += (crc,) * (self._time == math.inf)

    def _has_run(self, number: int, device: str, dim: int, *places: int) -> None:
        node = self._numbered(number)
        shape = (node.sources[0] or node if node.op in COPIES else node).shape
        rising = list(places) == sorted(set(places))
        if not (
            dim == len(places) == 0
            or (0 < dim < 4 and places and rising and 0 <= places[0] <= places[-1] < shape[3 - dim])
        ):
            self._file.damaged(f"it has rows outside its node {node.name}")
        self._time += 1
        node.kept, self._ran[node] = (3 - dim, places), (int(min(self._time, 1 << 62)), device)

    def require_every_node(self) -> None:
        """Of the first pass."""
        if any(
            each.op and each.op not in VIEWS and each.size and each not in self._ran for each in self.nodes
        ):
            self._file.damaged(f"graph {self._listing.number} lacks the result of a node")

    def leaves(self) -> Iterator[tuple[Tensor, Array]]:
        """Those that own memory, with what that held before the graph."""
        for leaf in (each for each in self.tensors if each.size and not (each.op or each.view_of)):
            yield leaf, self.read(leaf, 0, leaf.bytes_for(leaf.layout.end))

    def gap_in_its_chain(self) -> str:
        """A node's result that a scheduler has copied to another device shows there only as a leaf."""
        copies = (re.fullmatch(r"[^#]+#(.*?)(#\d*)?", each.name) for each in self.tensors if not each.op)
        if {each[1] for each in copies if each} & {each.name for each in self.nodes if each.root.op}:
            return "is split between devices"
        odd = (
            each.op
            for each in self.nodes
            if each.op not in ("", "SET_ROWS", *VIEWS) and not operations.knows(each)
        )
        return next((f"has a {op} node that cannot be computed here" for op in odd), "")

    def read(self, root: Tensor, start: int, size: int) -> Array:
        """Each byte as it was next seen. One that has been written since is not what any node read."""
        if root.is_weight and size and not self._seen[root]:
            raise ParityError(
                f"{self._file.path} lacks the weight {root.name}, which its buffer has repacked.\n"
                "Pass each weight to ggml_parity_note_weight, or build with -DGGML_CPU_REPACK=OFF."
            )
        data, found = np.full(size, self._fill, np.uint8), list[_Seen]()
        for each in self._seen[root]:
            if (
                each.time >= self._time
                and each.offset < start + size
                and start < each.offset + each.blob.size
            ):
                found.append(each)
                if each.offset <= start and start + size <= each.offset + each.blob.size:
                    break
        blobs = self._file.read([each.blob for each in reversed(found)])
        for (_, offset, blob), held in zip(reversed(found), blobs, strict=True):
            first, end = max(offset, start), min(offset + blob.size, start + size)
            data[first - start : end - start] = np.frombuffer(held, np.uint8, end - first, first - offset)
        return data

    def run_to(self, node: Tensor | None) -> None:
        if node and node in self._ran:
            self._time, node.device = self._ran[node]
        elif not node:
            self._time = math.inf

    def finish(self) -> None:
        last, self.before_going_on = self.before_going_on, lambda: None
        last()
