"""Baseline a dump against a golden: accumulated error, as sketches estimate it, against the accumulated floor."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dumps import Dump
from dumps.format import Array
from parity.gates.golden import FrozenTap, Window
from parity.gates.sketch import Estimate, band_width, estimate, sketch
from parity.inputs import Clip
from parity.jobs.job import Job
from parity.verdict.describe import unusable
from parity.verdict.limits import Distance, Floor, coarsest, limit_of
from parity.verdict.result import Case, Row
from parity.verdict.rows import align, coverage, mark_echoes, tabulate


@dataclass(frozen=True)
class FrozenFindings:
    """Stands in for `Findings` where there is no reference to replay."""

    job: Job
    windows: Mapping[str, Window]  # by the digest of their input
    precision: str
    own_precision: str | None = None
    complete: bool = True

    def sparse(self) -> "FrozenFindings":
        return replace(self, complete=False)

    def case(self, clip: Clip, dump: Dump, *, causes: bool = True, draw: bool = True) -> Case:
        window, table = self.windows[clip.digest], self.job.architecture.taps
        shapes = {name: tap.sketch.shape for name, tap in window.items()}
        engine = align(dump, shapes, table, self.job.map, str(self.job.dump or "the engine's dump"))
        if self.complete:
            engine.required |= set(shapes)
        case = Case(clip.name)

        def judge(name: str) -> Row:
            value, tap = engine.tensors[name], window[name]
            floor = self._floor(tap)
            limit = limit_of(floor)
            row = Row(
                name, "fail", shape=value.shape, floor=Distance(*floor.parts), limit=limit, peak=tap.peak
            )
            row.description = unusable(value, tap.sketch.shape)
            if row.description is None:
                found = estimate(sketch(name, value), tap.sketch, floor)
                row.error, row.accumulated = found.distance, found.distance.tensor
                case.profiles[name] = found.frames, found.channels
                if row.error.within(limit):
                    row.status = "pass"
                else:
                    row.description = _described(found, limit) if value.any() else "all zeros"
            return row

        case.rows = tabulate(list(window), engine.tensors, engine.required, table, judge)
        mark_echoes(case.rows, engine.tensors)
        case.notes = engine.notes + coverage(case.rows)
        return case

    def _floor(self, tap: FrozenTap) -> Floor:
        """The engine's own frozen output carries the rounding that the engine had then."""
        own = [self.own_precision] if tap.own and self.own_precision else []
        return tap.floors[coarsest([self.precision, *own])]


def _described(found: Estimate, limit: Distance) -> str:
    width = len(found.channels)
    band = band_width(width)
    first = int(found.channels.argmax())
    channel = f"channel {first}" if band == 1 else f"channels {first}-{min(first + band, width) - 1}"
    over = [
        _share(found.frames > limit.frame, "frames"),
        _share(found.channels > limit.channel, "channels"),
    ]
    places = " and ".join(filter(None, over))
    worst = [f"frame {found.frames.argmax()}"] * (bool(over[0]) or not places)
    worst += [channel] * (bool(over[1]) or not places)
    parts = [
        f"over the limit in {places}" if places else "spread over the whole tensor",
        found.scale is not None and f"close to a constant scale of {found.scale:.6g}",
        f"worst in {' and in '.join(worst)}",
    ]
    return "; ".join(part for part in parts if part)


def _share(bad: Array, unit: str) -> str:
    count = int(np.count_nonzero(bad))
    return f"all {unit}" if count == len(bad) else f"{count} of {len(bad)} {unit}" if count else ""
