"""What a dump of the reference or a golden keeps. With no replay, error accumulates, and so do its floors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from dumps.format import Array
from dumps.masks import blanked, mask_of, mask_sized
from dumps.taps import TapTable
from parity.verdict.account import BLOCKS, LIMITS, RESULTS
from parity.verdict.align import Aligned
from parity.verdict.blocks import WorkError, norm, room, work
from parity.verdict.describe import describe_estimate
from parity.verdict.judge import Expected
from parity.verdict.limits import TENSOR_FACTOR, Floor
from parity.verdict.precision import Precision, coarsest, in_16_bits
from parity.verdict.result import Row
from parity.verdict.rows import Measurement, identical, judged, measured
from parity.verdict.sketch import Sketch, estimate, estimate_work, sketch, work_sketch

# What a block adds stays in the stream, but later blocks may take some of it out again.
_CARRIED = 0.25
# Where it was not measured, a skipped block is taken to move a result this many times less than its own tap.
_DILUTED, _DILUTED_IN_A_GRAPH = 100, 1000
_FAINTEST_SKIP = 1e-3  # how far a block of unknown size is taken to move the output


@dataclass(frozen=True)
class StoredWork:
    """What a block adds to the stream."""

    before: str  # the tap that it reads
    floors: Mapping[str, WorkError] = field(default_factory=dict)  # by precision
    skip: float | None = None  # how far skipping the block moves the output, at least
    sketch: Array | None = None


@dataclass(frozen=True)
class StoredTap:
    value: Array | Sketch  # with zeros in place of mask values
    floors: Mapping[str, Floor]  # by precision
    peak: float
    work: StoredWork | None = None
    mask: Array | None = None
    ties: Array | None = None  # of a result of integers
    own: bool = False  # the engine's output under an accepted deviation, and not upstream's


def as_its_own(stored: StoredTap, name: str, tensors: Mapping[str, Array]) -> StoredTap:
    """With an engine's value in place of upstream's, under the same floors."""
    value, added = blanked(tensors[name], stored.mask), stored.work
    if added and added.before in tensors:
        before = tensors[added.before]
        same = before.shape == value.shape
        added = replace(added, sketch=work_sketch(name, work({name: value}, name, before))) if same else None
    return replace(stored, value=sketch(name, value), work=added, own=True)


class StoredTaps(Expected):
    remedies: Sequence[str] = ("replay it with parity run",)
    limit: float | None = None  # the user's, in place of the floors
    own_precision: str | None = None  # what the engine declared when its own output was frozen
    renewal: str | None = None  # for a file of an earlier version: the step that makes it hold all

    def __init__(self, table: TapTable, stored: Mapping[str, StoredTap], precision: Precision) -> None:
        self.table, self.taps, self._stored, self._precision = table, list(stored), stored, precision
        self.shapes = {name: tap.value.shape for name, tap in stored.items()}
        self.masks = {name: tap.mask for name, tap in stored.items() if tap.mask is not None}
        self.blocks = {name: tap.work.before for name, tap in stored.items() if tap.work}
        self.floors: dict[str, Floor] = {}  # those that the rows had
        self.profiles: dict[str, tuple[Array, Array]] = {}  # of sketched taps, for reports that draw them

    def meet(self, engine: Aligned) -> Aligned:
        self.engine = engine.shaped(self.shapes, self.masks)
        return self.engine

    def _key(self, name: str) -> str:
        """The engine's own frozen output carries the rounding that the engine had then."""
        tap, precision = self._stored[name], self._precision
        if tap.own and self.own_precision not in (None, precision.name):
            return coarsest([precision.name, self.own_precision or ""])
        return precision.key if precision.key in tap.floors else precision.name

    def accumulated_floor(self, name: str) -> Floor:
        if self.limit is not None:
            return Floor(floor := self.limit / TENSOR_FACTOR, floor, floor)
        floors, table = self._stored[name].floors, self.table
        # Nothing is multiplied before these, so all that a coarser floor holds is the room for a 16-bit tap.
        unrounded = table.one_stream and name in (table.first, *table.constants) and "f32" in floors
        return floors["f32" if unrounded and not in_16_bits(self.engine.tensors[name]) else self._key(name)]

    def row(self, name: str, actual: Array) -> Row:
        tap = self._stored[name]
        value = tap.value
        if name in self.table.exact and not isinstance(value, Sketch):
            return identical(name, actual, value, tap.ties)
        floor = self.floors[name] = self.accumulated_floor(name)
        turned = name in self.table.turned and not floor.median
        if isinstance(value, Sketch):

            def measure(floor: Floor) -> Measurement:
                found = estimate(sketch(name, actual), value, floor.turned if turned else floor)
                found = found.turned if turned else found
                self.profiles.setdefault(name, (found.frames, found.channels))
                return found.distance, partial(describe_estimate, found)

            row = judged(name, actual, value.shape, floor.turned if turned else floor, measure)
        elif self.limit is None:
            row = measured(name, actual, value, floor, turned=turned)
        else:
            row = measured(name, actual, value, floor, math.inf, turned)
            row.floor, row.limit = None, row.limit and replace(row.limit, tensor=self.limit)
        return replace(row, peak=tap.peak, accumulated=row.error.tensor if row.error else None)

    def _whole_work(self, block: str) -> Array | None:
        after, before = (self._stored[name].value for name in (block, self.blocks[block]))
        if isinstance(after, Sketch) or isinstance(before, Sketch):
            return None
        return after.astype(np.float64) - before

    def work(self, block: str, actual: Array) -> tuple[WorkError, WorkError] | None:
        stored, whole = self._stored[block].work, self._whole_work(block)
        if not stored or self.limit is not None or not (floor := stored.floors.get(self._key(block))):
            return None
        if stored.sketch is not None:
            return estimate_work(work_sketch(block, actual), stored.sketch), floor
        return None if whole is None else (WorkError.between(actual, whole), floor)

    def _size(self, name: str) -> float:
        value = self._stored[name].value
        return norm(value.frames[:, -1] if isinstance(value, Sketch) else value)

    def _work_size(self, block: str, rows: Sequence[Row]) -> float:
        stored, pair, whole = self._stored[block].work, (block, self.blocks[block]), self._whole_work(block)
        if whole is not None:
            return norm(whole)
        if stored and stored.sketch is not None:
            return float(stored.sketch[-1])
        # It is no less than the change in the taps' size, or than the engine's work less the engine's errors.
        errors = [row.error.tensor * self._size(row.name) for row in rows if row.name in pair and row.error]
        tensors = self.engine.tensors
        own = norm(work(tensors, block, tensors[pair[1]])) - sum(errors) if errors[1:] else 0
        return max(own, abs(self._size(block) - self._size(pair[1])))

    def skip_effects(
        self, skipped: Sequence[str], at: Row, rows: Sequence[Row]
    ) -> Iterator[tuple[str, Row, float]]:
        table, output = self.table, rows[-1]
        for block in skipped:
            stored, size = self._stored[block].work, self._work_size(block, rows)
            if stored and stored.skip is not None and table.feeds(block, output.name):
                yield block, output, stored.skip
            else:
                diluted = _DILUTED if table.one_stream else _DILUTED_IN_A_GRAPH
                yield block, at, size / self._size(block) / diluted
            tap = at.name
            while table.one_stream and tap != block and tap in self.blocks:
                tap = self.blocks[tap]
            if tap == block:  # nothing but blocks lies between the two
                yield block, at, size / self._size(at.name) * (1 if at.name == block else _CARRIED)

    def float32_errors(self) -> Mapping[str, float]:
        floors = {name: tap.floors.get("f32") for name, tap in self._stored.items()}
        return {name: floor.tensor for name, floor in floors.items() if floor and not self.table.one_stream}

    def lacking(self, engine: Aligned, rows: Sequence[Row]) -> Mapping[str, str]:
        table, found = self.table, {}
        if not (self.every_tap or table.holds_every_block(self.taps) or room(rows[-1]) <= _FAINTEST_SKIP):
            found[BLOCKS] = (
                "this check could not have seen a skipped block, as the expected tensors lack some blocks' taps. "
                f"Make them with parity dump --engine reference, or use a --limit under {_FAINTEST_SKIP:g}."
            )
        if not table.lists_results:
            for name, value in engine.unknown.items():
                if name.startswith(f"{table.output}.") or not (value % 1).any() or mask_of(value) is not None:
                    found[RESULTS] = (
                        f"{name} may be a result, and only those of floats were stored. Mend that: {self.renewal}."
                    )
            for name, tap in self._stored.items():
                if isinstance(tap.value, Sketch) and mask_sized(np.array([tap.peak])):
                    found[LIMITS] = (
                        f"{name} was stored with its mask values, which hide any fault. Mend that: {self.renewal}."
                    )
        return found
