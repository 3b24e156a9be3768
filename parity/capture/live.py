"""A graph that a program is holding still. native/src/capture/capture.c is the other side."""

import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, NoReturn

import numpy as np

from dumps.format import Array
from parity.errors import EngineCrash
from parity.graph.store import Stored
from parity.graph.tensor import Frame, Tensor

_DESCRIBE, _READ, _RUN_TO, _LOCATE = range(4)
_INPUT, _OUTPUT, _COMPUTE = 1, 2, 16  # a tensor's flags
_FOR_WEIGHTS, _FOR_COMPUTING = 1, 2  # a buffer's usage
_OF_GGML = ("libggml", "ggml-parity-capture")
_OF_A_BINDING = (
    "libffi",
    "_ctypes",
    "_cffi",
    "libpython",
    "python",
    "libc.so",
)  # these say nothing of a port
_MOST_FRAMES, _AT_ONCE = 4, 256
_SOURCES = slice(38, 48)  # of a description's fields
_COPIES = "repacked-weights"


class Unreadable(Exception):
    """The program's ggml cannot be looked into. The arguments are the library's word for why, and a detail."""


class Live:
    def __init__(self, channel: IO[bytes], lost: Callable[[], NoReturn], frames: dict[int, Frame]) -> None:
        """`lost` is called if the program stops answering. `frames` are those located so far."""
        self._channel, self._lost, self._frames = channel, lost, frames
        self._tensors: dict[int, Tensor] = {}
        self._handles: dict[Tensor, int] = {}
        self._copies: dict[
            Tensor, tuple[Path, int]
        ] = {}  # of repacked weights, which go when the program does
        self._flags: dict[Tensor, int] = {}
        self._ended = False
        self.before_going_on: Callable[[], object] = lambda: None
        kind, detail, *handles = self._line()
        if kind != "graph":
            raise Unreadable(kind, detail)
        self._in_graph = set(map(int, handles))
        self._described: dict[int, list[str]] = {}
        self._describe(map(int, handles))
        self._describe(int(each) for fields in [*self._described.values()] for each in fields[_SOURCES])
        nodes = [self._tensor(int(each)) for each in handles]
        # A graph may hold several ways to its input, and compute only one. An older ggml computes every node.
        self.nodes = [each for each in nodes if self._flags[each] & _COMPUTE] or nodes

    def read(self, root: Tensor, start: int, size: int) -> Array:
        if root in self._copies:
            return Stored(root.type, size, self._copies[root]).data(start, size)
        data = np.empty(size, np.uint8)
        if size:
            self._ask(_READ, self._handles[root], offset=start, size=size)
            if self._guarded(lambda: self._channel.readinto(data.data)) != size:  # type: ignore[attr-defined]
                self._lost()
        return data

    def run_to(self, node: Tensor | None) -> None:
        """Have it compute up to this node, or to its end."""
        if self._ended:
            return
        self._ask(_RUN_TO, self._handles[node] if node else 0)
        kind, detail = self._line()
        self._ended = kind == "end"
        if self._ended and int(detail):
            raise EngineCrash(f"could not compute a graph to its end: ggml's status is {detail}")
        if self._ended and node:
            raise EngineCrash(f"ended a graph without computing its {node.op} node {node.name}".rstrip())
        if node:
            node.device = detail

    def finish(self) -> None:
        last, self.before_going_on = self.before_going_on, lambda: None
        last()

    def _guarded(self, call: Callable[[], object]) -> object:
        try:
            return call()
        except OSError:
            self._lost()

    def _ask(self, what: int, *subjects: int, offset: int = 0, size: int = 0) -> None:
        self._guarded(
            lambda: self._channel.write(
                b"".join(struct.pack("=4q", what, each, offset, size) for each in subjects)
            )
        )
        self._guarded(self._channel.flush)

    def _describe(self, handles: Iterable[int]) -> None:
        """So few are asked at once that the questions never wait for the answers to be read."""
        new = [each for each in dict.fromkeys(handles) if each and each not in self._described]
        for start in range(0, len(new), _AT_ONCE):
            self._ask(_DESCRIBE, *new[start : start + _AT_ONCE])
            self._described |= {each: self._line() for each in new[start : start + _AT_ONCE]}

    def _line(self) -> list[str]:
        line = self._guarded(self._channel.readline)
        if not (isinstance(line, bytes) and line.endswith(b"\n")):
            self._lost()
        return line.decode(errors="surrogateescape").split("\t")[:-1]

    def _tensor(self, handle: int, described: bool = False) -> Tensor:
        """A tensor outside the graph counts only as memory, unless a custom node is `described` by it."""
        if handle in self._tensors:
            return self._tensors[handle]
        self._describe([handle])
        op, type, name, path, *rest = self._described[handle]
        place, values, size, flags, usage, repacked, memory, view_of, offset, same_as, *numbers = map(
            int, rest
        )
        if same_as and not op:  # a scheduler's copy
            return self._tensors.setdefault(handle, self._tensor(same_as))
        if repacked and not (path or view_of):
            raise Unreadable("repacked", name)
        shape, strides = tuple(numbers[3::-1]), tuple(numbers[7:3:-1])
        op = op if described or handle in self._in_graph else ""
        tensor = self._tensors[handle] = Tensor(op, type.lower(), shape, strides, name=name)
        self._handles[tensor], self._flags[tensor] = handle, flags
        tensor.params, tensor.block, tensor.offset = (
            struct.pack("=16i", *numbers[8:24]),
            (values, size),
            offset,
        )
        tensor.is_input, tensor.is_output = bool(flags & _INPUT), bool(flags & _OUTPUT)
        tensor.is_weight, tensor.place = usage == _FOR_WEIGHTS, (Path(path), place) if path else None
        if tensor.place and tensor.place[0].name == _COPIES:
            self._copies[tensor], tensor.place = tensor.place, None
        if memory and usage != _FOR_COMPUTING and not tensor.is_input:
            tensor.lasting = memory, tensor.type, shape
            tensor.stamp = path, place  # with no file, the library gives a stamp as the place
        tensor.view_of = self._tensor(view_of, described) if view_of else None
        if op:
            tensor.sources = tuple(self._tensor(each, described) if each else None for each in numbers[24:34])
            tensor.same_as = self._tensor(same_as, described=True) if same_as else None
            tensor.frames = self._outside_ggml(numbers[34:])
        return tensor

    def _outside_ggml(self, addresses: list[int]) -> tuple[Frame, ...]:
        found = list[Frame]()
        for address in addresses:
            if address not in self._frames:
                self._ask(_LOCATE, address)
                library, base, symbol = self._line()
                self._frames[address] = Frame(library, int(base), address, symbol)
            name = Path(self._frames[address].library).name
            if name.startswith(_OF_A_BINDING) or len(found) == _MOST_FRAMES:
                break
            found += () if name.startswith(_OF_GGML) else [self._frames[address]]
        return tuple(found)
