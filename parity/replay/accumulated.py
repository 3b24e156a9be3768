"""What dumps and goldens store, so that an engine can be judged where there is no reference to replay."""

from collections.abc import Iterator, Sequence

import numpy as np

from dumps.reference.steps import Recorded
from parity.replay.passes import Passes
from parity.verdict.blocks import WorkError, work, work_floor
from parity.verdict.limits import Floor, limit_of, strays, with_strays
from parity.verdict.precision import Precision
from parity.verdict.sketch import work_sketch
from parity.verdict.stored_taps import StoredTap, StoredWork

_FOR_STRAYS = 6  # further honest runs


def accumulated(
    windows: Sequence[Passes], precisions: Sequence[Precision]
) -> Iterator[tuple[str, StoredTap]]:
    """Each tap, whole. Several windows are joined in time."""
    first, asked = windows[0], next((each for each in precisions if each.stored), precisions[0])
    truth, table = _joined([window.truth for window in windows]), first.table
    blocks = table.block_inputs(truth.shapes)
    blocks = {name: start for name, start in blocks.items() if (truth[name] != truth[start]).any()}

    def honest(windows: Sequence[Passes], precision: Precision) -> list[Recorded]:
        runs = (each.honest_runs(each.request, precision) for each in windows)
        return list(map(_joined, zip(*runs, strict=True)))

    def floors_in(windows: Sequence[Passes], precision: Precision, runs: list[Recorded]) -> dict[str, Floor]:
        """The usual runs round nearly alike, so a tap whose frames stray gets more, which round otherwise."""
        truth = _joined([each.truth for each in windows])
        found = first.floors_of(runs, truth)
        if not (straying := [name for name, floor in found.items() if strays(floor)]):
            return found
        seeds = range(len(runs), len(runs) + _FOR_STRAYS)
        varied = ([each.varied(each.request, precision, seed) for each in windows] for seed in seeds)
        more = [*runs, *({name: run[name] for name in straying} for run in map(_joined, varied))]
        return found | {name: with_strays(more, truth, name) for name in straying}

    floors, work_floors = dict[str, dict[str, Floor]](), dict[str, dict[str, WorkError]]()
    for precision in (each for each in precisions if each is asked or not first.model.no_floor(each.inputs)):

        def otherwise(passes: Passes, precision: Precision = precision) -> dict[str, Floor]:
            others = [window.allowing(passes.allow) for window in windows]
            return floors_in(others, precision, honest(others, precision))

        runs = honest(windows, precision)
        floors[precision.key] = first.unwidened(otherwise, floors_in(windows, precision, runs))
        work_floors[precision.key] = {name: work_floor(runs, truth, name, blocks[name]) for name in blocks}
    # An engine's own error, up to a third of the limit, may work against a fault.
    needed = 1.35 * max(limit_of(each[table.output]).tensor for each in floors.values())
    feeding = {block: before for block, before in blocks.items() if table.feeds(block, table.output)}
    skipped = (each.skip_effects(each.request, each.truth, feeding, table.output, needed) for each in windows)
    effects = list(skipped) if feeding else []

    for name, value in truth.items():
        if name in table.exact:
            yield name, StoredTap(value, {}, 0.0, ties=first.ties(truth, name, floors[asked.key].values()))
            continue
        added = None
        if before := blocks.get(name):
            skip = float(f"{min(each[name] for each in effects):.4g}") if name in feeding else None
            by_precision = {key: each[name] for key, each in work_floors.items()}
            sketch = work_sketch(name, work(truth, name, truth[before]))
            added = StoredWork(before, by_precision, skip, sketch)
        own = {key: each[name] for key, each in floors.items()}
        yield name, StoredTap(value, own, float(np.abs(value).max()), added, truth.masks.get(name))


def _joined(windows: Sequence[Recorded]) -> Recorded:
    if len(windows) == 1:
        return windows[0]
    whole = Recorded()
    whole.update((name, np.concatenate([window[name] for window in windows])) for name in windows[0])
    return whole
