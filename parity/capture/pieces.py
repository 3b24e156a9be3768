"""A program may encode an input in pieces, with one graph for each. Then a tap is the same node of them all."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity.capture.candidates import Candidate


def by_node(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    found = defaultdict(list)
    for each in candidates:
        found[each.node].append(each)
    return list(found.values())


def joined(pieces: Sequence[Candidate]) -> Iterator[Candidate]:
    """One after another in time, which may be either of the last two axes."""
    first, values = pieces[0], [each.value for each in pieces]
    if len(pieces) == 1:
        yield first
        return
    graphs = tuple(graph for each in pieces for graph in each.graphs)
    whole = replace(first, name=f"{first.name}, joined over {len(pieces)} graphs", graphs=graphs)
    if len({value.shape[-1] for value in values}) == 1:
        yield replace(whole, value=np.concatenate([value.reshape(-1, value.shape[-1]) for value in values]))
    if len({value.shape[:-1] for value in values}) == 1:
        yield replace(whole, value=np.concatenate(values, axis=-1))
