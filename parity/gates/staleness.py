"""What a golden was made from, and whether a case still asks for the same."""

from dataclasses import asdict
from typing import Any

import numpy as np

from convert.system.files import file_digest
from parity.errors import ParityError
from parity.gates.golden import Golden
from parity.gates.parts import Parts
from parity.inputs.clip import Clip


def settings(parts: Parts) -> dict[str, Any]:
    """Everything in a case that the truth or the limits depend on. How the engine is run is not among it."""
    job, accept = parts.entry.job, parts.entry.accept
    return {
        **{name: job[name] for name in ("arch", "model", "base", "precision")},
        **parts.reference.options,
        "type": job["type"] or "f32",
        "text": list(job["text"]),
        "signal": list(job["signal"]),
        "the number of audio files": sum(
            each.file is not None for each in parts.reference.inputs.named(job["audio"])
        )
        if job["audio"]
        else 0,
        "the kind of model file": parts.file and parts.file.format.kind,
        "allow": sorted(job.allow) or None,
        "accept": accept and asdict(accept),
    }


def input_file_digest(clip: Clip) -> str | None:
    return file_digest(clip.file) if clip.file else None


def _stale(why: str) -> ParityError:
    return ParityError(f"the golden is stale: run parity freeze.\nSince it was frozen, {why}.")


def fresh_clips(parts: Parts, golden: Golden) -> list[Clip]:
    """The case's inputs, in the golden's order, once nothing is found to have changed."""
    job, reference = parts.entry.job, parts.reference
    for name, value in settings(parts).items():
        if value != (frozen := golden.origin.get(name)):
            raise _stale(f"{name} has changed from {_shown(frozen)} to {_shown(value)}")
    at_hand = parts.converts or (reference.is_local and not job.path)
    if at_hand and reference.checkpoint.digest() != golden.checkpoint:
        raise _stale(f"the checkpoint {reference.checkpoint.label} has changed")
    if reference.inputs.from_checkpoint:
        named = zip(reference.inputs.named(*job.inputs), golden.inputs, strict=True)
        return [Clip(each.name, np.array(frozen.tokens, np.int64), each.settings) for each, frozen in named]
    given = zip(job.clips(reference), golden.inputs, strict=True)
    clips = [clip.with_window(frozen.window) for clip, frozen in given]  # so no checkpoint is needed
    for clip, frozen_input in zip(clips, golden.inputs, strict=True):
        # The same file may decode to other last bits on another processor. That is judged, not stale.
        same_file = frozen_input.file is not None and frozen_input.file == input_file_digest(clip)
        windows = len(clip.windows(job.architecture))
        if clip.digest != frozen_input.digest and not (same_file and windows == len(frozen_input.windows)):
            raise _stale(f"the audio of {clip.name} has changed")
    return clips


def _shown(value: object) -> str:
    return f"{value!r:.200}" if value or value == 0 else "none"
