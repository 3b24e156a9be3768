"""A hash of all that a graph computes: its operations, how they are joined, and the bytes of its leaves."""

import hashlib
from collections.abc import Collection

from parity.graph.flow import Graph
from parity.graph.values import Copied, Leaf, Node, State, Value, View


def outline(value: Value) -> tuple[object, ...]:
    """What it does, whatever it reads. A custom node's parameters are addresses."""
    tensor, custom = value.tensor, isinstance(value, Node) and (bool(value.parts) or value.is_opaque)
    layouts = [value.layout, *(each.layout for each in value.patches)] if isinstance(value, State) else []
    layouts += [value.layout] if isinstance(value, View) else []
    params = tensor.params if isinstance(value, Node) and not custom else b""
    return type(value).__name__, tensor.op, tensor.type, value.shape, params, layouts


class Digest:
    """Of a run's graphs so far."""

    def __init__(self) -> None:
        self._hash, self._numbers = hashlib.sha256(), dict[Value, int]()

    def add(self, graph: Graph, judged: Collection[Value] = ()) -> str:
        """What the leaves among `judged` hold does not count."""
        for value in (each for each in graph.values if each not in self._numbers):
            self._numbers[value] = len(self._numbers)
            sources = [self._numbers[each] if each else None for each in value.sources]
            self._hash.update(repr([outline(value), sources, value in graph.flagged]).encode())
            if isinstance(value, Leaf) and value not in judged:
                self._hash.update(value.stored.data().data)
            for copy in value.copies if isinstance(value, Copied) else ():
                self._hash.update(copy.at.tobytes() + copy.found.tobytes())
        return self._hash.hexdigest()
