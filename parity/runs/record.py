"""`parity dump`: one input's taps, from the reference or from an engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dumps import Dump
from dumps.architectures import OPTIONS
from dumps.format import Array
from dumps.traced.table import TracedTable
from parity.cache import library_versions
from parity.engines.base import Engine
from parity.inputs.clip import Clip
from parity.models.file import ModelFile, weight_types
from parity.models.reference import Reference
from parity.progress import waiting
from parity.runs.guide import guide_to
from parity.runs.live import task_of
from parity.verdict.align import our_names
from parity.verdict.precision import to_store, with_f16_sums


def record_reference(
    reference: Reference, file: ModelFile | None, clip: Clip, precision: str | None, allow: Sequence[str] = ()
) -> Dump:
    """The truth, and its accumulated floors at each precision that an engine on these weights may declare."""
    from parity.replay.accumulated import accumulated
    from parity.replay.baseline import Baseline

    model, windows = reference.hooked(file), clip.windows(reference.architecture)
    baselines = [Baseline(model, window.source, reference.options, allow) for window in windows]
    found = accumulated(baselines, to_store(precision, weight_types(file)))
    limits = {
        key: {name: {tap: floor.stored() for tap, floor in by_tap.items()} for name, by_tap in floors.items()}
        for key, floors in (("floors", found.floors), ("work_floors", found.work_floors))
    }
    maker: dict[str, Any] = {"engine": f"reference ({model.upstream.library}, float64)", "device": "CPU"}
    if isinstance(table := baselines[0].model.architecture.taps, TracedTable):
        maker |= {"taps": table.stored()}
    made = maker | {"versions": library_versions(), "allow": list(allow), **limits, "skips": found.skips}
    tensors = {name: value.astype(np.float32) for name, value in found.truth.items()}
    return Dump(tensors, _manifest(reference, file, clip, True) | made)


def record_engine(
    reference: Reference, file: ModelFile | None, engine: Engine, clip: Clip, precision: str | None
) -> Dump:
    table, engine.guide = reference.architecture.taps, guide_to(reference, file)
    with waiting("running the engine"), engine.started(task_of(reference, file, with_f16_sums(precision))):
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
