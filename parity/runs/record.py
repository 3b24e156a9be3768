"""`parity dump`: one input's taps, from the reference or from an engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dumps import Dump
from dumps.architectures import OPTIONS
from dumps.format import Array
from parity.cache import library_versions
from parity.engines.base import Engine
from parity.inputs.clip import Clip
from parity.models.file import ModelFile, weight_types
from parity.models.reference import Reference
from parity.runs.live import task_of
from parity.verdict.align import our_names
from parity.verdict.limits import floors_of
from parity.verdict.precision import to_store


def record_reference(reference: Reference, file: ModelFile | None, clip: Clip, precision: str | None) -> Dump:
    """The truth, and its accumulated floors at each precision that an engine on these weights may declare."""
    from parity.replay.baseline import Baseline

    model = reference.hooked(file)
    baselines = [
        Baseline(model, window.source, reference.options) for window in clip.windows(reference.architecture)
    ]
    truth = _joined([baseline.truth for baseline in baselines])
    floors = {}
    for each in to_store(precision, weight_types(file)):
        runs = zip(*(baseline.honest_runs(baseline.request, each) for baseline in baselines), strict=True)
        floors[each.name] = {
            tap: floor.stored() for tap, floor in floors_of(map(_joined, runs), truth).items()
        }
    maker = {"engine": f"reference ({model.upstream.library}, float64)", "device": "CPU"}
    return Dump(
        truth,
        _manifest(reference, file, clip, True) | maker | {"versions": library_versions(), "floors": floors},
    )


def record_engine(
    reference: Reference, file: ModelFile | None, engine: Engine, clip: Clip, precision: str | None
) -> Dump:
    table = reference.architecture.taps
    with engine.started(task_of(reference, file)):
        engine.begin(clip)
        dumps = [engine.run([window.source])[0] for window in clip.windows(reference.architecture)]
    info = engine.info
    tensors = _joined([dict(our_names(each, table, info.reading.renames)) for each in dumps])
    maker = {"engine": info.name, "device": info.device, "precision": precision or info.declared.name}
    # An engine on a given file needs no checkpoint.
    manifest = _manifest(reference, file, clip, bool(reference.source or not (file and file.label)))
    return Dump(
        {name: tensors[name] for name in [*table.ordered(tensors), *tensors]},
        manifest | maker | {"versions": library_versions() | info.versions},
    )


def _joined(windows: Sequence[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([window[name] for window in windows]) for name in windows[0]}


def _manifest(
    reference: Reference, file: ModelFile | None, clip: Clip, with_checkpoint: bool
) -> dict[str, Any]:
    checkpoint = reference.checkpoint if with_checkpoint else None
    return {
        "arch": reference.architecture.name,
        "input": clip.name,
        "input_hash": clip.digest,
        "windows": len(clip.windows(reference.architecture)),
        "options": {name: option.values[0] for name, option in OPTIONS.items()} | dict(reference.options),
        "model": checkpoint and checkpoint.label,
        "model_hash": checkpoint and checkpoint.digest(),
        "gguf_hash": file and file.digest,
        "seeded": checkpoint.seeded if checkpoint else file and file.format.origin(file.path).seeded,
    }
