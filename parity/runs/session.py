"""A started engine and its judge."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from dumps import Dump
from parity.engines.base import Engine
from parity.errors import EngineCrash
from parity.inputs.clip import Clip
from parity.progress import log
from parity.runs import invariance
from parity.verdict.align import Reading
from parity.verdict.precision import Precision
from parity.verdict.result import Case, crashed, depends_on

# The command that runs the same engine on the inputs that these settings name.
Repeat = Callable[[Mapping[str, Any]], str | None]


class Judge(Protocol):
    """Gives the verdict on one dump: by replay, or from a golden."""

    @property
    def precision(self) -> Precision: ...

    def case(
        self, clip: Clip, dump: Dump, reading: Reading, *, causes: bool = True, draw: bool = True
    ) -> Case: ...


class Session:
    def __init__(self, engine: Engine, judge: Judge, repeat: Repeat = lambda settings: None) -> None:
        self.engine, self.judge, self.repeat = engine, judge, repeat

    def check(self, clips: Sequence[Clip]) -> list[Case]:
        """Judge each input alone, and then all as one batch."""
        cases, members, singles = [], [], []
        batches = self.engine.info.batches and len(clips) > 1
        for clip in clips:
            found, dumps = self.single(clip)
            cases += found
            if batches:
                members += clip.windows(self.engine.task.architecture)
                singles += dumps
        if batches and len(singles) == len(members):
            cases += self.surviving("the batch", lambda: self._batch(members, singles))
        return cases

    def single(
        self, clip: Clip, *, causes: bool = True, minor: bool = False
    ) -> tuple[list[Case], list[Dump]]:
        """Judge one input, window by window. The dumps are those that the engine gave without crashing."""
        cases, dumps = [], []
        self.engine.begin(clip)
        for window in clip.windows(self.engine.task.architecture):

            def work(window: Clip = window) -> list[Case]:
                log(f"judging {window.name}")
                (dump,) = self.engine.run([window.source])
                case = self.judge.case(window, dump, self.engine.info.reading, causes=causes, draw=not minor)
                case.notes += self.engine.notes() + ([] if case.passed else self._hints(dump))
                untapped = invariance.untapped(self.engine, window.source)
                changed = [each for each in untapped if case.passed and each.first_difference(dump)]
                dumps.append(dump)
                return [case, *(each for each in self.variants(window, dump, changed) if not each.passed)]

            cases += self.surviving(window.name, work)
        for case in cases:
            case.command, case.minor = self.repeat(clip.settings), minor
        return cases, dumps

    def variants(self, clip: Clip, single: Dump, variants: Iterable[invariance.Variant]) -> list[Case]:
        """Judge other ways of running `clip`, whose own run gave `single`."""
        reading, cases = self.engine.info.reading, []
        for variant in variants:
            changed = variant.first_difference(single)
            if changed is None:
                case = self.judge.case(clip, single, reading, draw=False)
            else:
                case = self.judge.case(
                    clip,
                    variant.dump,
                    reading if variant.tapped else replace(reading, complete=False),
                    draw=False,
                )
                if variant.exact or (
                    not case.passed and self.judge.case(clip, single, reading, draw=False).passed
                ):
                    case.problems.append(depends_on(changed, variant.factor))
            case.name, case.minor, case.facts = f"{clip.name}, whatever {variant.factor}", True, {}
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

    def _batch(self, clips: list[Clip], singles: list[Dump]) -> list[Case]:
        log(f"judging a batch of {len(clips)}")
        variants = invariance.batched(self.engine, [clip.source for clip in clips])
        return [
            replace(case, name=f"{clip.name}, in a batch of {len(clips)}")
            for clip, single, variant in zip(clips, singles, variants, strict=True)
            for case in self.variants(clip, single, [variant])
        ]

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
