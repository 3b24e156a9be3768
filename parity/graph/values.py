"""What a graph computes, with its memory taken away: each value is made once, from earlier ones."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dumps.format import Array
from parity.graph import operations
from parity.graph.store import Stored
from parity.graph.tensor import Layout, Shape, Tensor

_numbers = itertools.count()


@dataclass(eq=False, repr=False)
class Value:
    tensor: Tensor
    shape: Shape
    graph: int  # counted from 0, in the order in which the program ran them
    sources: tuple["Value | None", ...] = ()
    number: int = field(default_factory=lambda: next(_numbers), init=False)  # above those of its sources

    @property
    def reads(self) -> list["Value"]:
        return [each for each in self.sources if each]

    def compute(self, sources: Sequence[Any], dtype: type) -> Array:
        """From the arrays of its sources. A value that only moves numbers may keep their type."""
        raise NotImplementedError


@dataclass(eq=False, repr=False, kw_only=True)
class Leaf(Value):
    """What the program held before the graph ran: a weight, an input, a table, or a part of a cache."""

    stored: Stored
    of_state: bool = False  # it is only what lay in memory that graphs write to

    def compute(self, sources: Sequence[Any] = (), dtype: type = np.float32) -> Array:
        return self.stored.values().reshape(self.shape)


@dataclass(eq=False, repr=False, kw_only=True)
class View(Value):
    layout: Layout

    def compute(self, sources: Sequence[Any], dtype: type) -> Array:
        return self.layout.within(np.ascontiguousarray(sources[0]).reshape(-1))


@dataclass(eq=False, repr=False, kw_only=True)
class Node(Value):
    """An operation. That of a node which writes rows into a cache is those rows."""

    index: int  # in its graph; the parts of a custom node have that of the whole
    is_part: bool = False  # of what a custom node says that it computes, so the program never runs it
    parts: Sequence[Value] = ()  # of such a custom node, in order; the last is its only source
    real: Array | None = None  # what the program got, where that is kept

    @property
    def is_opaque(self) -> bool:
        """It cannot be computed here, so what the program got stands in."""
        if self.parts:
            return any(isinstance(each, Node) and each.is_opaque for each in self.parts)
        return self.tensor.op != "SET_ROWS" and not operations.knows(self.tensor)

    def compute(self, sources: Sequence[Any], dtype: type) -> Array:
        if self.is_opaque:  # of a part, nothing is known, and the whole does not read it
            assert self.is_part or self.real is not None
            return np.zeros(self.shape) if self.real is None else self.real
        if self.parts or self.tensor.op == "SET_ROWS":
            return np.asarray(sources[0]).reshape(self.shape)
        return operations.compute(self.tensor, sources, dtype)


@dataclass(eq=False)
class Patch:
    """A node's result, written into a part of another tensor."""

    layout: Layout
    node: Node
    rows: Value | None = None  # the numbers of the rows that it is written to
    real_rows: Array | None = None

    def write(self, flat: Array, start: int, values: Array, rows: Array | None) -> None:
        target = self.layout.within(flat, start)
        if rows is None:
            target[...] = values.reshape(target.shape)
        else:
            target[row_places(target.shape, rows)] = values


def row_places(shape: Shape, rows: Array) -> tuple[Array, Array, Array]:
    """The index at which SET_ROWS writes into a tensor of this shape. Its row numbers repeat over the outer axes."""
    outer, inner = np.arange(shape[0])[:, None], np.arange(shape[1])[None, :]
    return outer[..., None], inner[..., None], rows[0, outer % rows.shape[1], inner % rows.shape[2]]


@dataclass(eq=False, repr=False, kw_only=True)
class State(Value):
    """A view of memory that has been written in parts, such as a cache.

    Its sources are what lay there, and then each patch's values and rows. What an earlier graph wrote counts
    only where the program has left it alone since.
    """

    layout: Layout
    patches: Sequence[Patch]

    def compute(self, sources: Sequence[Any], dtype: type) -> Array:
        layouts = [self.layout, *(patch.layout for patch in self.patches)]
        start, end = min(each.offset for each in layouts), max(each.end for each in layouts)
        before = sources[0].reshape(self.shape)
        kind = dtype if before.dtype.kind == "f" else before.dtype
        flat, real = (
            np.zeros(end - start, kind),
            np.zeros(end - start, before.dtype),
        )  # only what is used takes memory
        writes = list(zip(self.patches, sources[1::2], sources[2::2], strict=True))
        for patch, values, rows in (each for each in writes if each[0].node.graph < self.graph):
            assert patch.node.real is not None
            patch.write(flat, start, values, rows)
            patch.write(real, start, patch.node.real, patch.real_rows)
        seen = self.layout.within(flat, start)
        np.copyto(seen, before, where=self.layout.within(real, start) != before)
        for patch, values, rows in (each for each in writes if each[0].node.graph == self.graph):
            patch.write(flat, start, values, rows)
        return seen.copy()


@dataclass(frozen=True)
class Rows:
    """Rows of an earlier result that the program has copied into an input."""

    found: Array
    at: Array
    transposed: bool  # they are the result's columns


@dataclass(eq=False, repr=False, kw_only=True)
class Copied(Value):
    """An input that holds results of earlier graphs. Its sources are the input itself, and then those."""

    copies: Sequence[Rows]
    transposed: bool  # they were copied into its columns

    def compute(self, sources: Sequence[Any], dtype: type) -> Array:
        turned = turn(sources[0], self.transposed)
        rows: Array = as_rows(turned).astype(dtype)
        for copy, result in zip(self.copies, sources[1:], strict=True):
            rows[copy.at] = as_rows(turn(result, copy.transposed))[copy.found]
        return turn(rows.reshape(turned.shape), self.transposed)


def turn(value: Array, transposed: bool) -> Array:
    return value.swapaxes(-1, -2) if transposed else value


def as_rows(value: Array) -> Array:
    return value.reshape(-1, value.shape[-1])


def ancestry(targets: Iterable[Value], known: Collection[Value] = ()) -> list[Value]:
    """The targets and all that they are computed from, in order. Nothing is sought behind a `known` value."""
    found, waiting = set[Value](), list(targets)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += () if value in known else value.reads
    return sorted(found, key=lambda value: value.number)


Compute = Callable[[Value, Sequence[Any]], Array]


def exactly(value: Value, sources: Sequence[Any]) -> Array:
    return value.compute(sources, np.float64)


def evaluate(
    targets: Iterable[Value], known: Mapping[Value, Array], compute: Compute = exactly
) -> Iterator[tuple[Value, Array]]:
    """Each value of the targets' ancestry. An array is dropped after its last reader, and is never changed."""
    values = ancestry(targets, known)
    readers = Counter(source for value in values if value not in known for source in value.reads)
    held: dict[Value, Array] = {}
    # A weight is read only when it is needed, however long ago it was first seen.
    late = {value for value in values if isinstance(value, Leaf) and readers[value] and value not in known}
    for value in (each for each in values if each not in late):
        if value in known:
            array = known[value]
        else:
            for leaf in (each for each in value.reads if each in late and each not in held):
                held[leaf] = compute(leaf, ())
                yield leaf, held[leaf]
            with np.errstate(all="ignore"):
                array = compute(value, [source and held[source] for source in value.sources])
            readers.subtract(value.reads)
            for source in value.reads:
                if not readers[source] or (source in late and source.tensor.is_weight):
                    held.pop(source, None)
        if readers[value]:
            held[value] = array
        yield value, array
