"""`parity dump`: one input's taps, from the reference or from an engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dumps import Dump
from dumps.architectures import OPTIONS
from dumps.format import Array
from dumps.masks import MASKED
from dumps.traced.table import TracedTable
from parity.cache import library_versions
from parity.engines.base import Engine
from parity.inputs.clip import Clip
from parity.progress import waiting
from parity.runs.against_replay import AgainstReplay
from parity.runs.run import Session, task_of
from parity.subjects.file import ModelFile, weight_types
from parity.subjects.reference import Reference
from parity.verdict.align import our_names
from parity.verdict.precision import Precision, to_store, with_f16_sums
from parity.verdict.sketch import Sketch


def record_reference(
    reference: Reference, file: ModelFile | None, clip: Clip, precision: str | None, allow: Sequence[str] = ()
) -> Dump:
    """The truth, and its accumulated floors at each precision that an engine on these weights may declare."""
    from parity.replay.accumulated import accumulated

    against, model = AgainstReplay(reference, file, Precision()), reference.hooked(file)
    pieces = clip.windows(reference.architecture)
    windows = [against.passes(model, each.source, reference.options, allow) for each in pieces]
    tensors: dict[str, Array] = {}
    made: dict[str, Any] = {"engine": f"reference ({model.upstream.library}, float64)", "device": "CPU"}
    made |= {"versions": library_versions(), "allow": list(allow)}
    made |= {"floors": {}, "work_floors": {}, "skips": {}}
    for name, tap in accumulated(windows, to_store(precision, weight_types(file))):
        assert not isinstance(tap.value, Sketch)
        value = tap.value if tap.mask is None else np.where(tap.mask, MASKED, tap.value)
        tensors[name] = value.astype(np.float32) if value.dtype.kind == "f" else value
        for key, floor in tap.floors.items():
            made["floors"].setdefault(key, {})[name] = floor.stored()
        for key, of_work in tap.work.floors.items() if tap.work else ():
            made["work_floors"].setdefault(key, {})[name] = of_work.stored()
        if tap.work:
            made["skips"][name] = tap.work.skip
        if tap.ties is not None:
            made.setdefault("ties", {})[name] = tap.ties.tolist()
    if isinstance(table := windows[0].table, TracedTable):
        made["taps"] = table.stored()
    return Dump(tensors, _manifest(reference, file, clip, True) | made)


def record_engine(
    reference: Reference, file: ModelFile | None, engine: Engine, clip: Clip, precision: str | None
) -> Dump:
    table, against = reference.architecture.taps, AgainstReplay(reference, file, Precision())
    with waiting("running the engine"), engine.started(task_of(reference, file, with_f16_sums(precision))):
        engine.begin(clip)
        session, info = Session(engine, against), engine.info
        windows = clip.windows(reference.architecture)
        dumps = [session.match(each, engine.run([each.source])[0]).dump for each in windows]
    tensors = _joined([dict(our_names(each, table, info.names.renames)) for each in dumps])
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
