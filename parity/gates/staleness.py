"""What a golden was made from, and whether a case still asks for the same."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from convert.system.files import file_digest
from parity.errors import ParityError
from parity.gates.golden import FrozenInput, Golden, input_key
from parity.gates.parts import Parts
from parity.inputs.clip import Clip

Pair = tuple[Clip, FrozenInput]


def settings(parts: Parts) -> dict[str, Any]:
    """All that the truth or the limits depend on, but for the inputs. How the engine is run is not among it."""
    job, accept = parts.entry.job, parts.entry.accept
    return {
        **{name: job[name] for name in ("arch", "model", "base", "precision")},
        **parts.reference.options,
        "type": job["type"] or "f32",
        "the kind of model file": parts.file and parts.file.format.kind,
        "allow": sorted(job.allow) or None,
        "accept": accept and accept.tap,
    }


def changed_settings(parts: Parts, golden: Golden) -> Iterator[str]:
    for name, value in settings(parts).items():
        if name == "type" and parts.entry.job.path:  # a file has its own, which its hashes hold
            continue
        if value != (frozen := golden.origin.get(name)):
            yield f"{name} has changed from {_shown(frozen)} to {_shown(value)}"


def require_fresh(parts: Parts, golden: Golden) -> None:
    reference, changes = parts.reference, list(changed_settings(parts, golden))
    if not changes and parts.opens_checkpoint and reference.checkpoint.digest() != golden.checkpoint:
        changes.append(f"the checkpoint {reference.checkpoint.label} has changed")
    changes += changed_code(parts, golden)
    if changes:
        raise stale("; ".join(changes))


def changed_code(parts: Parts, golden: Golden) -> list[str]:
    files = {name: parts.entry.job.folder / name for name in golden.code}
    return [
        f"{name} has changed"
        for name, path in files.items()
        if not path.is_file() or file_digest(path) != golden.code[name]
    ]


def stale(why: str) -> ParityError:
    return ParityError(f"the golden is stale: run parity freeze.\nSince it was frozen, {why}.")


def not_frozen(clips: Sequence[Clip]) -> ParityError:
    return stale(
        f"{', '.join(clip.name for clip in clips)} {'has' if len(clips) == 1 else 'have'} changed or been added"
    )


def input_file_digest(clip: Clip) -> str | None:
    return file_digest(clip.file) if clip.file else None


def clips_of(parts: Parts, golden: Golden) -> list[Clip]:
    """The case's inputs, with no use of the checkpoint. A text that is not frozen has no tokens."""
    job, inputs = parts.entry.job, parts.reference.inputs
    if not inputs.from_checkpoint:
        return job.clips(parts.reference)
    sources, none = {frozen.key: frozen.source for frozen in golden.inputs}, np.zeros(0, np.int64)
    return [
        Clip(each.name, sources.get(input_key(each.settings, each.file), none), each.settings, each.file)
        for each in inputs.named(*job.inputs)
    ]


def paired(parts: Parts, golden: Golden, clips: Sequence[Clip]) -> tuple[list[Pair], list[Clip]]:
    """The clips that the golden holds, in whatever order and under whatever name; and the others."""
    pairs, others = [], []
    for clip in clips:
        if frozen := _frozen(parts, golden, clip):
            pairs.append((clip.with_window(frozen.window), frozen))
        else:
            others.append(clip)
    return pairs, others


def unused_inputs(golden: Golden, pairs: Sequence[Pair]) -> list[str]:
    used = {(frozen.digest, frozen.key) for _, frozen in pairs}
    return [
        frozen.name or f"input {number}"
        for number, frozen in enumerate(golden.inputs, 1)
        if (frozen.digest, frozen.key) not in used
    ]


def _frozen(parts: Parts, golden: Golden, clip: Clip) -> FrozenInput | None:
    for frozen in golden.inputs:
        if frozen.digest == clip.digest and (
            frozen.key is None or frozen.key == input_key(clip.settings, clip.file)
        ):
            return frozen
    # The same file may decode to other last bits on another processor. That is judged, not stale.
    file, architecture = input_file_digest(clip), parts.reference.architecture
    for frozen in (each for each in golden.inputs if file and each.file == file and not each.key):
        if len(clip.with_window(frozen.window).windows(architecture)) == len(frozen.windows):
            return frozen
    return None


def _shown(value: object) -> str:
    return f"{value!r:.200}" if value or value == 0 else "none"
