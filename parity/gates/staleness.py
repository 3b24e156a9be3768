"""What a golden was made from, and whether a case still asks for the same."""

import os
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from parity import cache, inputs
from parity.errors import ParityError
from parity.gates.config import Entry
from parity.gates.golden import Golden
from parity.inputs import Clip, audio
from parity.models.model import Model


def settings(entry: Entry, model: Model) -> dict[str, Any]:
    """Everything in a case that the truth or the limits depend on. How the engine is run is not among it."""
    job, gguf = entry.job, "GGUF" if model.uses_gguf else None
    return {
        **{name: getattr(job, name) for name in ("arch", "model", "base", "precision")},
        **asdict(job.options),
        "type": job.type or "f32",
        "text": list(job.text),
        "signal": list(job.signal),
        "the number of audio files": len(job.audio),
        "the kind of model file": "ONNX" if job.engine_name == "onnxruntime" else gguf,
        "accept": entry.accept and asdict(entry.accept),
    }


def file_digest(clip: Clip) -> str | None:
    if clip.job.signal or clip.job.architecture.tokenize:
        return None
    return cache.file_digest(clip.job.audio[0] if clip.job.audio else audio.SPEECH)


def converts(model: Model) -> bool:
    """Whether the file under test is made from the checkpoint on every run."""
    job = model.job
    return not (job.gguf or job.onnx) and (model.uses_gguf or job.engine_name == "onnxruntime")


def _stale(why: str) -> ParityError:
    return ParityError(f"the golden is stale: run parity freeze.\nSince it was frozen, {why}.")


def fresh_clips(entry: Entry, model: Model, golden: Golden) -> list[Clip]:
    """The case's inputs, in the golden's order, once nothing is found to have changed."""
    job = entry.job
    for name, value in settings(entry, model).items():
        if value != (frozen := golden.origin.get(name)):
            raise _stale(f"{name} has changed from {_shown(frozen)} to {_shown(value)}")
    local = any(os.path.lexists(os.path.expanduser(path)) for path in (job.model, job.base) if path)  # noqa: PTH111
    at_hand = converts(model) or (local and not (job.gguf or job.onnx))
    if at_hand and model.checkpoint.digest() != golden.checkpoint:
        raise _stale(f"the checkpoint {model.checkpoint.label} has changed")
    if job.architecture.tokenize:
        return _token_clips(entry, golden)
    clips = inputs.clips(job, model)
    for clip, frozen_input in zip(clips, golden.inputs, strict=True):
        # The same file may decode to other last bits on another processor. That is judged, not stale.
        same_file = frozen_input.file is not None and frozen_input.file == file_digest(clip)
        windows = len(clip.windows(job.architecture))
        if clip.digest != frozen_input.digest and not (same_file and windows == len(frozen_input.windows)):
            raise _stale(f"the audio of {clip.name} has changed")
    return clips


def _shown(value: object) -> str:
    return f"{value!r:.200}" if value or value == 0 else "none"


def _token_clips(entry: Entry, golden: Golden) -> list[Clip]:
    job, alone = entry.job, entry.job.without_inputs()
    named = [
        (text if len(text) <= 40 else text[:37] + "...", replace(alone, text=(text,))) for text in job.text
    ]
    named += [(name, replace(alone, signal=(name,))) for name in job.signal]
    return [
        Clip(name, np.array(frozen.tokens, np.int64), single)
        for (name, single), frozen in zip(named or [("bundled text", alone)], golden.inputs, strict=True)
    ]
