"""`parity freeze`: from a case to its golden. Only what has changed is computed."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from convert import ConvertError
from convert.system.atomic import atomic_output
from convert.system.files import file_digest
from dumps.traced.table import TracedTable
from parity.cache import Cache, library_versions
from parity.errors import ParityError
from parity.gates import accepting, file_hashes, staleness, texts
from parity.gates import golden as golden_file
from parity.gates.accepting import NotFrozen
from parity.gates.config import Entry
from parity.gates.golden import VERSION, FrozenInput, FrozenTap, FrozenWork, Golden, Window, input_key
from parity.gates.parts import Parts
from parity.gates.staleness import Pair
from parity.inputs.clip import Clip
from parity.models.facts import file_problems, model_facts, model_notes
from parity.models.file import weight_types
from parity.progress import log
from parity.verdict.align import some
from parity.verdict.blocks import work
from parity.verdict.precision import Precision, called_for, coarsest, to_store
from parity.verdict.sketch import sketch, work_sketch

if TYPE_CHECKING:
    from parity.replay.baseline import Baseline

_MOST_NAMED = 5


@dataclass(frozen=True)
class Wishes:
    accept_changes: bool = False  # the engine's own frozen output may be replaced by another
    again: bool = False  # run the reference even where nothing has changed


@dataclass(frozen=True)
class Outcome:
    entry: Entry
    golden: Golden
    data: bytes | None  # None if the file stays as it is
    changes: list[str]  # what changed and why


def freeze(
    entries: Sequence[Entry], unused: Sequence[Path] = (), wishes: Wishes | None = None
) -> list[Outcome]:
    """Nothing is written until every case is ready, and each file is replaced whole."""
    outcomes: list[Outcome] = []
    for entry in entries:
        log(f"freezing {entry.name}")
        with Cache() as store, entry.blamed():
            siblings = [each.golden for each in outcomes if not each.entry.accept]
            parts = Parts.of(entry, store)
            outcomes.append(
                _with_texts(parts, _frozen(parts, store, unused, siblings, wishes or Wishes()), store)
            )
    for outcome in outcomes:
        if outcome.data is not None:
            outcome.entry.golden.parent.mkdir(exist_ok=True)
            with atomic_output(outcome.entry.golden) as temporary:
                temporary.write_bytes(outcome.data)
    return outcomes


def _frozen(
    parts: Parts, store: Cache, unused: Sequence[Path], siblings: Sequence[Golden], wishes: Wishes
) -> Outcome:
    entry, clips, empty = parts.entry, parts.entry.job.clips(parts.reference), _empty(parts)
    old, changes = _previous(parts, unused, wishes)
    why_again = "ran the reference again, as asked" if wishes.again else "the model computes other values"
    wishes = replace(wishes, again=wishes.again or not parts.reference.cacheable)
    outdated = list(_outdated(parts, old, empty)) if old else []
    pairs, new = staleness.paired(parts, old, clips) if old else ([], clips)
    if (new or outdated or wishes.again) and (problems := file_problems(parts.reference, parts.file)):
        lines = [f"{problem.name}: {problem.message}" for problem in problems[:_MOST_NAMED]]
        lines += [f"and {len(problems) - _MOST_NAMED} more"] * (len(problems) > _MOST_NAMED)
        fix = "Convert it again, or set `model` to the checkpoint that it was made from."
        raise NotFrozen(entry, "the model file does not match its checkpoint", *lines, fix)
    held = old if entry.accept and old and old.origin["accept"] else None  # it holds the engine's own output
    if held and (change := accepting.change_since(held, parts, clips, wishes.accept_changes)):
        outdated.append(change)
    changes += outdated + [f"added {some([clip.name for clip in new])}"] * bool(new)
    if old and (gone := staleness.unused_inputs(old, pairs)):
        changes.append(f"removed {some(gone)}")
    if old and not (changes or wishes.again):
        return Outcome(entry, old, None, [])

    keeping = old and not (outdated or wishes.again)
    golden = replace(old, inputs=_distinct(pairs)) if old and keeping else empty
    if wanted := new if keeping else clips:
        alike = [each for each in siblings if not any(_outdated(parts, each, empty))]
        golden, truths = _with_truth(parts, golden, wanted, alike)
        if entry.accept:
            golden, said = _with_own(parts, golden, truths, held, store, wishes)
            changes += said
        else:
            golden = replace(golden, inputs=golden.inputs + _distinct(truths))
    data = golden.to_bytes()
    if entry.golden.is_file() and entry.golden.read_bytes() == data:
        return Outcome(entry, golden, None, [])
    return Outcome(entry, golden, data, changes or [why_again])


def _with_texts(parts: Parts, outcome: Outcome, store: Cache) -> Outcome:
    golden = texts.frozen(parts, outcome.golden, store)
    if golden.texts == outcome.golden.texts:
        return outcome
    data, path = golden.to_bytes(), parts.entry.golden
    if path.is_file() and path.read_bytes() == data:
        return Outcome(parts.entry, golden, None, [])
    change = f"{'stored' if golden.texts else 'removed'} upstream's texts, for max_wer"
    return Outcome(parts.entry, golden, data, [*outcome.changes, change])


def _empty(parts: Parts) -> Golden:
    """All that tells whether an earlier golden still serves. It needs no reference."""
    checkpoint = parts.reference.checkpoint
    return Golden(
        origin=staleness.settings(parts),
        checkpoint=checkpoint.digest(),
        fingerprint=file_hashes.fingerprint(parts.file),
        inputs=[],
        allowed=called_for(weight_types(parts.file)),
        own_precision=None,
        facts={},
        notes=[],
        versions={},
        identity=hashlib.sha256(json.dumps(checkpoint.identity()).encode()).hexdigest(),
        code={
            os.path.relpath(path, parts.entry.job.folder.resolve()): file_digest(path)
            for path in parts.reference.code_files()
        },
    )


def _previous(parts: Parts, unused: Sequence[Path], wishes: Wishes) -> tuple[Golden | None, list[str]]:
    """The case's golden. A renamed case finds its own among the `unused`, so a new name blesses nothing."""
    entry = parts.entry
    if entry.golden.exists():
        try:
            return golden_file.read(entry.golden), []
        except (ParityError, ConvertError) as error:
            why = str(error).splitlines()[0].rstrip(".")
            return None, [accepting.unchecked(why, wishes.accept_changes) if entry.accept else why]
    orphans = {}
    for path in unused:
        with contextlib.suppress(ParityError, ConvertError, OSError):
            orphans[path] = golden_file.read(path)
    differences = {path: len(list(staleness.changed_settings(parts, each))) for path, each in orphans.items()}
    for path in sorted(orphans, key=differences.__getitem__):
        origin = orphans[path].origin
        if not differences[path] or (
            entry.accept and origin["accept"] and origin["arch"] == entry.job["arch"]
        ):
            return orphans[path], [f"a new name; started from {path.name}, which no case uses"]
    return None, ["a new case"]


