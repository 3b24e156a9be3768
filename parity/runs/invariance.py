"""Ways of running an engine that must not change its result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dumps import Dump
from dumps.format import Array
from parity.engines.base import Engine

TAPS = "the choice of taps"
BATCH = "the batch's other members"
PREVIOUS_CALL = "the previous call"
THREADS = "the thread count"


@dataclass(frozen=True)
class Variant:
    factor: str  # what the result must not depend on
    dump: Dump
    exact: bool  # the engine promises the same bits; otherwise it need only pass again
    tapped: bool = True  # else it holds the output alone

    def first_difference(self, single: Dump) -> str | None:
        ours, theirs = self.dump.tensors, single.tensors
        for name in ours if not self.tapped and ours else {**theirs, **ours}:
            if (
                name not in ours
                or name not in theirs
                or not np.array_equal(ours[name], theirs[name], equal_nan=True)
            ):
                return name
        return None


def untapped(engine: Engine, source: Array) -> Iterator[Variant]:
    """Taps can switch fusions off, and the graph that ships has none."""
    if engine.info.selects_taps:
        yield Variant(TAPS, engine.run([source], tapped=False)[0], engine.info.exact, tapped=False)


def batched(engine: Engine, sources: Sequence[Array]) -> list[Variant]:
    dumps = engine.run(sources) if engine.info.batches else []
    return [Variant(BATCH, dump, engine.info.exact_batches) for dump in dumps]


def swept(engine: Engine, source: Array, other: Array) -> Iterator[Variant]:
    """`other` is a different, longer input."""
    info = engine.info
    engine.run([other])
    yield Variant(PREVIOUS_CALL, engine.run([source])[0], info.exact)
    yield from batched(engine, [other, source])[1:]
    if info.threads:
        with engine.twin(threads=1 if info.threads > 1 else 2).started(engine.task) as again:
            yield Variant(THREADS, again.run([source])[0], info.exact)
