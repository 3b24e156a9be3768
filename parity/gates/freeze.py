"""`parity freeze`: from a case to its golden. Only what has changed is computed."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from convert import ConvertError
from convert.system.atomic import atomic_output
from dumps.traced.table import TracedTable
from parity.cache import Cache, library_versions
from parity.errors import Bug, ParityError
from parity.faults.ids import in_a_graph, is_of_a_graph
from parity.gates import accepting, check, file_hashes, staleness, texts
from parity.gates import golden as golden_file
from parity.gates.accepting import NotFrozen
from parity.gates.config import Entry
from parity.gates.golden import VERSION, FrozenInput, Golden, Window, input_key
from parity.gates.prepared import PreparedCase, prepare
from parity.gates.staleness import Pair
from parity.gates.trial import Trial
from parity.inputs.clip import Clip
from parity.progress import log
from parity.refusals import as_parity_error
from parity.reports import summary
from parity.reports.findings import allow_ids
from parity.reports.format import at_most
from parity.runs.against_replay import AgainstReplay
from parity.subjects.facts import file_problems, model_facts, model_notes, unverified
from parity.subjects.file import weight_types
from parity.verdict.align import some
from parity.verdict.precision import OF_A_GRAPH, Precision, coarsest, precision_for, to_store
from parity.verdict.result import Case, unjudged
from parity.verdict.sketch import sketch

if TYPE_CHECKING:
    from parity.replay.passes import Passes

_MOST_NAMED = 5


@dataclass(frozen=True)
class FrozenCase:
    entry: Entry
    golden: Golden
    data: bytes | None  # None if the file stays as it is
    changes: list[str]  # what changed and why
    cases: Sequence[Case] = ()  # the gate's judgement, as far as there was an engine to judge
    warnings: Sequence[str] = ()  # what else the gate would say


def freeze(
    entries: Sequence[Entry], unused: Sequence[Path] = (), agreed: bool = False, again: bool = False
) -> list[FrozenCase]:
    """Nothing is written until every case is ready, and each file is replaced whole.

    If `agreed`, the engine's own frozen output may be replaced by another. `again` runs the reference in any case.
    """
    outcomes: list[FrozenCase] = []
    for entry in entries:
        log(f"freezing {entry.name}")
        with Cache() as store, entry.blamed():
            prepared = prepare(entry, store)
            siblings = [each.golden for each in outcomes if not each.entry.accept]
            outcome = _with_texts(prepared, _frozen(prepared, unused, siblings, agreed, again), store)
            outcomes.append(_tried(prepared, outcome))
    for outcome in outcomes:
        if outcome.data is not None:
            outcome.entry.golden.parent.mkdir(exist_ok=True)
            with atomic_output(outcome.entry.golden) as temporary:
                temporary.write_bytes(outcome.data)
    return outcomes


def _frozen(
    prepared: PreparedCase, unused: Sequence[Path], siblings: Sequence[Golden], agreed: bool, again: bool
) -> FrozenCase:
    entry, clips, empty = prepared.entry, prepared.entry.job.clips(prepared.reference), _empty(prepared)
    old, changes = _previous(prepared, unused, agreed)
    why_again = "ran the reference again, as asked" if again else "the model computes other values"
    again = again or not prepared.reference.cacheable
    outdated = list(_outdated(prepared, old, empty)) if old else []
    pairs, new = staleness.paired(prepared, old, clips) if old else ([], clips)
    if (new or outdated or again) and (problems := file_problems(prepared.reference, prepared.file)):
        lines = at_most(_MOST_NAMED, map(str, problems))
        fix = "Convert it again, or set `model` to the checkpoint that it was made from."
        raise NotFrozen(entry, "the model file does not match its checkpoint", *lines, fix)
    if (new or outdated or again) and (
        why := unverified(prepared.reference, prepared.file, entry.job["leave_out"])
    ):
        raise ParityError(why)
    for name, why in prepared.reference.unreached(clip.source for clip in clips).items():
        if name not in entry.job["leave_out"]:
            raise ParityError(why)
    held = old if entry.accept and old and old.origin["accept"] else None  # it holds the engine's own output
    if held and (change := accepting.change_since(held, prepared, clips, agreed)):
        outdated.append(change)
    changes += outdated + ([f"added {some([clip.name for clip in new])}"] if new else [])
    if old and (gone := staleness.unused_inputs(old, pairs)):
        changes.append(f"removed {some(gone)}")
    if old and not (changes or again):
        if (moved := staleness.with_its_files(prepared, old)).sources == old.sources:
            return FrozenCase(entry, old, None, [])
        return _to_write(entry, moved, ["the checkpoint is the same, in other files"])

    keeping = old and not (outdated or again)
    golden = replace(old, inputs=_distinct(pairs)) if old and keeping else empty
    if wanted := new if keeping else clips:
        alike = [each for each in siblings if not any(_outdated(prepared, each, empty))]
        golden, truths = _with_truth(prepared, golden, wanted, alike)
        if entry.accept:
            golden, said = _with_own(prepared, golden, truths, held, agreed)
            changes += said
        else:
            golden = replace(golden, inputs=golden.inputs + _distinct(truths))
    return _to_write(entry, staleness.with_its_files(prepared, golden), changes or [why_again])


def _to_write(entry: Entry, golden: Golden, changes: list[str]) -> FrozenCase:
    data = golden.to_bytes()
    if entry.golden.is_file() and entry.golden.read_bytes() == data:
        return FrozenCase(entry, golden, None, [])
    return FrozenCase(entry, golden, data, changes)


def _with_texts(prepared: PreparedCase, outcome: FrozenCase, store: Cache) -> FrozenCase:
    golden = texts.frozen(prepared, outcome.golden, store)
    if all(getattr(golden, name) == getattr(outcome.golden, name) for name in ("texts", "asked", "whole")):
        return outcome
    change = f"{'stored' if golden.texts else 'removed'} upstream's texts, for max_wer"
    return _to_write(prepared.entry, golden, [*outcome.changes, change])


def _tried(prepared: PreparedCase, outcome: FrozenCase) -> FrozenCase:
    """With the gate's judgement, and with the proof of a ggml engine's graph if that holds."""
    entry, golden = prepared.entry, outcome.golden
    trial = Trial(
        prepared, golden, staleness.paired(prepared, golden, entry.job.clips(prepared.reference))[0], True
    )
    try:
        with as_parity_error():
            cases = check.judged(trial, {})
    except ParityError as error:
        if isinstance(error, Bug):
            raise
        cases = [unjudged(entry.name, error)]
    check.label(entry, cases, alone=True)
    inputs = trial.proved()
    if any(new.proofs != old.proofs for new, old in zip(inputs, golden.inputs, strict=True)):
        change = "held the engine's graph against upstream, and stored it"
        outcome = _to_write(entry, replace(golden, inputs=inputs), [*outcome.changes, change])
    for case in cases:
        if ids := allow_ids(case.failures):
            case.remedies.append(
                f"in {entry.file.name}, that is allow = {json.dumps([*entry.job.allow, *ids.split(',')])}"
            )
    # An engine need not be built yet, a dump may be that of an earlier one, and max_wer is no part of a golden.
    idle = [
        case
        for case in cases
        if case.unjudged
        or case.crashed
        or (case.failed and (prepared.engine.one_input or texts.is_rate(case)))
    ]
    judged = [case for case in cases if not any(case is each for each in idle)]
    return replace(outcome, cases=judged, warnings=list(dict.fromkeys(map(summary.one_line, idle))))


def _empty(prepared: PreparedCase) -> Golden:
    """All that tells whether an earlier golden still serves. It needs no reference."""
    checkpoint = prepared.reference.checkpoint
    return Golden(
        origin=staleness.settings(prepared.entry),
        checkpoint=checkpoint.digest(),
        fingerprint=file_hashes.fingerprint(prepared.file),
        inputs=[],
        allowed=precision_for(weight_types(prepared.file)),
        own_precision=None,
        facts={},
        notes=[],
        versions={},
        identity=staleness.identity_of(checkpoint),
    )


def _previous(
    prepared: PreparedCase, unused: Sequence[Path], agreed: bool
) -> tuple[Golden | None, list[str]]:
    """The case's golden. A renamed case finds its own among the `unused`, so a new name blesses nothing."""
    entry = prepared.entry
    if entry.golden.exists():
        try:
            return golden_file.read(entry.golden), []
        except (ParityError, ConvertError) as error:
            why = str(error).splitlines()[0].rstrip(".")
            return None, [accepting.unchecked(why, agreed) if entry.accept else why]
    orphans = {}
    for path in unused:
        with contextlib.suppress(ParityError, ConvertError, OSError):
            orphans[path] = golden_file.read(path)
    differences = {
        path: len(list(staleness.changed_settings(prepared.entry, each))) for path, each in orphans.items()
    }
    for path in sorted(orphans, key=differences.__getitem__):
        origin = orphans[path].origin
        if not differences[path] or (
            entry.accept and origin["accept"] and origin["arch"] == entry.job["arch"]
        ):
            return orphans[path], [f"a new name; started from {path.name}, which no case uses"]
    return None, ["a new case"]


