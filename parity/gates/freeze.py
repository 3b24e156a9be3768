"""`parity freeze`: from a case to its golden."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from convert.system.atomic import atomic_output
from dumps import Dump
from parity import inputs
from parity.cache import Cache, library_versions
from parity.errors import EngineCrash, ParityError
from parity.gates import precision, staleness
from parity.gates.config import Accepted, Entry
from parity.gates.file_hashes import held
from parity.gates.golden import FrozenInput, FrozenTap, Golden, Window
from parity.gates.sketch import sketch
from parity.inputs import Clip
from parity.models.model import Model
from parity.progress import log
from parity.replay.baseline import Baseline
from parity.reports.format import printable
from parity.runs.session import Session
from parity.verdict.describe import unusable
from parity.verdict.limits import Precision, allowed_by
from parity.verdict.result import Problem
from parity.verdict.rows import align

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
        with Cache() as store, entry.at_home():
            made[entry.golden] = _golden(entry, Model(entry.job, store)).to_bytes()
    for path, data in made.items():
        path.parent.mkdir(exist_ok=True)
        with atomic_output(path) as temporary:
            temporary.write_bytes(data)


def _golden(entry: Entry, model: Model) -> Golden:
    job = entry.job
    clips = inputs.clips(job, model)
    if problems := model.problems():
        raise WrongFile(entry, problems)
    allowed = allowed_by(model.encoder_types if model.uses_gguf else ())
    precisions = precision.to_freeze(job, allowed)
    frozen = [
        FrozenInput(
            clip.digest,
            staleness.file_digest(clip),
            clip.source.tolist() if job.architecture.tokenize else None,
            [
                frozen_window(Baseline(model.reference, window.source, job.options), precisions)
                for window in clip.windows(job.architecture)
            ],
        )
        for clip in clips
    ]
    golden = Golden(
        origin=staleness.settings(entry, model),
        checkpoint=model.checkpoint.digest(),
        held=held(model),
        inputs=frozen,
        allowed=allowed,
        own_precision=None,
        facts={"model": model.facts()["model"], "reference": f"{model.reference.upstream.library}, float64"},
        notes=model.notes(),
        versions=library_versions(),
    )
    return _accepting(entry.accept, model, clips, golden) if entry.accept else golden


def frozen_window(judge: Baseline, precisions: Sequence[Precision]) -> Window:
    floors = {each.name: judge.accumulated_floors(each) for each in precisions}
    return {
        name: FrozenTap(
            sketch(name, value),
            {each: by_tap[name] for each, by_tap in floors.items()},
            float(np.abs(value).max()),
        )
        for name, value in judge.truth.items()
    }


def _accepting(accept: Accepted, model: Model, clips: Sequence[Clip], golden: Golden) -> Golden:
    """The golden with the engine's own output from the accepted tap on, and a note of what that lets in."""
    job, taps = model.job, model.reference.taps
    first = job.architecture.taps.aliases(taps).get(accept.tap, accept.tap)
    if first not in taps:
        raise ParityError(f"accept names {accept.tap!r}, which is no tap.\nThe taps are {', '.join(taps)}.")
    deviating: set[str] = set()
    frozen = []
    with Session(model) as session:
        for clip, truth in zip(clips, golden.inputs, strict=True):
            cases, dumps = session.single(clip, causes=False)
            if crash := next((p for case in cases for p in case.problems if p.name == "engine"), None):
                raise EngineCrash(crash.message)
            deviating |= {row.name for case in cases for row in case.failures}
            windows = [_own(model, first, *pair) for pair in zip(dumps, truth.windows, strict=True)]
            frozen.append(replace(truth, windows=windows))
        declared = precision.to_judge_at(job, session.info, golden).name
    steps = [name for name in taps[taps.index(first) :] if name in deviating]
    found = f"deviated in {', '.join(steps)}" if steps else "did not deviate from there on, so accept can go"
    note = f"accepted from {first} on: {accept.reason} (when frozen, the engine {found})"
    log(printable(note))
    return replace(golden, inputs=frozen, own_precision=declared, notes=[*golden.notes, note])


def _own(model: Model, first: str, dump: Dump, truth: Window) -> Window:
    job, names = model.job, list(truth)
    shapes = {name: tap.sketch.shape for name, tap in truth.items()}
    engine = align(dump, shapes, job.architecture.taps, job.map, "the engine's dump")
    window = dict(truth)  # absent taps stay, as aliases such as encoders_mid count on the whole stack
    for name in names[names.index(first) :]:
        value = engine.tensors.get(name)
        if value is None and name not in engine.required:
            continue
        if value is None or (flaw := unusable(value, value.shape or (1,))):
            problem = "it is missing" if value is None else flaw
            raise ParityError(f"the engine's {name} cannot be accepted: {problem}.\nFix that first.")
        window[name] = replace(truth[name], sketch=sketch(name, value), own=True)
    return window
