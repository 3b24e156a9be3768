"""From graphs of tensors to values. Views, work in place and caches all go through the memory that a tensor owns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from dumps.format import Array
from parity.graph.copies import Results
from parity.graph.store import Store, Stored
from parity.graph.tensor import VIEWS, Layout, Tensor, decoded
from parity.graph.values import Copied, Leaf, Node, Patch, State, Value, View


class Source(Protocol):
    """A graph that a program is about to run."""

    @property
    def nodes(self) -> Sequence[Tensor]: ...

    def read(self, root: Tensor, start: int, size: int) -> Array:
        """Bytes of a tensor that owns its memory."""


def values_at(source: Source, root: Tensor, layout: Layout) -> Array:
    """What the program now holds in a view of `root`."""
    size = root.bytes_for(layout.end - layout.offset)
    flat = decoded(source.read(root, root.bytes_for(layout.offset), size), root.type)
    return layout.within(flat, layout.offset)


def matrices_of(node: Tensor) -> list[Tensor]:
    """The source in which an operation takes its weights, if it is a product, a convolution or a lookup."""
    takes = node.op.startswith(("MUL_MAT", "CONV_", "GET_ROWS", "IM2COL"))
    return [each for each in node.sources[:takes] if each]


@dataclass(eq=False)
class Graph:
    number: int
    values: list[Value] = field(default_factory=list)  # in order; a leaf comes before its first reader
    results: list[Value] = field(
        default_factory=list
    )  # those that are flagged as outputs, or that nothing reads
    flagged: list[Value] = field(default_factory=list)
    patches: list[Patch] = field(default_factory=list)  # those that later graphs may read

    @property
    def made(self) -> list[Value]:
        """Its values but for its inputs. Another run of the program has its own in the same places."""
        return [each for each in self.values if not isinstance(each, Leaf | Copied)]

    @property
    def inputs(self) -> list[Value]:
        """Its leaves, or what stands for those that hold earlier results."""
        copied: dict[Value, Value] = {each.reads[0]: each for each in self.values if isinstance(each, Copied)}
        return [copied.get(each, each) for each in self.values if isinstance(each, Leaf)]

    @property
    def nodes(self) -> list[Node]:
        """Those that the program runs."""
        return [each for each in self.values if isinstance(each, Node) and not each.is_part]


@dataclass
class _Memory:
    whole: Value | None = None  # None: what the program held before the graph
    patches: list[Patch] = field(default_factory=list)
    views: dict[Layout, Value] = field(default_factory=dict)  # of what it holds now


class Flow:
    """All the graphs of one run."""

    def __init__(self, store: Store, matrices: bool = True) -> None:
        """Without `matrices` those are not read, so nothing can be computed from them."""
        self.store, self.matrices, self.graphs, self.results = store, matrices, list[Graph](), Results()
        self.taken_as_real: dict[Value, Array] = {}  # what other parts of the program hand to the model
        self.lasting: dict[object, list[Patch]] = {}
        self.leaves: dict[object, Leaf] = {}  # by their memory and contents
        self.weights: dict[object, Leaf] = {}  # by their memory and stamp, so that each is read once

    def add(self, source: Source) -> Graph:
        """It reads every leaf, so the graph must not have started."""
        self.graphs.append(_Builder(self, source, Graph(len(self.graphs))).built())
        return self.graphs[-1]


class _Builder:
    def __init__(self, flow: Flow, source: Source, graph: Graph) -> None:
        self._flow, self._source, self._graph = flow, source, graph
        self._memories: dict[Tensor, _Memory] = {}
        self._made: set[Tensor] = set()
        self._ran = set(source.nodes)  # and the parts of custom nodes so far
        self._unread = (
            set() if flow.matrices else {each.root for node in source.nodes for each in matrices_of(node)}
        )
        self._seen: set[Value] = set()
        self._before: dict[tuple[Tensor, Layout], Leaf] = {}

    def built(self) -> Graph:
        graph, nodes = self._graph, self._source.nodes
        read = {each for node in nodes for each in node.sources}
        for index, node in enumerate(nodes):
            self._perform(node, index)
            written = (
                node.root not in self._made or node.op == "SET_ROWS"
            )  # into a cache, where it is read later
            if node.size and (node.is_output or (node not in read and not written)):
                graph.results.append(self._read(node))
                graph.flagged += graph.results[-1:] if node.is_output else ()
        for root, memory in self._memories.items():
            if root.lasting and root not in self._made and memory.patches:
                self._flow.lasting[root.lasting] = memory.patches
                graph.patches += [each for each in memory.patches if each.node.graph == graph.number]
        return graph

    def _perform(self, tensor: Tensor, index: int, is_part: bool = False) -> None:
        if not tensor.op or tensor.op in VIEWS or not (tensor.size or not tensor.view_of):
            return
        first, parts = len(self._graph.values), list[Value]()
        if tensor.same_as:
            self._describe(tensor.same_as, index)
            sources: tuple[Value | None, ...] = (self._read(tensor.same_as),)
            made = [each for each in self._graph.values[first:] if not isinstance(each, Leaf)]
            parts = [each for each in made if each is not sources[0]] + [each for each in sources if each]
        else:
            # The destination is no operand.
            operands = tensor.sources[: {"CPY": 1, "SET_ROWS": 2}.get(tensor.op)]
            sources = tuple(self._read(each) if each else None for each in operands)
        shape = sources[0].shape if tensor.op == "SET_ROWS" and sources[0] else tensor.shape
        node = self._note(
            Node(tensor, shape, self._graph.number, sources, index=index, is_part=is_part, parts=parts)
        )
        assert isinstance(node, Node)
        if not tensor.view_of:
            self._made.add(tensor)
        self._write(tensor.root, Patch(tensor.layout, node, sources[1] if tensor.op == "SET_ROWS" else None))

    def _describe(self, tensor: Tensor, index: int) -> None:
        """The stock operations behind `tensor` that the program never runs."""
        waiting, order, ran = [(tensor, False)], dict[Tensor, None](), self._ran
        while waiting:
            each, ready = waiting.pop()
            if ready:
                order[each] = None
            elif each.op and each not in order and each not in ran:
                waiting += [
                    (each, True),
                    *((source, False) for source in reversed(each.sources) if source and source is not each),
                ]
        for each in order:
            ran.add(each)
            self._perform(each, index, is_part=True)

    def _memory(self, root: Tensor) -> _Memory:
        if root not in self._memories:
            self._memories[root] = _Memory(patches=list(self._flow.lasting.get(root.lasting, ())))
        return self._memories[root]

    def _write(self, root: Tensor, patch: Patch) -> None:
        memory = self._memory(root)
        memory.views = {}
        if patch.rows is None and patch.layout.is_packed and patch.node.tensor.size == root.size:
            memory.whole, memory.patches = patch.node, []
        elif patch.rows is None:
            memory.patches = [each for each in memory.patches if each.layout != patch.layout]
        if patch.rows is None:
            memory.views[patch.layout] = patch.node
        if memory.whole is not patch.node or root not in self._made:
            memory.patches = [*memory.patches, patch]

    def _read(self, tensor: Tensor) -> Value:
        root, layout = tensor.root, tensor.layout
        memory = self._memory(root)
        if layout not in memory.views:
            patches = [
                each
                for each in memory.patches
                if each.layout.overlaps(layout) and each.node is not memory.whole
            ]
            if memory.whole is None and not memory.patches:
                memory.whole = self._leaf(root)
            value = self._view(tensor, memory.whole) if memory.whole else self._held(root, layout)
            if patches:
                sources = (value, *(each for patch in patches for each in (patch.node, patch.rows)))
                value = self._note(
                    State(tensor, layout.shape, self._graph.number, sources, layout=layout, patches=patches)
                )
            memory.views[layout] = value
        return memory.views[layout]

    def _view(self, tensor: Tensor, whole: Value) -> Value:
        if tensor.layout == Layout.packed(whole.shape):
            return whole
        return self._note(View(tensor, tensor.shape, self._graph.number, (whole,), layout=tensor.layout))

    def _held(self, root: Tensor, layout: Layout) -> Leaf:
        """Of a cache, only what is read."""
        if (root, layout) not in self._before:
            stored = self._flow.store.keep_values(values_at(self._source, root, layout))
            self._before[root, layout] = Leaf(
                root, layout.shape, self._graph.number, stored=stored, of_state=True
            )
            self._note(self._before[root, layout])
        return self._before[root, layout]

    def _leaf(self, root: Tensor) -> Value:
        flow, size = self._flow, root.bytes_for(root.layout.end)
        size = 0 if root in self._unread and not root.is_input else size
        leaf = flow.weights.get((root.lasting, root.stamp)) if root.is_weight else None
        if not leaf:
            stored = (
                Stored(root.type, size, root.place)
                if root.place
                else flow.store.keep(self._source.read(root, 0, size), root.type)
            )
            shape = root.shape if root.layout.is_packed else (1, 1, 1, root.layout.end)
            leaf = Leaf(root, shape, self._graph.number, stored=stored)
            # Equal inputs of two graphs are two inputs, and equal weights in two places are two weights.
            leaf = flow.leaves.setdefault((root.lasting, stored), leaf) if root.lasting else leaf
            flow.weights |= {(root.lasting, root.stamp): leaf} if root.is_weight and root.lasting else {}
        self._note(leaf)
        copied = None if root.is_weight or not size else flow.results.copied_into(leaf, self._graph.number)
        return self._note(copied) if copied else leaf

    def _note(self, value: Value) -> Value:
        if value not in self._seen:
            self._seen.add(value)
            self._graph.values.append(value)
        return value