def _outdated(prepared: PreparedCase, old: Golden, now: Golden) -> Iterator[str]:
    """Why none of the numbers in `old` can be kept."""
    if old.version < VERSION:
        yield f"upgraded from version {old.version}"
    yield from staleness.changed_settings(prepared.entry, old)
    yield from staleness.changed_code(prepared.entry, old)
    if not prepared.reference.cacheable:
        yield from (f"{name} has changed" for name in staleness.changed_sources(prepared.entry, old))
    if old.checkpoint != now.checkpoint:
        yield f"the checkpoint {prepared.reference.checkpoint.label} has changed"
    elif old.version > 1 and old.identity != now.identity:
        yield f"the files beside the weights of {prepared.reference.checkpoint.label} have changed"
    yield from file_hashes.in_words(old.fingerprint, file_hashes.as_frozen(now.fingerprint, old)[0])
    if old.allowed != now.allowed:
        yield f"the weights now call for {now.allowed}, not {old.allowed}"


def _distinct(pairs: Sequence[Pair]) -> list[FrozenInput]:
    return list({(frozen.digest, frozen.key): frozen for _, frozen in pairs}.values())


def _with_truth(
    prepared: PreparedCase, golden: Golden, clips: Sequence[Clip], alike: Sequence[Golden]
) -> tuple[Golden, list[Pair]]:
    """What upstream computes on these clips, and `golden` with the facts of that. `alike` may have some already."""
    job, reference, file = prepared.entry.job, prepared.reference, prepared.file
    precisions = to_store(
        job["precision"], weight_types(file), any_device=True, f16_sums=job["device"] != "cpu"
    )
    model, f16_sums = reference.hooked(file), any(each.f16_sums for each in precisions)
    shared = [
        replace(own, proofs={}) for each in alike for own in each.inputs if own.has_f16_sums == f16_sums
    ]
    known = replace(golden, inputs=shared)
    pairs, others = staleness.paired(prepared, known, clips)
    allow = [each for each in job.allow if not is_of_a_graph(each)]
    unrounded = [each for id in allow for each in in_a_graph(id)]

    def windows(clip: Clip, allow: Sequence[str], precisions: Sequence[Precision]) -> list[Window]:
        passes = partial(AgainstReplay(reference, file, precisions[0]).passes, model, allow=allow)
        return [
            frozen_window(passes(each.source, reference.options), precisions)
            for each in clip.windows(job.architecture)
        ]

    for clip in others:
        log(f"running the reference on {clip.name}")
        stored, table = reference.inputs.from_checkpoint, model.on(clip.source).architecture.taps
        traced = table if isinstance(table, TracedTable) else None
        frozen = FrozenInput(
            clip.digest,
            staleness.input_file_digest(clip),
            clip.source.tolist() if stored and not traced else None,
            windows(clip, allow, precisions),
            clip.window(),
            clip.name,
            input_key(clip.settings, clip.file) if stored else None,
            clip.source if traced else None,
            traced,
            windows(clip, unrounded, [OF_A_GRAPH])
            if unrounded != allow and not prepared.entry.accept
            else [],
        )
        pairs.append((clip, frozen))
    facts = model_facts(reference) | {"reference": f"{model.upstream.library}, float64"}
    notes = model_notes(reference, file)
    return replace(golden, facts=facts, notes=notes, versions=library_versions()), pairs


def _with_own(
    prepared: PreparedCase, golden: Golden, truths: Sequence[Pair], held: Golden | None, agreed: bool
) -> tuple[Golden, list[str]]:
    """`golden` with these inputs added, as the engine computes them from the accepted tap on."""
    entry = prepared.entry
    assert entry.accept
    own = accepting.own_output(prepared, truths, golden.allowed, whole=not golden.inputs)
    said = []
    if held and (more := [step for step in own.deviating if step not in held.deviating]):
        if not agreed:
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


def frozen_window(passes: "Passes", precisions: Sequence[Precision]) -> Window:
    from parity.replay.accumulated import accumulated

    return {
        name: tap if name in passes.table.exact else replace(tap, value=sketch(name, np.asarray(tap.value)))
        for name, tap in accumulated([passes], precisions)
    }
