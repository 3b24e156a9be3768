"""What dumps and goldens store, so that an engine can be judged where there is no reference to replay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dumps.format import Array
from dumps.spool import Spool
from parity.replay.baseline import Baseline
from parity.verdict.blocks import Change, least_floor, work
from parity.verdict.limits import Floor, floors_of, limit_of
from parity.verdict.precision import Precision


@dataclass(frozen=True)
class Accumulated:
    truth: Mapping[str, Array]
    blocks: dict[str, str]  # a block's tap -> the tap that it reads
    floors: dict[str, dict[str, Floor]]  # by precision, then by tap
    work_floors: dict[str, dict[str, Change]]  # by precision, then by block
    skips: dict[str, float]  # how far skipping each block moves the output, at least


def accumulated(windows: Sequence[Baseline], precisions: Sequence[Precision]) -> Accumulated:
    """Several windows are joined in time."""
    asked = next((each for each in precisions if each.stored), precisions[0])
    precisions = [each for each in precisions if each is asked or not windows[0].model.no_floor(each.inputs)]
    truth, table = _joined([window.truth for window in windows]), windows[0].model.architecture.taps
    blocks = {
        block: before
        for block, before in table.block_inputs(truth.shapes).items()
        if not np.array_equal(truth[block], truth[before])
    }
    floors, work_floors = {}, {}
    for precision in precisions:
        by_window = zip(*(window.honest_runs(window.request, precision) for window in windows), strict=True)
        runs = list(map(_joined, by_window))
        floors[precision.name] = floors_of(runs, truth)
        work_floors[precision.name] = {
            block: _work_floor(runs, truth, block, before) for block, before in blocks.items()
        }
    # An engine's own error, up to a third of the limit, may work against a fault.
    needed = 1.35 * max(limit_of(each[table.output]).tensor for each in floors.values())
    effects = [
        window.skip_effects(window.request, window.truth, blocks, table.output, needed) if blocks else {}
        for window in windows
    ]
    skips = {block: float(f"{min(each[block] for each in effects):.4g}") for block in blocks}
    return Accumulated(truth, blocks, floors, work_floors, skips)


def _work_floor(
    runs: Sequence[Mapping[str, Array]], truth: Mapping[str, Array], block: str, before: str
) -> Change:
    expected = work(truth, block, truth[before])
    floor = least_floor(expected, truth[block])
    for run in runs:
        floor = floor.at_least(Change.between(work(run, block, run[before]), expected))
    return floor


def _joined(windows: Sequence[Spool]) -> Spool:
    if len(windows) == 1:
        return windows[0]
    return Spool((name, np.concatenate([window[name] for window in windows])) for name in windows[0])
