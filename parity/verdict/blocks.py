"""A block's own work: what it adds to the stream. Judging that too is what makes a skipped block show.

The stream alone can hide it, since the error that honest runs accumulate may be larger than one block's work.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dumps.format import Array
from dumps.taps import TapTable
from parity.verdict.limits import CEILING, CHANCE, FLOAT32_ROUNDING, TENSOR_FACTOR
from parity.verdict.result import Row

# A block that was not skipped for real is taken to show this many times less than the faintest that was: of
# its own stack, or else of any.
_UNMEASURED, _UNMEASURED_ELSEWHERE = 10, 1000
_MOST_SKIPPED = 16


@dataclass(frozen=True)
class WorkError:
    """How far a block's work is from the expected: as relative L2 error, and in size alone."""

    error: float
    size: float

    @classmethod
    def between(cls, actual: Array, expected: Array) -> "WorkError":
        size = norm(expected)
        return cls(norm(actual - expected) / size, abs(norm(actual) / size - 1))

    def at_least(self, other: "WorkError") -> "WorkError":
        return WorkError(max(self.error, other.error), max(self.size, other.size))

    def limit(self) -> "WorkError":
        """For a floor. Where honest runs drift too far for the ceiling, the work's size still holds steady."""
        usual = min(TENSOR_FACTOR * self.error, CEILING)
        return WorkError(max(usual, CHANCE * self.error), max(usual, CHANCE * self.size))

    def stored(self) -> list[float]:
        return [float(f"{part:.4g}") for part in (self.error, self.size)]

    @classmethod
    def restored(cls, stored: Sequence[float]) -> "WorkError":
        error, size = map(float, stored)
        if not (0 < error < math.inf and 0 <= size < math.inf):
            raise ValueError("not a floor")
        return cls(error, size)


def norm(value: Array) -> float:
    return float(np.linalg.norm(value.astype(np.float64, copy=False).ravel()))


def work(taps: Mapping[str, Array], block: str, before: Array) -> Array:
    return np.asarray(taps[block].astype(np.float64, copy=False) - before)


def work_floor(
    runs: Iterable[Mapping[str, Array]], truth: Mapping[str, Array], block: str, before: str
) -> WorkError:
    """Both taps are rounded to float32, however small the difference between them."""
    expected = work(truth, block, truth[before])
    floor = WorkError(2 * FLOAT32_ROUNDING * norm(truth[block]) / norm(expected), 0.0)
    for run in runs:
        floor = floor.at_least(WorkError.between(work(run, block, run[before]), expected))
    return floor


def judge_work(row: Row, found: WorkError, floor: WorkError) -> None:
    """Add the verdict on a block's own work to its row."""
    limit = floor.limit()
    row.work_error, row.work_limit = found.error, limit.error
    row.catches = min(limit.error + found.error, limit.size + found.size)
    if row.status != "fail" and not (found.error <= limit.error and found.size <= limit.size):
        how = f"where the limit is {limit.error:.2g}" if found.error > limit.error else "and of another size"
        row.status = "fail"
        row.description = f"what the block adds to the stream is {found.error:.2g} off, {how}"
        if found.error == found.size == 1:
            row.description = "the block adds nothing to the stream"


def room(row: Row) -> float:
    """A fault that moves this tap by more is sure to fail it, whatever else is in its error."""
    return row.limit.tensor + row.error.tensor if row.limit and row.error else math.inf


def unseen_blocks(
    rows: Sequence[Row], blocks: Collection[str], table: TapTable
) -> Iterator[tuple[Row, list[Row]]]:
    """The blocks not yet shown to be visible, under each judged tap that is the first that they go into."""
    waiting = []
    for row in rows:
        if row.name in blocks and (row.catches is None or row.catches >= 1):
            waiting.append(row)
        if row.error and row.name not in table.exact:
            if group := [each for each in waiting if table.feeds(each.name, row.name)]:
                yield row, group
            waiting = [each for each in waiting if all(each is not other for other in group)]


def skip_effects(
    sizes: Mapping[str, float],
    measure: Callable[[str], float],
    needed: float,
    stacks: Mapping[str, str] | None = None,
) -> dict[str, float]:
    """How far skipping each block moves a later tap, or a lower bound where that is well over `needed`.

    `sizes` is each block's work beside its stream. Blocks are skipped for real until the rest are beyond doubt,
    or one is found that does not show. A traced model may be of any depth, so only so many of its blocks are;
    `stacks` gives for each the first of the unbroken row of blocks that it stands in.
    """
    weakest, stack = sorted(sizes, key=sizes.__getitem__), stacks or dict.fromkeys(sizes, "")
    found = {block: measure(block) for block in dict.fromkeys([weakest[0], *sizes][:2] + [*sizes][-1:])}

    def bound(block: str, sure: bool = False) -> float:
        beside = [] if sure and stacks else [each for each in found if stack[each] == stack[block]]
        margin = _UNMEASURED if beside else _UNMEASURED_ELSEWHERE
        return sizes[block] * min(found[each] / sizes[each] for each in beside or found) / margin

    while min(found.values()) > needed and not (stacks and len(found) >= _MOST_SKIPPED):
        doubtful = [each for each in weakest if each not in found and bound(each, sure=True) <= needed]
        if not doubtful:
            break
        block = min(doubtful, key=bound)
        found[block] = measure(block)
    return {block: found[block] if block in found else bound(block) for block in sizes}


def stacks_of(inputs: Mapping[str, str]) -> dict[str, str]:
    """`inputs` has the blocks in order, each with the tap that it reads."""
    found: dict[str, str] = {}
    for block, before in inputs.items():
        found[block] = found.get(before, block)
    return found
