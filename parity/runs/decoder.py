"""`--decoder`: the engine transcribes under capture, and upstream's decoder is replayed on its tokens."""

import contextlib
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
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
from parity.models.file import ModelFile
from parity.models.reference import Reference
from parity.progress import log, waiting
from parity.replay import allowances
from parity.replay.baseline import Baseline
from parity.replay.causes import explain
from parity.replay.replay import Replay
from parity.runs.invariance import TAPS
from parity.runs.replay_judge import Scrutiny
from parity.runs.session import Session, Single
from parity.verdict.align import Aligned, our_names
from parity.verdict.doubt import settle
from parity.verdict.precision import Declared, allowed, called_for, coarsest
from parity.verdict.prompt import difference, with_audio
from parity.verdict.result import Case, Problem, depends_on
from parity.verdict.rows import attach_tensors, coverage

_NO_STEPS = (
    "warning: no token came alone after the prompt, so a fault in the cache of keys and values would not show. "
    "Decode greedily, and on speech."
)


@dataclass
class _Run:
    """One of the engine's, as replay needs it."""

    ids: Array
    encoded: Array
    options: Options
    tensors: dict[str, Array]

    def ends_like(self, other: "_Run") -> bool:
        return np.array_equal(self.ids, other.ids) and np.array_equal(
            self.tensors[LOGITS], other.tensors[LOGITS]
        )


class DecoderJudge:
    def __init__(
        self, reference: Reference, session: Session, precision: str | None, scrutiny: Scrutiny
    ) -> None:
        self._session, self._scrutiny, self._failed = session, scrutiny, list[Replay]()
        self._engine = engine = session.engine
        self.needed: set[str] = set()  # of the allowed departures
        name, file = reference.architecture.name, engine.task.file
        with waiting("loading upstream's decoder"):
            reference.require_usual_decoder()
            weights = reference.weights(file)
            self._decoder = decoders.load(name, weights)
            self._model = forced.hooked(name, self._decoder, weights)
        self._asked = replace(self._decoder.asked_by([]), timestamps=False)
        types = called_for(_decoder_types(reference, file))
        declared = Declared(coarsest([types, engine.decoder_precision]))
        self._precision, self._why = allowed(precision, declared, types)

    def cases(self, single: Single) -> list[Case]:
        """There are none where the encoder gave no usable output, for which its own case has failed."""
        table, clip = self._engine.task.architecture.taps, single.clip
        encoded = dict(our_names(single.dump, table, self._engine.info.reading.renames)).get(table.output)
        if encoded is None or encoded.shape[-1:] != (self._decoder.width,) or not np.isfinite(encoded).all():
            single.case.notes.append(f"the decoder was not judged, as it needs a usable {table.output}")
            single.case.doubt = single.case.doubt or (None if single.case.failed else single.case.notes[-1])
            return []
        rows, name = encoded.reshape(-1, encoded.shape[-1]), f"{clip.name}, decoder"
        log(f"judging the decoder on {clip.name}")
        cases = self._session.surviving(name, lambda: self._with_and_without_taps(name, clip.source, rows))
        for case in cases:
            case.command = single.case.command
        return cases

    def _with_and_without_taps(self, name: str, samples: Array, encoded: Array) -> list[Case]:
        """Taps can switch fusions off, and the graph that ships has none."""
        case, again = Case(name), Case(f"{name}, whatever {TAPS}", minor=True)
        if not (tapped := self._run(case, samples, encoded, tapped=True)):
            return [case]
        self._judge(case, tapped)
        if not case.passed:
            return [case]
        if untapped := self._run(again, samples, tapped.encoded, tapped=False):
            if untapped.ends_like(tapped):
                return [case]
            self._judge(again, untapped)
        if again.failed:
            again.problems.append(depends_on(LOGITS, TAPS))
        # The logits alone may be too little to show a skipped block, but the taps have shown each.
        return [case, again] if again.failed or again.unjudged else [case]

    def _run(self, case: Case, samples: Array, encoded: Array, tapped: bool) -> _Run | None:
        """The verdict on the prompt goes into `case`, and so does the reason if there is nothing more to judge."""
        case.facts["precision"] = f"{self._precision.name}, {self._why}"
        with tempfile.TemporaryDirectory(prefix="parity-") as folder:
            decoding, told = self._captured(samples, encoded, Path(folder), tapped)
            encoded = decoding.encoded(encoded)
            ids = self._checked_ids(case, decoding, len(encoded), told)
            if not decoding.scored_to_the_end:
                case.doubt = (
                    f"{LOGITS} was not found: the graph that reads the tokens has no product with "
                    f"{self._decoder.vocabulary} columns. Judge this engine's text with parity transcripts."
                )
                return None
            scored, logits = decoding.logits()
            run = _Run(ids, encoded, forced.forced_on(encoded, scored), {LOGITS: logits})
            if tapped:
                with waiting("finding the decoder's layers"):
                    run.tensors = self._layers(decoding, Baseline(self._model, ids, run.options), logits)
        return run

    def _checked_ids(self, case: Case, decoding: Decoding, frames: int, told: bool) -> Array:
        ids = decoding.ids
        given = ids[: decoding.prompt_length(len(ids))]
        expected = self._decoder.prompt(frames, self._asked if told else self._decoder.asked_by(given))
        prompt = with_audio(ids[: decoding.prompt_length(len(expected))], expected)
        after = ids[len(prompt) :]
        if prompt != expected:
            case.problems.append(Problem("prompt", difference(prompt, expected)))
        case.facts["tokens"] = (
            f"{len(prompt)} of the prompt, which {'is' if prompt == expected else 'differs from'} upstream's, "
            f"and {'the first ' * decoding.cut_short}{len(after)} after it"
        )
        case.notes += [_NO_STEPS] * (not decoding.steps)
        return np.array(prompt + after, np.int64)

    def _judge(self, case: Case, run: _Run) -> None:
        replay = self._replay(run.ids, run.options, run.tensors)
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

    def explain(self, deadline: float) -> None:
        with contextlib.suppress(KeyboardInterrupt):  # which only ends the search
            for replay in self._failed:
                explain(replay, deadline=deadline)

    def _captured(self, samples: Array, encoded: Array, folder: Path, tapped: bool) -> tuple[Decoding, bool]:
        decoder, engine = self._decoder, self._engine
        launch, embedding = engine.decoding(samples, self._asked, folder), (decoder.vocabulary, decoder.width)
        rows = len(encoded) + MOST_TOKENS
        shapes = [*[(rows * len(decoder.sites), decoder.width)] * tapped, (MOST_STEPS, decoder.vocabulary)]
        timeout = engine.timeout([samples])
        program = Program(
            launch.words, engine.task.folder, folder, shapes, None, timeout, embedding, launch.environment
        )
        with program.process, waiting("running the engine's decoder" + " with no taps" * (not tapped)):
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
        """The stream's taps that every call of the decoder holds, found by value, and the logits."""

        def step(tap: str, given: Mapping[str, Array]) -> Array:
            return self._model.run(replace(baseline.request, float64=False, given=given, only=tap))[tap]

        expected = step(EMBEDDED, {})
        start = decoding.start(expected)
        named = {} if start is None else {EMBEDDED: start}
        shapes = dict.fromkeys(self._model.taps[: -1 - decoding.shortens_last_block], expected.shape) | {
            LOGITS: logits.shape
        }
        matcher = Matcher(Replayed(shapes, (), step), ordered=True, named=named)
        matcher.add([*decoding.sums(), Candidate(LOGITS, logits, (1,))])
        return named | matcher.tensors() | {LOGITS: logits}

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
