"""The calls of a graph that are made a piece at a time."""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

from dumps.reference import ops, pieces
from dumps.reference.pieces import ITEMS, ROWS, Link
from dumps.traced.graph import Graph, Value
from dumps.traced.patterns import Pattern
from dumps.traced.watch import Key

_ROW_BY_ROW = ("masked_fill", "softmax", "mul", "div")
_ITEM_BY_ITEM = ("conv2d", "gelu", "relu", "silu")
_LONG_BATCH = 16


def links(graph: Graph, patterns: Iterable[Pattern], taps: Collection[Value]) -> dict[Key, Link]:
    held, found = {each.source for each in taps}, dict[Key, Link]()

    def leads_to(value: Value, later: Value) -> bool:
        first = later.args[0] if later.args else None
        alone = value.readers == [later] and value not in held and not later.in_place
        return alone and isinstance(first, Value) and first.source is value and len(later.shape) == 4

    def add(chain: Sequence[Value], axis: int, size: int) -> None:
        found.update({each.key: Link(axis, size, each is chain[-1]) for each in chain})

    for pattern in (each for each in patterns if each.kind is ops.Attention and each.inside):
        first, *between, last = chain = [*pattern.inside, pattern.end]
        plain = first.name == last.name == "matmul" and all(each.name in _ROW_BY_ROW for each in between)
        if plain and len(first.args[0].shape) == 4 and all(leads_to(*pair) for pair in pairwise(chain)):
            add(chain, ROWS, max(1, pieces.PIECE_BYTES * first.shape[ROWS] // (8 * math.prod(first.shape))))
    for value in graph.values:
        if (
            value.name == "conv2d"
            and len(value.shape) == 4
            and value.shape[0] > _LONG_BATCH
            and value.key not in found
        ):
            chain = [value]
            while (
                (later := chain[-1].readers)
                and later[0].name in _ITEM_BY_ITEM
                and leads_to(chain[-1], later[0])
            ):
                chain.append(later[0])
            add(chain, ITEMS, _LONG_BATCH // 4)
    return found
