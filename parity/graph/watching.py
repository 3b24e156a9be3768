"""Runs a program's graph a node at a time, and reads what it really gets."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Protocol

import numpy as np

from dumps.format import Array
from parity.graph.flow import Flow, Graph, Source, values_at
from parity.graph.store import parked
from parity.graph.tensor import Layout, Tensor
from parity.graph.values import Copied, Node, Value, row_places

Real = Callable[[Value], Array]  # what the program holds for a value
Listener = Callable[[Node, Real, Array], None]  # a node, the way to its inputs, and its real result


class Running(Source, Protocol):
    def run_to(self, node: Tensor | None) -> None: ...


def bytes_of(live: Source, tensor: Tensor) -> tuple[int, Array]:
    """Where it starts in its root, and all from there to its end."""
    root, layout = tensor.root, tensor.layout
    start = root.bytes_for(layout.offset)
    return start, live.read(root, start, root.bytes_for(layout.end - layout.offset))


def behind(values: Iterable[Value]) -> set[Node]:
    """The nodes that the program runs and that these values are, or are made from with no such node between."""
    found, seen, waiting = set[Node](), set[Value](), list(values)
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            if isinstance(value, Node) and not value.is_part:
                found.add(value)
            else:
                waiting += value.reads
    return found


def watch(
    flow: Flow, graph: Graph, live: Running, wanted: Collection[Value] = (), listener: Listener | None = None
) -> dict[Value, Array]:
    """Run the graph, and give the real values of `wanted` and of its results. The flow keeps what later graphs need.

    With a listener, every node is read. Else the graph stops only at nodes that will not outlive it.
    """
    needs = {value: behind([value]) for value in (*wanted, *graph.results)}
    patches = {patch.node: patch for patch in graph.patches}
    lasting = behind(graph.results) | patches.keys()
    needed = lasting.union(*needs.values(), (node for node in graph.nodes if listener or node.is_opaque))
    needed |= behind(node.reads[1] for node in needed if node.tensor.op == "SET_ROWS")
    order = sorted(
        (node for node in graph.nodes if node in needed), key=lambda node: not listener and node in lasting
    )
    inputs = {node: behind(node.reads) if listener else set() for node in order}
    readers = Counter(node for each in (*inputs.values(), *needs.values()) for node in each)
    places, ready = {node: place for place, node in enumerate(order)}, defaultdict[int, list[Value]](list)
    for value, nodes in needs.items():
        ready[max((places.get(node, -1) for node in nodes), default=-1)].append(value)
    held, kept = dict[Node, Array](), dict[Value, Array]()

    def real(value: Value) -> Array:
        if isinstance(value, Node) and not value.is_part:
            return held[value] if value in held else _kept(value)
        if isinstance(value, Copied):
            return real(value.reads[0])
        return value.compute([source and real(source) for source in value.sources], np.float32)

    def settle(place: int, read: Iterable[Node]) -> None:
        for value in ready[place]:
            kept[value] = parked(real(value))
        done = [*read, *(node for value in ready[place] for node in needs[value])]
        readers.subtract(done)
        for node in (each for each in (*done, *order[place : place + 1]) if readers[each] <= 0):
            held.pop(node, None)

    settle(-1, ())
    for place, node in enumerate(order):
        live.run_to(None if not listener and node in lasting else node.tensor)
        rows = real(node.reads[1]) if node.tensor.op == "SET_ROWS" else None
        held[node] = _result(live, node, rows)
        if node.is_opaque or node in patches or held[node].dtype.kind == "i":
            node.real = parked(held[node])
        if node in patches:
            patches[node].real_rows = rows
        if listener:
            listener(node, real, held[node])
        settle(place, inputs[node])
    live.run_to(None)
    flow.results.real |= {each: kept[each] for each in graph.results}
    return kept


def _kept(node: Node) -> Array:
    assert node.real is not None, "what a later graph reads is kept"
    return node.real


def _result(live: Source, node: Node, rows: Array | None) -> Array:
    layout = node.tensor.layout
    if rows is None or not rows.size:
        return (
            values_at(live, node.tensor.root, layout)
            if node.tensor.size and all(node.shape)
            else np.zeros(node.shape, np.float32)
        )
    first, last = int(rows.min()), int(rows.max())
    shape = (*layout.shape[:2], last - first + 1, layout.shape[3])
    written = values_at(
        live, node.tensor.root, Layout(shape, layout.strides, layout.offset + first * layout.strides[2])
    )
    return np.asarray(written[row_places(shape, rows - first)])
