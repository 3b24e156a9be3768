"""An open engine and its judge."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Self

import numpy as np

from dumps import Dump
from parity.engines import EngineInfo, open_engine
from parity.errors import EngineCrash, ParityError
from parity.inputs import Clip
from parity.models.model import Model
from parity.progress import log
from parity.runs import invariance
from parity.runs.replay_judge import Findings, Judging
from parity.verdict.limits import Precision
from parity.verdict.result import SINGLE_RUN, Case, Problem


def allowed_precision(model: Model, info: EngineInfo) -> Precision:
    """Built-in engines keep float32 between products. Another may store its activations rounded too."""
    if info.exact and model.encoder_types == {"f32"}:  # our engine on the CPU has no excuse
        return Precision()
    asked = model.job.precision
    return Precision(asked, stored=True) if asked else Precision(info.precision or "f32")


class Session:
    def __init__(self, model: Model, keep_tensors: bool = False) -> None:
        self.model, self.job = model, model.job
        self.engine = open_engine(self.job, model)
        self.info = self.engine.info
        self.precision = allowed_precision(model, self.info)
        self.findings: Judging = Findings(model, self.precision, self.info.complete, keep_tensors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.engine.close()

    def surviving(self, name: str, work: Callable[[], list[Case]]) -> list[Case]:
        """`work`'s cases, or a failed one if the engine crashes on it."""
        try:
            return work()
        except EngineCrash as crash:
            self.engine.close()
            self.engine = open_engine(self.job, self.model)
            return [Case(name, problems=[Problem("engine", str(crash))])]

    def single(
        self, clip: Clip, *, causes: bool = True, minor: bool = False
    ) -> tuple[list[Case], list[Dump]]:
        """Baseline one input, window by window. The dumps are those that the engine gave without crashing."""
        windows, cases, dumps = clip.windows(self.job.architecture), [], []
        stored = self._stored(clip, len(windows)) if self.job.dump else None
        for index, window in enumerate(windows):

            def work(index: int = index, window: Clip = window) -> list[Case]:
                log(f"judging {window.name}")
                dump = stored[index] if stored else self.engine.run([window.source])[0]
                case = self.findings.case(window, dump, causes=causes, draw=not minor)
                case.notes += self.engine.notes() + ([] if case.passed else self._mismatches(dump))
                variants = self.judge_variants(window, dump, invariance.untapped(self.engine, window.source))
                dumps.append(dump)
                return [case, *(variant for variant in variants if case.passed and not variant.passed)]

            cases += self.surviving(window.name, work)
        for case in cases:
            case.command, case.minor = clip.job.command_line(), minor
        return cases, dumps

    def judge_variants(
        self, clip: Clip, baseline: Dump, variants: Iterable[invariance.Variant]
    ) -> list[Case]:
        cases = []
        for variant in variants:
            changed = variant.first_difference(baseline)
            if changed is None:
                case = self.findings.case(clip, baseline, draw=False)
            else:
                findings = self.findings.sparse() if variant.factor == invariance.TAPS else self.findings
                case = findings.case(clip, variant.dump, draw=False)
                if variant.exact or (
                    not case.passed and self.findings.case(clip, baseline, draw=False).passed
                ):
                    case.problems.append(Problem(changed, f"the result depends on {variant.factor}"))
            case.name, case.minor = f"{clip.name}, whatever {variant.factor}", True
            case.facts = {SINGLE_RUN: "bit-identical" if changed is None else f"differs from {changed} on"}
            cases.append(case)
        return cases

    def batch(self, clips: list[Clip], singles: list[Dump]) -> list[Case]:
        def work() -> list[Case]:
            log(f"judging a batch of {len(clips)}")
            variants = invariance.batched(self.engine, [clip.source for clip in clips])
            cases = []
            for clip, single, variant in zip(clips, singles, variants, strict=False):
                (case,) = self.judge_variants(clip, single, [variant])
                cases.append(replace(case, name=f"{clip.name}, in a batch of {len(clips)}"))
            return cases

        return self.surviving("the batch", work)

    def _mismatches(self, dump: Dump) -> list[str]:
        """Where a stored dump says that it was made otherwise than it is judged."""
        made, notes = dump.manifest, []
        if made.get("gguf_hash") not in (None, self.model.gguf_digest):
            notes.append(
                "the dump was made from a GGUF that this run does not use; pass its --gguf or --type"
            )
        if made.get("precision") not in (None, self.precision.name):
            notes.append(f"the dump's engine declares --precision {made['precision']}")
        return notes

    def _stored(self, clip: Clip, windows: int) -> list[Dump]:
        """The dump of `--dump`, cut into its windows, if it is of this input."""
        (dump,) = self.engine.run([clip.source])
        manifest, path = dump.manifest, self.job.dump
        if manifest.get("arch") not in (None, self.job.arch):
            raise ParityError(f"{path} is a dump of {manifest['arch']}.\nPass --arch {manifest['arch']}.")
        if manifest.get("input_hash") not in (None, clip.digest):
            raise ParityError(
                f"{path} is stale: it was made from another input than {clip.name}.\n"
                "Pass the input that it was made from, or dump this one."
            )
        if windows == 1:
            return [dump]
        if manifest.get("windows") != windows or any(value.ndim != 2 for value in dump.tensors.values()):
            raise ParityError(
                f"{clip.name} fills {windows} windows, and {path} does not say that it holds them all.\n"
                "Cut the audio to one window, or pass the engine as --command, which is run on each."
            )
        pieces = {name: np.array_split(value, windows) for name, value in dump.tensors.items()}
        return [Dump({name: parts[n] for name, parts in pieces.items()}, manifest) for n in range(windows)]
