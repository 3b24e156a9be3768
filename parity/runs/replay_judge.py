"""Judge one dump by replay, or recall the judgement of the very same bits."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache as once
from typing import TYPE_CHECKING, Any

import numpy as np

from dumps import Dump
from dumps.format import Array
from dumps.spool import Spool
from parity import cache
from parity.capture.candidates import Candidate, Shape
from parity.capture.guides import Guide
from parity.inputs.clip import Clip
from parity.models.file import ModelFile
from parity.models.reference import Reference
from parity.progress import log, waiting
from parity.runs.guide import guide_to
from parity.verdict.align import Reading, align, our_names
from parity.verdict.doubt import excuse_for, settle
from parity.verdict.limits import distance
from parity.verdict.precision import Precision
from parity.verdict.result import Case, Row
from parity.verdict.rows import attach_tensors, coverage

if TYPE_CHECKING:
    from parity.replay.replay import Replay

SMALL_MODEL = 30_000_000  # parameters; under this, the details cost little


@dataclass(frozen=True)
class Scrutiny:
    """How closely to look."""

    allow: tuple[str, ...] = ()  # the ids of known departures
    deep: bool = False
    details: bool | None = None  # compute what is shown and not judged; by default, for a small model
    keep_tensors: bool = False  # for reports that draw them
    every_span: bool = False  # find what would show of each block, even if some tap fails


@dataclass(frozen=True)
class _Failed:
    case: Case
    key: str
    replay: Callable[[], Replay]
    strangers: Mapping[str, Array]  # the dump's tensors that may be no taps


class _Unfinished(Exception):
    """A search that was cut short is not kept."""


class ReplayJudge:
    def __init__(
        self,
        reference: Reference,
        file: ModelFile | None,
        precision: Precision,
        store: cache.Cache | None = None,
        scrutiny: Scrutiny | None = None,
    ) -> None:
        self.precision = precision
        self.library: str | None = None  # upstream's, once a dump has been judged
        self.unneeded: dict[str, str] | None = None  # the allowances that no dump has needed, each with why
        self._reference, self._file, self._store, self._scrutiny = (
            reference,
            file,
            store if reference.cacheable else None,
            scrutiny or Scrutiny(),
        )
        self._failed: list[_Failed] = []
        self._guide = guide_to(reference, file, self._scrutiny.allow)

    def guide(self, source: Array) -> Guide:
        return self._guide(source)

    def case(self, clip: Clip, dump: Dump, reading: Reading, minor: bool = False) -> Case:
        """The engine always runs; only the reference's work on its exact output is ever recalled."""
        scrutiny = replace(self._scrutiny, details=False, keep_tensors=False) if minor else self._scrutiny
        key = cache.key(
            ("convert", "dumps", "parity"),
            [
                self._reference.identity(),
                self._file and self._file.digest,
                asdict(self.precision),
                asdict(scrutiny),
            ],
            [clip.digest, _digest(dump), excuse_for(dump), asdict(replace(reading, label=""))],
        )
        tensors = Spool(dump.tensors)

        @once
        def replayed() -> tuple[Replay, dict[str, str]]:
            return self._replay(clip, replace(dump, tensors=dict(tensors)), reading)

        def compute() -> dict[str, Any]:
            replay, unneeded = replayed()
            found = self._case(replay, scrutiny, reading, excuse_for(dump))
            return asdict(found) | {"library": replay.model.upstream.library, "unneeded": unneeded}

        stored = compute() if scrutiny.keep_tensors else self._recalled(key, compute)
        self.library = stored["library"]
        self.unneeded = {
            id: why for id, why in stored["unneeded"].items() if self.unneeded is None or id in self.unneeded
        }
        rows = list(map(Row.restored, stored["rows"]))
        case = Case(clip.name, rows, notes=stored["notes"], facts=stored["facts"], doubt=stored["doubt"])
        if scrutiny.keep_tensors:
            replay = replayed()[0]
            attach_tensors(case, replay.engine.tensors, replay.expected, replay.floors)
        if case.first_bad:
            known = {name for row in rows for name in (row.name, *row.aliases)}
            ours = zip(
                tensors, our_names(dump, self._reference.architecture.taps, reading.renames), strict=True
            )
            strangers = Spool((theirs, value) for theirs, (name, value) in ours if name not in known)
            self._failed.append(_Failed(case, key, lambda: replayed()[0], strangers))
        return case

    def explain(self, budget: float) -> None:
        """Seek the causes of every failure so far, for at most `budget` seconds. Ctrl-C only ends the search."""
        deadline, failed, self._failed = time.monotonic() + budget, self._failed, []
        failed = [each for each in failed if any(not row.cause for row in each.case.failures)]
        if not (failed and budget):
            return
        log("replaying the failing steps under each known fault; Ctrl-C skips this")
        while failed:
            try:
                self._explain(failed[0], deadline)
            except KeyboardInterrupt:
                _give_up(failed, "none found; the search was interrupted")
                return
            except Exception as error:  # the verdict stands, whatever went wrong here
                _give_up(failed[:1], f"none found; the search broke off ({type(error).__name__}: {error})")
            del failed[0]

    def _explain(self, failed: _Failed, deadline: float) -> None:
        case = failed.case

        def compute() -> dict[str, Any]:
            from parity.replay.causes import explain, widen_ids

            replay = failed.replay()
            replay.rows = case.rows
            causes = explain(replay, deadline=deadline)
            if time.monotonic() < deadline:
                widen_ids(replay, causes)
            rounding = all(each.fault.rounds for trial in causes.values() for each in trial.hypotheses)
            if rounding and (name := replay.coarser_precision(confirmed=bool(causes))):
                case.advice.append(
                    f"the errors are of the size of rounding to {name}; "
                    f"if the engine is meant to round so, it passes with --precision {name}"
                )
            if time.monotonic() > deadline or any(row.unfinished for row in case.rows):
                raise _Unfinished
            return {"rows": list(map(asdict, case.rows)), "advice": case.advice}

        if time.monotonic() > deadline:
            _give_up([failed], "none was sought, as --cause-budget was spent")
            return
        if failed.strangers or case.finer:
            _narrow(failed)
        with contextlib.suppress(_Unfinished):
            stored = self._recalled(f"{failed.key}-causes", compute)
            case.rows[:], case.advice[:] = map(Row.restored, stored["rows"]), list(stored["advice"])

    def _recalled(self, key: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        return (
            dict(json.loads(self._store.text(key, lambda: json.dumps(compute()))))
            if self._store
            else compute()
        )

    def _replay(self, clip: Clip, dump: Dump, reading: Reading) -> tuple[Replay, dict[str, str]]:
        with waiting("loading the reference"):
            model = self._reference.hooked(self._file)
            model = model.on(clip.source, dict(our_names(dump, None, reading.renames)), reading.label)
        from parity.replay import allowances
        from parity.replay.baseline import Baseline
        from parity.replay.replay import Replay

        allow, options = self._scrutiny.allow, self._reference.options
        engine = align(dump, model.taps, model.architecture.taps, reading)
        baseline = Baseline(model, clip.source, options, allow)
        with waiting("checking what is allowed"):
            unneeded = allowances.unneeded(model, baseline.request, allow, engine.tensors) if allow else {}
        if unneeded:
            baseline = Baseline(model, clip.source, options, [each for each in allow if each not in unneeded])
        return Replay(baseline, engine, self.precision), unneeded

    def _case(self, replay: Replay, scrutiny: Scrutiny, reading: Reading, excuse: str | None) -> Case:
        case = Case("", replay.rows, notes=replay.model.notes + replay.engine.notes + coverage(replay.rows))
        if scrutiny.deep:
            from parity.replay.deep import seek

            with waiting("seeking faults under the rounding noise"):
                case.notes.append(seek(replay))
        if (scrutiny.every_span or not replay.failed) and reading.alone:
            replay.see_spans()
        settle(case, replayed=True, excuse=excuse)
        if replay.model.size < SMALL_MODEL if scrutiny.details is None else scrutiny.details:
            self._add_details(case, replay)
        return case

    def _add_details(self, case: Case, replay: Replay) -> None:
        reference, baseline, output = self._reference, replay.baseline, replay.model.taps[-1]
        replay.add_accumulated()
        if case.passed and (finer := replay.finest_precision()):
            case.notes.append(f"the engine would also pass at --precision {finer}")
        if self._file and reference.verify(self._file).lossy:
            with waiting("measuring what the weights lost"):
                exact = reference.hooked().run(replace(baseline.request, only=output))[output]
            loss = distance(baseline.truth[output], exact).tensor
            case.facts["weight rounding"] = (
                f"moves {output} by {loss:.2g}, whatever the engine; no limit includes it"
            )
        if (remarks := reference.architecture.remarks) and output in replay.request.given:
            case.facts |= remarks(reference.checkpoint, baseline.truth[output], replay.engine.tensors[output])


def _narrow(failed: _Failed) -> None:
    from parity.replay.narrowing import narrowed

    case, replay = failed.case, failed.replay()
    assert case.first_bad
    names = [name for name in failed.strangers if not replay.model.architecture.taps.ordered([name])]

    def finer(shapes: Collection[Shape]) -> Sequence[Candidate]:
        return (
            case.finer(shapes) if case.finer else [Candidate(name, failed.strangers[name]) for name in names]
        )

    if case.first_bad.name in replay.engine.tensors and (names or case.finer):
        with waiting(f"seeking the first wrong operation in {case.first_bad.name}"):
            case.narrowed = narrowed(replay, case.first_bad.name, finer)


def _give_up(failed: list[_Failed], why: str) -> None:
    for row in (row for each in failed for row in each.case.failures if row.shape is not None):
        row.no_cause = None if row.cause else row.no_cause or why


def _digest(dump: Dump) -> str:
    state = hashlib.sha256(json.dumps(dump.promised).encode())
    for name, value in dump.tensors.items():
        state.update(json.dumps([name, value.shape, value.dtype.str]).encode())
        state.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return state.hexdigest()
