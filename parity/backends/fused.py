"""Reading every node turns fusion off. Here a graph stops only between chains that a backend may fuse."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from parity.backends.runs import Through
from parity.graph import operations
from parity.graph.noise import ELEMENTWISE
from parity.graph.tensor import VIEWS, Tensor
from parity.graph.watching import Running

FUSED = "FUSED"
_FOLLOW = ELEMENTWISE | {
    "ROPE",
    "SOFT_MAX",
    "ADD_ID",
}  # what a kernel may do to its result before it stores it
_LONGEST = 12


def chains(nodes: Sequence[Tensor]) -> list[list[Tensor]]:
    """Neighbours of which only the last is read from outside."""
    readers, found = defaultdict[Tensor | None, set[Tensor]](set), list[list[Tensor]]()
    for node in nodes:
        for source in node.sources:
            readers[source].add(node)

    def joins(node: Tensor, chain: list[Tensor]) -> bool:
        plain = node.op in VIEWS or (operations.knows(node) and not node.view_of)
        is_inner = readers[node] and readers[node] <= set(chain) and not node.is_output and node.size
        light = all(each.op in _FOLLOW or each.op in VIEWS for each in readers[node])
        return bool(plain and is_inner and light and len(chain) < _LONGEST)

    for node in reversed(nodes):
        end = found[-1][-1] if found else None
        if end and end.op in _FOLLOW and operations.knows(end) and joins(node, found[-1]):
            found[-1].insert(0, node)
        else:
            found.append([node])
    return found[::-1]


class Fused(Through):
    """Each chain is one node, which says what it computes as a custom node does."""

    def __init__(self, live: Running) -> None:
        super().__init__(live)
        self.places = {node: place for place, node in enumerate(live.nodes)}
        self.nodes = list[Tensor]()
        for chain in chains(live.nodes):
            if len(steps := [each for each in chain if each.op not in VIEWS]) == 1:
                self.nodes += chain
                continue
            end, read = chain[-1], (source for each in chain for source in each.sources)
            outside = tuple(dict.fromkeys(each for each in read if each and each not in chain))
            names = " + ".join(each.op for each in steps)
            end.same_as = replace(end)
            end.op, end.name, end.sources = FUSED, names, outside
            self.nodes.append(end)
