"""Baseline one dump by replay, or recall the judgement of the very same bits."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from dumps import Dump
from parity import cache
from parity.inputs import Clip
from parity.models.model import Model
from parity.progress import log
from parity.verdict.limits import Distance, Precision, distance
from parity.verdict.result import Case, Row
from parity.verdict.rows import align, attach_tensors, coverage

if TYPE_CHECKING:
    from parity.replay.baseline import Baseline


def digest(dump: Dump) -> str:
    state = hashlib.sha256(json.dumps(dump.promised).encode())
    for name, value in dump.tensors.items():
        state.update(json.dumps([name, value.shape, value.dtype.str]).encode())
        state.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return state.hexdigest()


class Judging(Protocol):
    def case(self, clip: Clip, dump: Dump, *, causes: bool = True, draw: bool = True) -> Case: ...

    def sparse(self) -> Judging:
        """The same, for a dump that need not hold every tap."""


class Findings:
    def __init__(
        self, model: Model, precision: Precision, complete: bool, keep_tensors: bool = False
    ) -> None:
        self._model, self._job = model, model.job
        self._precision, self._complete, self._keep_tensors = precision, complete, keep_tensors
        self._judge: Baseline | None = None

    def sparse(self) -> Findings:
        return Findings(self._model, self._precision, complete=False)

    def case(self, clip: Clip, dump: Dump, *, causes: bool = True, draw: bool = True) -> Case:
        """The engine always runs; only the reference's work on its exact output is ever recalled."""
        if self._keep_tensors and draw:
            return self._judged(clip, dump, causes)
        model, job = self._model, self._job
        key = cache.key(
            ("convert", "dumps", "parity"),
            [job.arch, model.checkpoint.digest(), model.gguf_digest, clip.digest, digest(dump), job.map],
            [asdict(job.options), asdict(self._precision), self._complete, causes],
        )

        def compute() -> str:
            return json.dumps(asdict(replace(self._judged(clip, dump, causes), tensors={}, profiles={})))

        stored = json.loads(model.store.text(key, compute))
        return Case(
            clip.name, [_row(row) for row in stored["rows"]], notes=stored["notes"], facts=stored["facts"]
        )

    def judge(self, clip: Clip) -> Baseline:
        from parity.replay.baseline import Baseline

        if self._judge is None or self._judge.request.source is not clip.source:
            self._judge = Baseline(self._model.reference, clip.source, self._job.options)
        return self._judge

    def _judged(self, clip: Clip, dump: Dump, causes: bool) -> Case:
        from parity.replay.causes import explain

        judge, job = self.judge(clip), self._job
        shapes = {name: value.shape for name, value in judge.truth.items()}
        engine = align(dump, shapes, job.architecture.taps, job.map, str(job.dump or "the engine's dump"))
        if self._complete:
            engine.required |= set(shapes)
        replay = judge.replay(engine, self._precision)
        if causes and any(row.status == "fail" for row in replay.rows):
            log("replaying the failing steps under each known fault")
            explain(replay)
        case = Case(clip.name, replay.rows, notes=engine.notes + coverage(replay.rows))
        case.facts["reference"] = f"{judge.reference.upstream.library}, float64"
        if finer := replay.finest_precision():
            case.notes.append(f"the engine would also pass at --precision {finer}")

        output = job.architecture.taps.output
        if self._model.unrounded:
            original = self._model.unrounded.run(judge.request)[output]
            loss = distance(judge.truth[output], original).tensor
            case.facts["weight rounding"] = (
                f"moves {output} by {loss:.2g}, whatever the engine; no limit includes it"
            )
        if job.architecture.remarks and output in replay.request.given:
            case.facts |= job.architecture.remarks(
                self._model.checkpoint, judge.truth[output], engine.tensors[output]
            )
        if self._keep_tensors:
            attach_tensors(case, engine.tensors, replay.expected, replay.floors)
        return case


def _row(stored: dict[str, Any]) -> Row:
    distances = {name: Distance(**stored[name]) for name in ("error", "floor", "limit") if stored[name]}
    shape = None if stored["shape"] is None else tuple(stored["shape"])
    fields: dict[str, Any] = stored | distances | {"shape": shape}
    return Row(**fields)
