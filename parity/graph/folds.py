"""A matrix with something folded into it: one of upstream's plain factors, and one of its vectors along either axis."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from dumps.format import Array
from parity.graph.arrangements import Arrangement, Part, Pool
from parity.graph.values import Leaf


def folded(way: Arrangement, pool: Pool, leaf: Leaf, rows: Array) -> Iterator[Arrangement]:
    """Rounding leaves a fitted factor uncertain, so each is taken from upstream's own."""
    found = [_fold(part, pool, rows if part.at is None else rows[part.at]) for part in way.parts]
    if folds := [what for _, what in found if what]:
        yield Arrangement([part for part, _ in found], f"with {' and '.join(dict.fromkeys(folds))} folded in")


def _fold(part: Part, pool: Pool, own: Array) -> tuple[Part, str]:
    theirs = part.rows(pool, own.shape[1]).astype(np.float64)
    factors = np.array(
        [1.0, *(each**power for each in pool.derived.factors if each > 0 for power in (1, 0.5))]
    )
    products, squares = own * theirs, np.square(theirs)
    best = np.inf, part, ""
    for name, vector in _vectors(part, pool, own.shape):
        axis = 1 if vector.shape[1] == 1 else 0
        along, size = (
            float((each.sum(axis) * vector.ravel() ** power).sum())
            for each, power in ((products, 1), (squares, 2))
        )
        errors = factors**2 * size - 2 * factors * along  # less what does not depend on them
        factor = float(factors[errors.argmin()])
        if errors.min() < best[0]:
            what = " times ".join(filter(None, [name, f"{factor:.4g}" * (factor != 1)]))
            best = errors.min(), replace(part, change=partial(np.multiply, factor * vector)), what
    return best[1:]


def _vectors(part: Part, pool: Pool, shape: tuple[int, ...]) -> Iterator[tuple[str, Array]]:
    """As rows that scale the columns, or as columns that scale the rows."""
    yield "", np.ones((1, 1))
    outputs = pool.shapes(True)[part.name][part.order[0]]
    for name, its_shape in pool.shapes(True).items():
        if len(its_shape) != 1 or its_shape[0] not in (shape[1], outputs):
            continue
        for label, vector in (
            (name, pool[name].astype(np.float64)),
            (f"1 + {name}", 1 + pool[name].astype(np.float64)),
        ):
            if len(vector) == shape[1]:
                yield label, vector[None]
            if len(vector) == outputs and part.found is not None and part.found.max() < outputs:
                yield label, vector[part.found, None]
            elif len(vector) == outputs and part.found is None and shape[0] % outputs == 0:
                yield label, vector.repeat(shape[0] // outputs)[:, None]
