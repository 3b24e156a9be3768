"""`--decoder`: the engine transcribes under capture, and upstream's decoder is replayed on its tokens."""

import contextlib
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from dumps import decoders
from dumps.decoders import forced
from dumps.decoders.base import EMBEDDED, LOGITS
from dumps.decoders.speech import MOST_TOKENS
from dumps.format import Array
from dumps.upstream import Options
from parity.capture.candidates import Candidate
from parity.capture.decoding import MOST_STEPS, Decoding
from parity.capture.guides import Replayed
from parity.capture.matching import Matcher
from parity.capture.program import Program
from parity.errors import ParityError
from parity.inputs.clip import Clip
from parity.models.file import ModelFile
from parity.models.reference import Reference
from parity.progress import log, waiting
from parity.replay import allowances
from parity.replay.baseline import Baseline
from parity.replay.causes import explain
from parity.replay.replay import Replay
from parity.runs.replay_judge import Scrutiny
from parity.runs.session import Session, Single
from parity.verdict.align import Aligned, our_names
from parity.verdict.doubt import settle
from parity.verdict.precision import Declared, allowed, called_for, coarsest
from parity.verdict.prompt import difference, with_audio
from parity.verdict.result import Case, Problem
from parity.verdict.rows import attach_tensors, coverage


