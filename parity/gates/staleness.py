"""What a golden was made from, and whether a case still asks for the same."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from convert import ConvertError
from convert.checkpoint import Checkpoint
from convert.system.files import file_digest, head_of, is_lfs_pointer
from parity.cache import Cache
from parity.errors import ParityError
from parity.gates.config import Entry
from parity.gates.golden import FrozenInput, Golden, input_key
from parity.gates.prepared import PreparedCase, prepare
from parity.inputs.clip import Clip
from parity.subjects.traced import file_and_name
from parity.verdict.account import WEIGHTS
from parity.verdict.align import some

Pair = tuple[Clip, FrozenInput]


def settings(entry: Entry) -> dict[str, Any]:
    """All that the truth or the limits depend on, but for the inputs. How the engine is run is not among it."""
    job = entry.job
    return {
        **{name: job[name] for name in ("arch", "model", "base", "precision")},
        **job.options,
        "type": job["type"] or "f32",
        "the kind of model file": job.format.kind if job.has_file else None,
        "allow": sorted(job.allow) or None,
        "accept": entry.accept and entry.accept.tap,
        "leave_out": WEIGHTS if WEIGHTS in job["leave_out"] else None,
    }


def changed_settings(entry: Entry, golden: Golden) -> Iterator[str]:
    for name, value in settings(entry).items():
        if name == "type" and entry.job.path:  # a file has its own, which its hashes hold
            continue
        if value != (frozen := golden.origin.get(name)):
            yield f"{name} has changed from {_shown(frozen)} to {_shown(value)}"


def fresh(entry: Entry, golden: Golden, store: Cache) -> PreparedCase:
    """The case's objects, unless its golden is stale."""
    if changes := [*changed_settings(entry, golden), *changed_code(entry, golden)]:
        raise stale("; ".join(changes))
    prepared = prepare(entry, store)
    if entry.opens_checkpoint and prepared.reference.checkpoint.digest() != golden.checkpoint:
        raise stale(f"the checkpoint {prepared.reference.checkpoint.label} has changed")
    if (names := changed_sources(entry, golden)) and not _only_saved_again(prepared, golden):
        raise stale(f"the model that it was frozen against has changed, in {some(names, 3)}")
    return prepared


def changed_code(entry: Entry, golden: Golden) -> list[str]:
    files = {name: entry.job.folder / name for name in golden.code}
    now = {name: file_digest(path) for name, path in files.items() if path.is_file()}
    return [f"{name} has changed" for name in files if now.get(name) != golden.code[name]]


def changed_sources(entry: Entry, golden: Golden) -> list[str]:
    """Of those that are at hand."""
    files = {name: entry.job.folder / name for name in golden.sources}
    at_hand = (name for name, path in files.items() if path.is_file() and not is_lfs_pointer(head_of(path)))
    return [name for name in at_hand if file_digest(files[name]) != golden.sources[name]]


def _only_saved_again(prepared: PreparedCase, golden: Golden) -> bool:
    with contextlib.suppress(ParityError, ConvertError, ImportError):  # the light install reads no pickle
        return prepared.reference.cacheable and identity_of(prepared.reference.checkpoint) == golden.identity
    return False


def identity_of(checkpoint: Checkpoint) -> str:
    return hashlib.sha256(json.dumps(checkpoint.identity()).encode()).hexdigest()


def with_its_files(prepared: PreparedCase, golden: Golden) -> Golden:
    """Once the reference has run, for it may import late. Code that lies elsewhere need not be there in a gate."""
    job = prepared.entry.job
    folder, own = job.folder.resolve(), file_and_name(job["arch"])
    homes = [folder, *([(folder / own[0]).resolve().parent] if own else [])]
    code, sources = dict[str, str](), dict[str, str]()
    # Where other processes' reads are seen too, these would make every golden stale at once.
    ours = {path.resolve() for path in (prepared.entry.file, *prepared.entry.golden.parent.glob("*"))}
    for path in (each for each in prepared.reference.files() if each.resolve() not in ours):
        is_code = path.suffix == ".py" and any(map(path.is_relative_to, homes))
        (code if is_code else sources)[os.path.relpath(path.parent.resolve() / path.name, folder)] = (
            file_digest(path)
        )
    return replace(golden, code=code, sources=sources)


def stale(why: str) -> ParityError:
    return ParityError(f"the golden is stale: run parity freeze.\nSince it was frozen, {why}.")


def not_frozen(clips: Sequence[Clip]) -> ParityError:
    return stale(
        f"{', '.join(clip.name for clip in clips)} {'has' if len(clips) == 1 else 'have'} changed or been added"
    )


def input_file_digest(clip: Clip) -> str | None:
    return file_digest(clip.file) if clip.file else None


def clips_of(prepared: PreparedCase, golden: Golden) -> list[Clip]:
    """The case's inputs, with no use of the checkpoint. A text that is not frozen has no tokens."""
    job, inputs = prepared.entry.job, prepared.reference.inputs
    if not inputs.from_checkpoint:
        return job.clips(prepared.reference)
    sources, none = {frozen.key: frozen.source for frozen in golden.inputs}, np.zeros(0, np.int64)
    return [
        Clip(
            each.name,
            sources.get(input_key(each.settings, each.file), none),
            each.settings,
            each.file,
            text=each.text,
        )
        for each in inputs.named(*job.inputs)
    ]


def paired(prepared: PreparedCase, golden: Golden, clips: Sequence[Clip]) -> tuple[list[Pair], list[Clip]]:
    """The clips that the golden holds, in whatever order and under whatever name; and the others."""
    pairs, others = [], []
    for clip in clips:
        if frozen := _frozen(prepared, golden, clip):
            pairs.append((clip.with_window(frozen.window), frozen))
        else:
            others.append(clip)
    return pairs, others


def unused_inputs(golden: Golden, pairs: Sequence[Pair]) -> list[str]:
    used = {(frozen.digest, frozen.key) for _, frozen in pairs}
    unused = (each for each in enumerate(golden.inputs, 1) if (each[1].digest, each[1].key) not in used)
    return [frozen.name or f"input {number}" for number, frozen in unused]


def _frozen(prepared: PreparedCase, golden: Golden, clip: Clip) -> FrozenInput | None:
    for frozen in golden.inputs:
        if frozen.digest == clip.digest and (
            frozen.key is None or frozen.key == input_key(clip.settings, clip.file)
        ):
            return frozen
    # The same file may decode to other last bits on another processor. That is judged, not stale.
    file, architecture = input_file_digest(clip), prepared.reference.architecture
    for frozen in (each for each in golden.inputs if file and each.file == file and not each.key):
        if len(clip.with_window(frozen.window).windows(architecture)) == len(frozen.windows):
            return frozen
    return None


def _shown(value: object) -> str:
    return f"{value!r:.200}" if value or value == 0 else "none"