def _outdated(parts: Parts, old: Golden, now: Golden) -> Iterator[str]:
    """Why none of the numbers in `old` can be kept."""
    if old.version < VERSION:
        yield f"upgraded from version {old.version}, to hold each block's own work"
    yield from staleness.changed_settings(parts, old)
    yield from staleness.changed_code(parts, old)
    if old.checkpoint != now.checkpoint:
        yield f"the checkpoint {parts.reference.checkpoint.label} has changed"
    elif old.version == VERSION and old.identity != now.identity:
        yield f"the files beside the weights of {parts.reference.checkpoint.label} have changed"
    yield from file_hashes.in_words(old.fingerprint, now.fingerprint)
    if old.allowed != now.allowed:
        yield f"the weights now call for {now.allowed}, not {old.allowed}"


def _distinct(pairs: Sequence[Pair]) -> list[FrozenInput]:
    return list({(frozen.digest, frozen.key): frozen for _, frozen in pairs}.values())


def _with_truth(
    parts: Parts, golden: Golden, clips: Sequence[Clip], alike: Sequence[Golden]
) -> tuple[Golden, list[Pair]]:
    """What upstream computes on these clips, and `golden` with the facts of that. `alike` may have some already."""
    from parity.replay.baseline import Baseline

    job, reference, file = parts.entry.job, parts.reference, parts.file
    precisions = to_store(
        job["precision"], weight_types(file), any_device=True, f16_sums=job["device"] != "cpu"
    )
    model, f16_sums = reference.hooked(file), any(each.f16_sums for each in precisions)
    shared = [frozen for each in alike for frozen in each.inputs if frozen.has_f16_sums == f16_sums]
    known = replace(golden, inputs=shared)
    pairs, others = staleness.paired(parts, known, clips)
    for clip in others:
        log(f"running the reference on {clip.name}")
        baselines = (
            Baseline(model, window.source, reference.options, job.allow)
            for window in clip.windows(job.architecture)
        )
        stored, table = reference.inputs.from_checkpoint, model.on(clip.source).architecture.taps
        traced = table if isinstance(table, TracedTable) else None
        frozen = FrozenInput(
            clip.digest,
            staleness.input_file_digest(clip),
            clip.source.tolist() if stored and not traced else None,
            [frozen_window(baseline, precisions) for baseline in baselines],
            clip.window(),
            clip.name,
            input_key(clip.settings, clip.file) if stored else None,
            clip.source if traced else None,
            traced,
        )
        pairs.append((clip, frozen))
    facts = model_facts(reference) | {"reference": f"{model.upstream.library}, float64"}
    return replace(
        golden, facts=facts, notes=model_notes(reference, file), versions=library_versions()
    ), pairs


