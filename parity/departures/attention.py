"""Looks inside an attention that differs: which keys each query sees, and how its scores are scaled."""

from dataclasses import dataclass

import numpy as np

from dumps.format import Array
from dumps.masks import HIDING
from parity.departures.points import is_attention, scores_of
from parity.departures.search import Parting

_SAME = 1e-6


@dataclass(frozen=True)
class Inside:
    words: str
    zero_keys: int = 0  # that it sees after all of upstream's


def inside(parting: Parting) -> Inside | None:
    """By the first head."""
    ours, theirs = _ours(parting), _theirs(parting)
    if ours is None or theirs is None:
        return None
    start = parting.rows[0].start if parting.rows and len(ours) < len(theirs) else 0
    theirs = theirs[start : start + len(ours)]
    ours, width = ours[: len(theirs)], max(ours.shape[1], theirs.shape[1])
    ours, theirs = (
        np.pad(each, ((0, 0), (0, width - each.shape[1])), constant_values=-np.inf) for each in (ours, theirs)
    )
    sees, should = ours > HIDING, theirs > HIDING
    both = sees & should
    if not both.any():
        return None
    with np.errstate(all="ignore"):
        factor = float(ours[both] @ theirs[both] / (theirs[both] @ theirs[both]))
        scaled = np.linalg.norm(ours[both] - factor * theirs[both]) <= 1e-4 * np.linalg.norm(ours[both])
    if not scaled:
        return None  # the queries or keys are others, so nothing here can be lined up
    words = [f"its scores are {factor:.5g} times upstream's"] if abs(factor - 1) > _SAME else []
    extra, zero_keys = sees & ~should, 0
    if (sees == sees[0]).all() and (should == should[0]).all() and sees[0].sum() != should[0].sum():
        zeros = extra.any() and not ours[extra].any() and extra[0].argmax() == should[0].sum()
        zero_keys = int(extra[0].sum()) if zeros and not words else 0
        said = f"it sees {sees[0].sum():,} keys, and upstream's {should[0].sum():,}"
        words.insert(0, said + f"; the last {extra[0].sum():,} are zeros" * bool(zeros))
    elif (sees != should).any():
        query = int((sees != should).any(axis=1).argmax())
        words.insert(
            0, f"its query {start + query} sees {_keys(sees[query])}, and upstream's {_keys(should[query])}"
        )
    return Inside(f"attention differs: {'; '.join(words)}", zero_keys) if words else None


def _keys(visible: Array) -> str:
    at = np.flatnonzero(visible)
    if not len(at):
        return "no key"
    return (
        f"keys {at[0]} to {at[-1]}"
        if at[-1] - at[0] < len(at)
        else f"{len(at)} of the keys {at[0]} to {at[-1]}"
    )


def _ours(parting: Parting) -> Array | None:
    for node in parting.nodes:
        first, *others = (
            None if each is None else parting.arrays.get(each) for each in (*node.sources, None, None, None)
        )
        if node.tensor.op == "FLASH_ATTN_EXT" and first is not None and others[0] is not None:
            scores, mask = first[0, 0] @ others[0][0, 0].T, others[2]
        elif node.tensor.op == "SOFT_MAX" and first is not None:
            scores, mask = first[0, 0], others[0]
        else:
            continue
        return np.asarray(scores * node.tensor.real(0) + (0 if mask is None else mask[0, 0, : len(scores)]))
    return None


def _theirs(parting: Parting) -> Array | None:
    for call in parting.calls:
        if is_attention(call) or call.name.endswith("softmax"):
            scores = scores_of(call, slice(1))[1] if is_attention(call) else call.operands["self"]
            return scores[(0,) * (scores.ndim - 2)] if scores.ndim > 1 else None
    return None
