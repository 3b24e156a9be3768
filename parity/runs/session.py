"""A started engine and its judge."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from dumps import Dump
from dumps.format import Array
from parity.capture.guides import Guide
from parity.engines.base import Engine
from parity.errors import EngineCrash
from parity.inputs.clip import Clip
from parity.progress import log, waiting
from parity.runs import invariance
from parity.verdict.align import Reading
from parity.verdict.precision import Precision
from parity.verdict.result import Case, crashed, depends_on

# The command that runs the same engine on the inputs that these settings name.
Repeat = Callable[[Mapping[str, Any]], str | None]
# Many inputs are run in several batches, each of at most so many inputs or so many bytes of taps.
_BATCH_INPUTS, _BATCH_BYTES = 8, 256 << 20


class Judge(Protocol):
    """Gives the verdict on one dump: by replay, or from a golden."""

    @property
    def precision(self) -> Precision: ...

    def case(self, clip: Clip, dump: Dump, reading: Reading, minor: bool = False) -> Case: ...

    def guide(self, source: Array) -> Guide:
        """What the taps should hold on this input, for an engine whose tensors are matched by value."""


@dataclass(frozen=True)
class Single:
    """One window, run alone and judged."""

    clip: Clip
    dump: Dump
    case: Case

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.dump.tensors.values())


class Session:
    def __init__(self, engine: Engine, judge: Judge, repeat: Repeat = lambda settings: None) -> None:
        self.then: Callable[[Single], list[Case]] = (
            lambda single: []
        )  # further cases for each window of `check`
        self.engine, self.judge, self.repeat = engine, judge, repeat
        engine.guide = judge.guide

    def check(self, clips: Sequence[Clip]) -> list[Case]:
        """Judge each input alone, and then together with others in a batch."""
        cases, batched, members = list[Case](), list[Case](), list[Single]()

        def run_batch() -> None:
            if len(members) > 1:
                batched.extend(self.surviving("the batch", lambda: self._batch(members)))
            members.clear()

        with waiting("inputs", len(clips)) as advance:
            for clip in clips:
                for found, single in self.windows(clip):
                    cases += found + (self.then(single) if single else [])
                    members += [single] if single and self.engine.info.batches and len(clips) > 1 else []
                    full = (
                        len(members) == _BATCH_INPUTS or sum(each.nbytes for each in members) > _BATCH_BYTES
                    )
                    if full and len(members) > 1:
                        run_batch()
                advance()
            run_batch()
        return cases + batched

    def windows(self, clip: Clip, minor: bool = False) -> Iterator[tuple[list[Case], Single | None]]:
        """Judge one input, window by window. There is no `Single` where the engine crashed."""
        self.engine.begin(clip)
        single: Single | None
        for window in clip.windows(self.engine.task.architecture):
            log(f"judging {window.name}")
            started = time.monotonic()
            try:
                single = self.single(window, minor)
                with waiting("running the engine with no taps"):
                    untapped = (
                        [] if single.case.failed else list(invariance.untapped(self.engine, window.source))
                    )
                changed = [each for each in untapped if each.first_difference(single.dump)]
                cases = [single.case, *(case for case in self.variants(single, changed) if case.failed)]
            except EngineCrash as crash:
                self.engine.restart()
                cases, single = [crashed(window.name, crash)], None
            for case in cases:
                case.command, case.minor = self.repeat(clip.settings), minor
            cases[0].seconds = time.monotonic() - started
            yield cases, single

    def single(self, clip: Clip, minor: bool = False, engine: Engine | None = None) -> Single:
        engine = engine or self.engine
        with waiting("running the engine"):
            (dump,) = engine.run([clip.source])
        case = self.judge.case(clip, dump, engine.info.reading, minor)
        case.facts = case.facts | {f"{tap} matched": source for tap, source in engine.matches().items()}
        case.notes += engine.notes() + (self._hints(dump) if case.failed else [])
        case.finer = engine.finer(clip.source) if case.first_bad else None
        return Single(clip, dump, case)

    def variants(self, single: Single, variants: Iterable[invariance.Variant]) -> list[Case]:
        """Judge other ways of running the same input."""
        cases, reading = [], self.engine.info.reading
        for variant in variants:
            changed = variant.first_difference(single.dump)
            if changed is None:
                case = Case("", single.case.rows, doubt=single.case.doubt)
            else:
                how = reading if variant.tapped else replace(reading, complete=False, alone=False)
                case = self.judge.case(single.clip, variant.dump, how, minor=True)
                if variant.exact or (case.failed and not single.case.failed):
                    case.problems.append(depends_on(changed, variant.factor))
            case.name, case.minor = f"{single.clip.name}, whatever {variant.factor}", True
            case.against_single = "bit-identical" if changed is None else f"differs from {changed} on"
            cases.append(case)
        return cases

    def surviving(self, name: str, work: Callable[[], list[Case]]) -> list[Case]:
        """`work`'s cases, or a failed one if the engine crashes on it."""
        try:
            return work()
        except EngineCrash as crash:
            self.engine.restart()
            return [crashed(name, crash)]

    def _batch(self, members: Sequence[Single]) -> list[Case]:
        log(f"judging a batch of {len(members)}")
        started = time.monotonic()
        with waiting("running the engine"):
            variants = invariance.batched(self.engine, [each.clip.source for each in members])
        cases = []
        for single, variant in zip(members, variants, strict=True):
            (case,) = self.variants(single, [variant])
            case.name = f"{single.clip.name}, in a batch of {len(members)}"
            cases.append(case)
        for case in cases:
            case.seconds = (time.monotonic() - started) / len(cases)
        return cases

    def _hints(self, dump: Dump) -> list[str]:
        """Where a dump says that it was made otherwise than it is judged."""
        made, file, notes = dump.manifest, self.engine.task.file, []
        if made.get("gguf_hash") not in (None, file and file.digest):
            notes.append(
                "the dump was made from a model file that this run does not use; pass its --file or --type"
            )
        if made.get("precision") not in (None, self.judge.precision.name):
            notes.append(f"the dump's engine declares --precision {made['precision']}")
        return notes
