"""`parity dump`: one input's taps, from the reference or from an engine."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from convert.formats.gguf_reader import GgufFile
from dumps import Dump
from dumps.format import Array
from parity import inputs
from parity.cache import Cache, library_versions
from parity.engines import open_engine
from parity.errors import ParityError
from parity.jobs.job import Job
from parity.models.model import Model
from parity.verdict.limits import Precision, floors_of, precision_for
from parity.verdict.rows import our_names


def dump(job: Job) -> Dump:
    reference = job.engine == "reference"
    with Cache() as store:
        model = Model(job, store)
        clip, *more = inputs.clips(job, model)
        if more:
            raise ParityError(
                "a dump holds one input, and several were given.\nRun parity dump once for each."
            )
        windows = [window.source for window in clip.windows(job.architecture)]
        tensors, made_by = (_reference if reference else _engine)(model, windows)
        # An engine on a given GGUF needs no checkpoint.
        checkpoint = model.checkpoint if reference or job.model or not (job.gguf or job.onnx) else None
        manifest = {
            "arch": job.arch,
            "input": clip.name,
            "input_hash": clip.digest,
            "windows": len(windows),
            "options": asdict(job.options),
            "model": checkpoint and checkpoint.label,
            "model_hash": checkpoint and checkpoint.digest(),
            "gguf_hash": model.gguf_digest,
            "seeded": checkpoint.seeded
            if checkpoint
            else job.gguf and GgufFile(job.gguf).metadata.get("ggml_parity.seeded"),
        }
        return Dump(tensors, manifest | made_by)


def _joined(windows: Sequence[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([window[name] for window in windows]) for name in windows[0]}


def _reference(model: Model, windows: list[Array]) -> tuple[dict[str, Array], dict[str, Any]]:
    """The truth, and its accumulated floors at each precision that an engine on these weights may declare."""
    from parity.replay.baseline import Baseline

    judges = [Baseline(model.reference, source, model.job.options) for source in windows]
    truth = _joined([judge.truth for judge in judges])
    implied = map(precision_for, model.encoder_types if model.uses_gguf else ())
    precisions = {name: Precision(name) for name in ("f32", *implied)}
    if model.job.precision:
        precisions[model.job.precision] = Precision(model.job.precision, stored=True)
    floors = {}
    for name, precision in precisions.items():
        runs = map(
            _joined, zip(*(judge.honest_runs(judge.request, precision) for judge in judges), strict=True)
        )
        floors[name] = {tap: floor.stored() for tap, floor in floors_of(runs, truth).items()}
    engine = f"reference ({model.reference.upstream.library}, float64)"
    return truth, {"engine": engine, "device": "CPU", "versions": library_versions(), "floors": floors}


def _engine(model: Model, windows: list[Array]) -> tuple[dict[str, Array], dict[str, Any]]:
    job = model.job
    with open_engine(job, model) as engine:
        dumps = [engine.run([source])[0] for source in windows]
    tensors = _joined([dict(our_names(each, job.architecture.taps, job.map)) for each in dumps])
    order = dict.fromkeys([*job.architecture.taps.ordered(tensors), *tensors])
    info = engine.info
    made_by = {"engine": info.name, "device": info.device, "precision": job.precision or info.precision}
    return {name: tensors[name] for name in order}, made_by | {"versions": library_versions() | info.versions}
