"""A program may encode an input in pieces, with one graph for each. Then a tap has the same role in them all."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from parity.capture.candidates import Candidate


def by_role(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    found = defaultdict(list)
    for each in candidates:
        found[each.role].append(each)
    return list(found.values())


def joined(pieces: Sequence[Candidate]) -> Iterator[Candidate]:
    """One after another in time, which may be either of the last two axes."""
    first, values = pieces[0], [each.value for each in pieces]
    if len(pieces) == 1:
        yield first
        return
    of = tuple(value for each in pieces for value in each.of)
    whole = replace(first, name=f"{first.name}, joined over {len(pieces)} graphs", of=of)
    if len({value.shape[-1] for value in values}) == 1:
        yield whole.holding(values)
    if len({value.shape[:-1] for value in values}) == 1:
        yield replace(whole, axis=-1).holding(values)
