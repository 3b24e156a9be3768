"""`parity freeze`: from a case to its golden."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from convert.system.atomic import atomic_output
from dumps import Dump
from parity.cache import Cache, library_versions
from parity.errors import EngineCrash, ParityError
from parity.gates import file_hashes, staleness
from parity.gates.config import Accepted, Entry
from parity.gates.golden import FrozenInput, FrozenTap, FrozenWork, Golden, Window
from parity.gates.parts import Parts
from parity.inputs.clip import Clip
from parity.models.facts import file_problems, model_facts, model_notes
from parity.models.file import weight_types
from parity.progress import log
from parity.replay.accumulated import accumulated
from parity.replay.baseline import Baseline
from parity.reports.format import printable
from parity.runs.live import task_of
from parity.runs.replay_judge import ReplayJudge, Scrutiny
from parity.runs.session import Session
from parity.verdict.align import align
from parity.verdict.blocks import work
from parity.verdict.describe import unusable
from parity.verdict.precision import Precision, allowed, called_for, to_store
from parity.verdict.result import Problem
from parity.verdict.sketch import sketch, work_sketch

_MOST_NAMED = 5


class WrongFile(Exception):
    """The file to be frozen does not hold its checkpoint, which is a failure of parity and not of usage."""

    def __init__(self, entry: Entry, problems: Sequence[Problem]) -> None:
        lines = [f"FAIL: {entry.name}: the model file does not match its checkpoint, so nothing was frozen"]
        lines += [f"  {problem.name}: {problem.message}" for problem in problems[:_MOST_NAMED]]
        lines += [f"  and {len(problems) - _MOST_NAMED} more"] * (len(problems) > _MOST_NAMED)
        lines.append("  Convert it again, or set `model` to the checkpoint that it was made from.")
        super().__init__("\n".join(map(printable, lines)))


def freeze(entries: Sequence[Entry]) -> None:
    """Nothing is written until every case is ready, and each file is replaced whole."""
    made = {}
    for entry in entries:
        log(f"freezing {entry.name}")
        with Cache() as store, entry.blamed():
            made[entry.golden] = _golden(Parts.of(entry, store), store).to_bytes()
    for path, data in made.items():
        path.parent.mkdir(exist_ok=True)
        with atomic_output(path) as temporary:
            temporary.write_bytes(data)


def _golden(parts: Parts, store: Cache) -> Golden:
    entry, job, reference, file = parts.entry, parts.entry.job, parts.reference, parts.file
    clips = job.clips(reference)
    if problems := file_problems(reference, file):
        raise WrongFile(entry, problems)
    model, precisions = (
        reference.hooked(file),
        to_store(job["precision"], weight_types(file), any_device=True),
    )
    frozen = [
        FrozenInput(
            clip.digest,
            staleness.input_file_digest(clip),
            clip.source.tolist() if reference.inputs.from_checkpoint else None,
            [
                frozen_window(Baseline(model, window.source, reference.options, job.allow), precisions)
                for window in clip.windows(job.architecture)
            ],
            clip.window(),
        )
        for clip in clips
    ]
    golden = Golden(
        origin=staleness.settings(parts),
        checkpoint=reference.checkpoint.digest(),
        fingerprint=file_hashes.fingerprint(file),
        inputs=frozen,
        allowed=called_for(weight_types(file)),
        own_precision=None,
        facts=model_facts(reference) | {"reference": f"{model.upstream.library}, float64"},
        notes=model_notes(reference, file),
        versions=library_versions(),
    )
    return _accepting(entry.accept, parts, clips, golden, store) if entry.accept else golden


def frozen_window(baseline: Baseline, precisions: Sequence[Precision]) -> Window:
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


def _accepting(accept: Accepted, parts: Parts, clips: Sequence[Clip], golden: Golden, store: Cache) -> Golden:
    """The golden with the engine's own output from the accepted tap on, and a note of what that lets in."""
    job, taps = parts.entry.job, parts.reference.hooked(parts.file).taps
    first = job.architecture.taps.aliases(taps).get(accept.tap, accept.tap)
    if first not in taps:
        raise ParityError(f"accept names {accept.tap!r}, which is no tap.\nThe taps are {', '.join(taps)}.")
    deviating: set[str] = set()
    frozen = []
    with parts.engine.started(task_of(parts.reference, parts.file)) as engine:
        precision, _ = allowed(job["precision"], engine.info.declared, golden.allowed, frozen=True)
        session = Session(
            engine,
            ReplayJudge(parts.reference, parts.file, precision, store, Scrutiny(job.allow, details=False)),
        )
        for clip, truth in zip(clips, golden.inputs, strict=True):
            windows = []
            for (cases, single), window in zip(session.windows(clip), truth.windows, strict=True):
                if single is None:
                    raise EngineCrash(cases[0].problems[0].message)
                deviating |= {row.name for case in cases for row in case.failures}
                windows.append(_own(parts, first, single.dump, window))
            frozen.append(replace(truth, windows=windows))
    steps = [name for name in taps[taps.index(first) :] if name in deviating]
    found = f"deviated in {', '.join(steps)}" if steps else "did not deviate from there on, so accept can go"
    note = f"accepted from {first} on: {accept.reason} (when frozen, the engine {found})"
    log(printable(note))
    return replace(golden, inputs=frozen, own_precision=precision.name, notes=[*golden.notes, note])


def _own(parts: Parts, first: str, dump: Dump, truth: Window) -> Window:
    names = list(truth)
    shapes = {name: tap.sketch.shape for name, tap in truth.items()}
    engine = align(dump, shapes, parts.reference.architecture.taps, parts.engine.info.reading).shaped(shapes)
    window = dict(truth)  # absent taps stay, as aliases such as encoders_mid count on the whole stack
    for name in names[names.index(first) :]:
        value = engine.tensors.get(name)
        if value is None and name not in engine.required:
            continue
        if value is None or (flaw := unusable(value, value.shape or (1,))):
            problem = "it is missing" if value is None else flaw
            raise ParityError(f"the engine's {name} cannot be accepted: {problem}.\nFix that first.")
        window[name] = replace(truth[name], sketch=sketch(name, value), own=True)
        if (frozen := truth[name].work) and frozen.before in engine.tensors:
            before = engine.tensors[frozen.before]
            own = (
                work_sketch(name, work(engine.tensors, name, before)) if before.shape == value.shape else None
            )
            if own is not None and not own.any():
                raise ParityError(
                    f"the engine's {name} cannot be accepted: its block is skipped.\nFix that first."
                )
            window[name] = replace(window[name], work=None if own is None else replace(frozen, sketch=own))
    return window
