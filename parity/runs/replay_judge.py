"""Judge one dump by replay, or recall the judgement of the very same bits."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

import numpy as np

from dumps import Dump
from parity import cache
from parity.inputs.clip import Clip
from parity.models.file import ModelFile
from parity.models.reference import Reference
from parity.progress import log
from parity.verdict.align import Reading, align
from parity.verdict.limits import distance
from parity.verdict.precision import Precision
from parity.verdict.result import Case, Row
from parity.verdict.rows import attach_tensors, coverage

if TYPE_CHECKING:
    from parity.replay.baseline import Baseline


def _digest(dump: Dump) -> str:
    state = hashlib.sha256(json.dumps(dump.promised).encode())
    for name, value in dump.tensors.items():
        state.update(json.dumps([name, value.shape, value.dtype.str]).encode())
        state.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return state.hexdigest()


class ReplayJudge:
    def __init__(
        self,
        reference: Reference,
        file: ModelFile | None,
        precision: Precision,
        store: cache.Cache | None = None,
        *,
        keep_tensors: bool = False,
        causes: bool = True,
    ) -> None:
        self.precision = precision
        self.library: str | None = None  # upstream's, once a dump has been judged
        self._reference, self._file, self._store, self._keep_tensors = reference, file, store, keep_tensors
        self._causes = causes
        self._baseline: Baseline | None = None

    def case(
        self, clip: Clip, dump: Dump, reading: Reading, *, causes: bool = True, draw: bool = True
    ) -> Case:
        """The engine always runs; only the reference's work on its exact output is ever recalled."""
        reference, draw, causes = self._reference, draw and self._keep_tensors, causes and self._causes
        if draw or not self._store:
            return self._replayed(clip, dump, reading, causes, draw)
        key = cache.key(
            ("convert", "dumps", "parity"),
            [reference.identity(), self._file and self._file.digest],
            [clip.digest, _digest(dump), reading.renames, reading.complete],
            [reference.options, asdict(self.precision), causes],
        )

        def compute() -> str:
            case = self._replayed(clip, dump, reading, causes, draw=False)
            rows = [asdict(row) for row in case.rows]
            return json.dumps(
                {"rows": rows, "notes": case.notes, "facts": case.facts, "library": self.library}
            )

        stored = json.loads(self._store.text(key, compute))
        self.library = stored["library"]
        return Case(
            clip.name, list(map(Row.restored, stored["rows"])), notes=stored["notes"], facts=stored["facts"]
        )

    def _replayed(self, clip: Clip, dump: Dump, reading: Reading, causes: bool, draw: bool) -> Case:
        from parity.replay.baseline import Baseline
        from parity.replay.causes import explain
        from parity.replay.replay import Replay

        reference, architecture = self._reference, self._reference.architecture
        if self._baseline is None or self._baseline.request.source is not clip.source:
            self._baseline = Baseline(reference.hooked(self._file), clip.source, reference.options)
        baseline = self._baseline
        self.library = baseline.model.upstream.library
        shapes = {name: value.shape for name, value in baseline.truth.items()}
        engine = align(dump, shapes, architecture.taps, reading)
        replay = Replay(baseline, engine, self.precision)
        if causes and any(row.status == "fail" for row in replay.rows):
            log("replaying the failing steps under each known fault")
            explain(replay)
        case = Case(clip.name, replay.rows, notes=engine.notes + coverage(replay.rows))
        if finer := replay.finest_precision():
            case.notes.append(f"the engine would also pass at --precision {finer}")

        output = architecture.taps.output
        if self._file and reference.verify(self._file).lossy:
            loss = distance(baseline.truth[output], reference.hooked().run(baseline.request)[output]).tensor
            case.facts["weight rounding"] = (
                f"moves {output} by {loss:.2g}, whatever the engine; no limit includes it"
            )
        if architecture.remarks and output in replay.request.given:
            case.facts |= architecture.remarks(
                reference.checkpoint, baseline.truth[output], engine.tensors[output]
            )
        if draw:
            attach_tensors(case, engine.tensors, replay.expected, replay.floors)
        return case