def _with_own(
    parts: Parts, golden: Golden, truths: Sequence[Pair], held: Golden | None, store: Cache, wishes: Wishes
) -> tuple[Golden, list[str]]:
    """`golden` with these inputs added, as the engine computes them from the accepted tap on."""
    entry = parts.entry
    assert entry.accept
    own = accepting.own_output(parts, truths, golden.allowed, store, whole=not golden.inputs)
    said = []
    if held and (more := [step for step in own.deviating if step not in held.deviating]):
        if not wishes.accept_changes:
            why = f"the engine now deviates in {some(more)} too"
            find = f"to find the cause: {entry.command_line()}"
            raise NotFrozen(entry, why, find, accepting.IF_MEANT)
        said.append(f"took in new deviations, in {some(more)}")
    golden = replace(
        golden,
        inputs=golden.inputs
        + _distinct([(clip, each) for (clip, _), each in zip(truths, own.inputs, strict=True)]),
        own_precision=coarsest([own.precision, golden.own_precision or own.precision]),
        deviating=list(dict.fromkeys([*golden.deviating, *own.deviating])),
    )
    return golden, [*said, entry.accept.note(golden.deviating), *own.advice]


def frozen_window(baseline: "Baseline", precisions: Sequence[Precision]) -> Window:
    from parity.replay.accumulated import accumulated

    found = accumulated([baseline], precisions)

    def frozen_work(name: str) -> FrozenWork | None:
        if (before := found.blocks.get(name)) is None:
            return None
        floors = {each: by_block[name] for each, by_block in found.work_floors.items()}
        return FrozenWork(
            before, work_sketch(name, work(found.truth, name, found.truth[before])), floors, found.skips[name]
        )

    return {
        name: FrozenTap(
            sketch(name, value),
            {each: by_tap[name] for each, by_tap in found.floors.items()},
            float(np.abs(value).max()),
            work=frozen_work(name),
        )
        for name, value in found.truth.items()
    }