class DecoderJudge:
    def __init__(
        self, reference: Reference, session: Session, precision: str | None, scrutiny: Scrutiny
    ) -> None:
        self._session, self._scrutiny, self._failed = session, scrutiny, list[Replay]()
        self._engine = engine = session.engine
        self.needed: set[str] = set()  # of the allowed departures
        name, file = reference.architecture.name, engine.task.file
        with waiting("loading upstream's decoder"):
            weights = reference.weights(file)
            self._decoder = decoders.load(name, weights)
            self._model = forced.hooked(name, self._decoder, weights)
        self._asked = replace(self._decoder.asked_by([]), timestamps=False)
        types = called_for(_decoder_types(reference, file))
        declared = Declared(coarsest([types, engine.decoder_precision]))
        self._precision, self._why = allowed(precision, declared, types)

    def cases(self, single: Single) -> list[Case]:
        """None where the encoder gave no usable output, for which its own case has failed."""
        table, clip = self._engine.task.architecture.taps, single.clip
        encoded = dict(our_names(single.dump, table, self._engine.info.reading.renames)).get(table.output)
        if encoded is None or encoded.shape[-1:] != (self._decoder.width,) or not np.isfinite(encoded).all():
            single.case.notes.append(f"the decoder was not judged, as it needs a usable {table.output}")
            single.case.doubt = single.case.doubt or (None if single.case.failed else single.case.notes[-1])
            return []
        rows = encoded.reshape(-1, encoded.shape[-1])
        (case,) = self._session.surviving(f"{clip.name}, decoder", lambda: [self._case(clip, rows)])
        case.command = single.case.command
        return [case]

    def _case(self, clip: Clip, encoded: Array) -> Case:
        log(f"judging the decoder on {clip.name}")
        case = Case(f"{clip.name}, decoder", facts={"precision": f"{self._precision.name}, {self._why}"})
        with tempfile.TemporaryDirectory(prefix="parity-") as folder:
            decoding, told = self._captured(clip.source, encoded, Path(folder))
            encoded, ids, (scored, logits) = decoding.encoded(encoded), decoding.ids, decoding.logits()
            prompt = ids[: max(len(ids) - decoding.steps, 1)]
            expected = self._decoder.prompt(
                len(encoded), self._asked if told else self._decoder.asked_by(prompt)
            )
            ids[: len(prompt)] = prompt = with_audio(prompt, expected)
            if prompt != expected:
                case.problems.append(Problem("prompt", difference(prompt, expected)))
            case.facts["tokens"] = (
                f"{len(prompt)} of the prompt, which {'differs from' if case.problems else 'is'} upstream's, "
                f"and {'the first ' * decoding.cut_short}{len(ids) - len(prompt)} after it"
            )
            if logits is None:
                case.problems.append(
                    Problem(LOGITS, "no graph of the decoder computed a score for every token")
                )
                return case
            source, options = np.array(ids, np.int64), forced.forced_on(encoded, scored)
            with waiting("finding the decoder's layers"):
                tensors = self._layers(decoding, Baseline(self._model, source, options), logits) | {
                    LOGITS: logits
                }
        replay = self._replay(source, options, tensors)
        case.rows, case.notes = replay.rows, case.notes + coverage(replay.rows)
        if self._scrutiny.deep:
            from parity.replay.deep import seek

            case.notes.append(seek(replay))
        if replay.failed:
            self._failed.append(replay)
        else:
            replay.see_spans()
        settle(case, replayed=True)
        if self._scrutiny.keep_tensors:
            attach_tensors(case, replay.engine.tensors, replay.expected, replay.floors)
        return case

    def explain(self, deadline: float) -> None:
        with contextlib.suppress(KeyboardInterrupt):  # which only ends the search
            for replay in self._failed:
                explain(replay, deadline=deadline)

    def _captured(self, samples: Array, encoded: Array, folder: Path) -> tuple[Decoding, bool]:
        decoder, engine = self._decoder, self._engine
        launch, embedding = engine.decoding(samples, self._asked, folder), (decoder.vocabulary, decoder.width)
        rows = len(encoded) + MOST_TOKENS
        shapes = [(rows * len(decoder.sites), decoder.width), (MOST_STEPS, decoder.vocabulary)]
        timeout = engine.timeout([samples])
        program = Program(
            launch.words, engine.task.folder, folder, shapes, None, timeout, embedding, launch.environment
        )
        with program.process, waiting("running the engine's decoder"):
            decoding = Decoding.of(program.graphs(), embedding)
            if program.process.status and program.trace.loaded:
                raise program.process.failure()
        if not program.trace.graphs:
            raise program.why_no_graph()
        if not decoding.calls:
            raise ParityError(
                f"{engine.info.name} ran no graph that reads a token embedding of {list(embedding)}, so no decoder.\n"
                "Check that it transcribes, or pass --engine transcribe-cpp."
            )
        return decoding, launch.told

    def _layers(self, decoding: Decoding, baseline: Baseline, logits: Array) -> dict[str, Array]:
        """The stream's taps that every call of the decoder holds, found by value."""

        def step(tap: str, given: Mapping[str, Array]) -> Array:
            return self._model.run(replace(baseline.request, float64=False, given=given, only=tap))[tap]

        expected = step(EMBEDDED, {})
        start = decoding.start(expected)
        named = {LOGITS: logits} | ({} if start is None else {EMBEDDED: start})
        shapes = dict.fromkeys(self._model.taps[: -1 - decoding.shortens_last_block], expected.shape) | {
            LOGITS: logits.shape
        }
        matcher = Matcher(
            Replayed(shapes, (), step), ordered=True, named={} if start is None else {EMBEDDED: start}
        )
        matcher.add([*decoding.sums(), Candidate(LOGITS, logits, (1,))])
        return named | matcher.tensors()

    def _replay(self, source: Array, options: Options, tensors: Mapping[str, Array]) -> Replay:
        """Of the allowed departures, those that the decoder shows."""
        allow = [each for each in self._scrutiny.allow if not allowances.edit(each).reshapes]
        request = Baseline(self._model, source, options, allow).request
        unneeded = allowances.unneeded(self._model, request, allow, tensors) if allow else {}
        needed = [each for each in allow if each not in unneeded]
        self.needed |= set(needed)
        ordered = {tap: tensors[tap] for tap in self._model.taps if tap in tensors}
        return Replay(
            Baseline(self._model, source, options, needed), Aligned(ordered, {LOGITS}), self._precision
        )


def _decoder_types(reference: Reference, file: ModelFile | None) -> set[str]:
    if not file:
        return set()
    stored, plan = (
        reference.verify(file).types,
        file.format.plan(reference.architecture.name, reference.checkpoint),
    )
    return {stored[tensor.name] for tensor in plan.tensors if not tensor.encoder and tensor.name in stored}
