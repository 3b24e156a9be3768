"""Judge a dump against a golden: accumulated error, as sketches estimate it, against the accumulated floor."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from dumps import Dump
from dumps.format import Array
from dumps.taps import TapTable
from parity.capture.guides import Sketched
from parity.errors import ParityError
from parity.gates.golden import VERSION, FrozenTap, Window
from parity.inputs.clip import Clip
from parity.verdict.align import Reading, align
from parity.verdict.blocks import judge_work, norm, see_without_replay, work
from parity.verdict.describe import describe_estimate
from parity.verdict.doubt import settle
from parity.verdict.limits import Floor
from parity.verdict.precision import Precision, coarsest
from parity.verdict.result import Case, Row
from parity.verdict.rows import Measurement, coverage, judged, mark_echoes, tabulate
from parity.verdict.sketch import estimate, estimate_work, sketch, work_sketch


@dataclass(frozen=True)
class GoldenJudge:
    tables: Mapping[str, TapTable]  # by the digest of their input
    windows: Mapping[str, Window]  # likewise
    precision: Precision
    own_precision: str | None = None
    version: int = VERSION

    def guide(self, source: Array) -> Sketched:
        digest = Clip("", source).digest
        sketches, table = (
            {name: tap.sketch for name, tap in self.windows[digest].items()},
            self.tables[digest],
        )
        return Sketched(sketches, table.constants, table=table)

    def case(self, clip: Clip, dump: Dump, reading: Reading, minor: bool = False) -> Case:
        window, table, case = self.windows[clip.digest], self.tables[clip.digest], Case(clip.name)
        if self.precision.name not in window[table.output].floors:
            raise ParityError(
                f"the golden holds no limits for {self.precision.name}, which the engine declares.\n"
                "Set `precision` in the case, and run parity freeze."
            )
        shapes = {name: tap.sketch.shape for name, tap in window.items()}
        engine = align(dump, shapes, table, reading).shaped(shapes)

        def judge(name: str) -> Row:
            value, tap = engine.tensors[name], window[name]

            def measure(floor: Floor) -> Measurement:
                found = estimate(sketch(name, value), tap.sketch, floor)
                case.profiles.setdefault(name, (found.frames, found.channels))
                return found.distance, partial(describe_estimate, found)

            row = judged(name, value, tap.sketch.shape, tap.floors[self._precision(tap)], measure)
            row.peak, row.accumulated = tap.peak, row.error.tensor if row.error else None
            return row

        case.rows = tabulate(list(window), engine.tensors, engine.required, table, judge)
        self._judge_blocks(case.rows, window, table, engine.tensors, reading.alone)
        mark_echoes(case.rows, engine.tensors)
        case.notes = engine.notes + coverage(case.rows)
        settle(case, replayed=False, excuse=None if self.version > 1 else "its golden is of version 1")
        return case

    def _judge_blocks(
        self, rows: list[Row], window: Window, table: TapTable, tensors: Mapping[str, Array], alone: bool
    ) -> None:
        works = {name: tap.work for name, tap in window.items() if tap.work}
        measurable = {row.name for row in rows if row.error}
        for row in rows:
            if (frozen := works.get(row.name)) and {row.name, frozen.before} <= measurable:
                found = work_sketch(row.name, work(tensors, row.name, tensors[frozen.before]))
                judge_work(
                    row, estimate_work(found, frozen.sketch), frozen.floors[self._precision(window[row.name])]
                )
        if alone:
            see_without_replay(
                rows,
                {name: frozen.before for name, frozen in works.items()},
                lambda tap: norm(window[tap].sketch.frames[:, -1]),
                lambda block: float(works[block].sketch[-1]),
                {name: frozen.skip for name, frozen in works.items()},
                table,
            )

    def _precision(self, tap: FrozenTap) -> str:
        """The engine's own frozen output carries the rounding that the engine had then."""
        own = [self.own_precision] if tap.own and self.own_precision else []
        return coarsest([self.precision.name, *own])
