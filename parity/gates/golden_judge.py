"""Judge a dump against a golden: accumulated error, as sketches estimate it, against the accumulated floor."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from dumps import Dump
from dumps.taps import TapTable
from parity.gates.golden import FrozenTap, Window
from parity.inputs.clip import Clip
from parity.verdict.align import Reading, align
from parity.verdict.describe import describe_estimate
from parity.verdict.limits import Floor
from parity.verdict.precision import Precision, coarsest
from parity.verdict.result import Case, Row
from parity.verdict.rows import Measurement, coverage, judged, mark_echoes, tabulate
from parity.verdict.sketch import estimate, sketch


@dataclass(frozen=True)
class GoldenJudge:
    table: TapTable
    windows: Mapping[str, Window]  # by the digest of their input
    precision: Precision
    own_precision: str | None = None

    def case(
        self, clip: Clip, dump: Dump, reading: Reading, *, causes: bool = True, draw: bool = True
    ) -> Case:
        window, case = self.windows[clip.digest], Case(clip.name)
        engine = align(dump, {name: tap.sketch.shape for name, tap in window.items()}, self.table, reading)

        def judge(name: str) -> Row:
            value, tap = engine.tensors[name], window[name]
            floor = self._floor(tap)

            def measure() -> Measurement:
                found = estimate(sketch(name, value), tap.sketch, floor)
                case.profiles[name] = found.frames, found.channels
                return found.distance, partial(describe_estimate, found)

            row = judged(name, value, tap.sketch.shape, floor, measure)
            row.peak, row.accumulated = tap.peak, row.error.tensor if row.error else None
            return row

        case.rows = tabulate(list(window), engine.tensors, engine.required, self.table, judge)
        mark_echoes(case.rows, engine.tensors)
        case.notes = engine.notes + coverage(case.rows)
        return case

    def _floor(self, tap: FrozenTap) -> Floor:
        """The engine's own frozen output carries the rounding that the engine had then."""
        own = [self.own_precision] if tap.own and self.own_precision else []
        return tap.floors[coarsest([self.precision.name, *own])]
