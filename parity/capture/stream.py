"""Which values of a graph can be taps, and what to call them."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from dumps.format import Array
from parity.capture.candidates import Candidate, Role, Shape, row_range
from parity.graph.flow import Graph, matrices_of
from parity.graph.tensor import FLOATS
from parity.graph.values import Copied, Leaf, Node, State, Value, View

Fits = Callable[[Shape], bool]


def fitting(shapes: Collection[Shape]) -> Fits:
    """Whether a tensor may hold one of these taps, or a piece of one, either way round. A last piece may be one row."""
    wanted = {(shape[-1], row_range(shape)[1]) for shape in shapes}

    def fits(shape: Shape) -> bool:
        size, widths = math.prod(shape), [1, 1, *(each for each in shape if each != 1)][-2:]
        return any(width in widths and 1 <= size // width <= most for width, most in wanted)

    return fits


def possible_taps(graph: Graph, fits: Fits, branches_too: bool = False) -> list[Value]:
    nodes = [each for each in graph.values if isinstance(each, Node)]
    hidden = {part for node in nodes for part in node.parts} - {
        read for node in graph.nodes if not node.parts for read in node.reads
    }
    hidden |= {each.reads[0] for each in graph.values if isinstance(each, Copied)}
    matrices = {
        each.root
        for node in nodes
        for each in matrices_of(node.tensor)
        if not (each.root.op or each.root.is_input)
    }

    of_matrices = {each.lasting for each in matrices} - {None}

    def is_possible(value: Value) -> bool:
        if value in hidden or isinstance(value, State) or value.tensor.root in matrices:
            return False
        root = value.tensor.root
        if isinstance(value, Leaf) and root.lasting in of_matrices:  # which an earlier graph has read too
            return False
        if root.lasting and not root.op and root.size == max(root.shape):  # a bias or a gain
            return False
        if isinstance(value, View):  # news if it cuts rows off, or gives a tap's shape
            source = value.reads[0]
            if math.prod(source.shape) == math.prod(value.shape) and is_possible(source):
                return False
        return (
            value.tensor.type in FLOATS
            and fits(value.shape)
            and not (isinstance(value, Leaf) and value.of_state)
        )

    found = [value for value in graph.values if is_possible(value)]
    branches = set() if branches_too else _branches(graph, found) - set(graph.results)
    return [value for value in found if value not in branches]


def _branches(graph: Graph, forks: Collection[Value]) -> set[Value]:
    """A tap carries the whole stream. What lies between a tensor and its last reader is a branch beside the stream,
    such as attention beside its residual, and nearly all of a graph's bytes are in those.
    """
    places = {value: place for place, value in enumerate(graph.values)}
    last_read = {source: place for place, value in enumerate(graph.values) for source in value.reads}
    found = set[Value]()
    # A mask is read by every block, and is no stream.
    masks = {
        node.sources[3 if "ATTN" in node.tensor.op else 1] for node in graph.values if _takes_a_mask(node)
    }
    for fork in (
        each for each in forks if isinstance(each, Node | View) and each in last_read and each not in masks
    ):
        after: set[Value] = {fork}
        for value in graph.values[places[fork] + 1 : last_read[fork]]:
            if not after.isdisjoint(value.reads):
                after.add(value)
        found |= after - {fork}
    return found


def _takes_a_mask(value: Value) -> bool:
    return isinstance(value, Node) and len(value.sources) > {"FLASH_ATTN_EXT": 3, "SOFT_MAX": 1}.get(
        value.tensor.op, 99
    )


def latest_weights(values: Iterable[Value]) -> dict[Value, Leaf]:
    """Of the weights that each value is computed from, the one that was read last. That tells where in a model it is."""
    found: dict[Value, Leaf] = {}
    for value in values:
        if isinstance(value, Leaf) and value.tensor.lasting and not value.of_state:
            found[value] = value
        elif weights := [found[each] for each in value.reads if each in found]:
            found[value] = max(weights, key=lambda leaf: leaf.number)
    return found


def candidates(graph: Graph, arrays: Mapping[Value, Array]) -> list[Candidate]:
    weights, counts, found = latest_weights(graph.values), Counter[Role](), []
    family = next(iter(weights.values()), None)
    for value in (each for each in graph.values if each in arrays):
        role = Role(
            family, weights.get(value), value.tensor.op if isinstance(value, Node) else type(value).__name__
        )
        counts[role] += 1
        found.append(Candidate(label(value), arrays[value], (value,), role._replace(nth=counts[role])))
    return found


def label(value: Value) -> str:
    name, source = value.tensor.name.strip(), value
    while isinstance(source, View):
        source = source.reads[0]
    what = f"node {source.index} {source.tensor.op}" if isinstance(source, Node) else "a leaf"
    own = "" if name.startswith(("node_", "leaf_", "(")) else name  # ggml makes those up
    return f"graph {value.graph}, {'a view of ' * (source is not value)}{what} {own}".rstrip()
