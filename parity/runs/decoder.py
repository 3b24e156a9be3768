"""`--decoder`: the engine transcribes under capture, and upstream's decoder is replayed on its tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from dumps import Dump, decoders
from dumps.decoders import forced
from dumps.decoders.base import EMBEDDED, LOGITS
from dumps.decoders.speech import MOST_TOKENS
from dumps.format import Array
from dumps.reference import Pass
from dumps.upstream import Options
from parity.capture.candidates import Candidate
from parity.capture.decoding import MOST_STEPS, Decoding
from parity.engines.base import ShowsDecoder
from parity.errors import EngineCrash, ParityError
from parity.faults import allowances
from parity.match.matching import Matcher
from parity.match.targets import ReplayedTargets
from parity.progress import log, waiting
from parity.replay.replay import Replay
from parity.runs.against_replay import AgainstReplay
from parity.runs.explain import Failure
from parity.runs.invariance import Single
from parity.subjects.file import ModelFile
from parity.subjects.reference import Reference
from parity.verdict.account import RESULTS, UNTAPPED
from parity.verdict.align import TapNames, our_names
from parity.verdict.judge import Untapped, as_untapped
from parity.verdict.limits import as_rows
from parity.verdict.precision import Declared, allowed, coarsest, precision_for
from parity.verdict.prompt import difference, with_audio
from parity.verdict.result import Case, Problem

if TYPE_CHECKING:
    from parity.runs.run import Session

_TOO_NOISY = "with no taps, even honest runs land too far from the truth to tell a fault."
STEPS = "steps"  # a claim that a decoder's case owes too
_NO_STEPS = (
    "no token came alone after the prompt, so a fault in the cache of keys and values would not show. "
    "Decode greedily, and on speech."
)


@dataclass
class _Run:
    """One of the engine's, as replay needs it."""

    ids: Array
    encoded: Array
    options: Options
    tensors: dict[str, Array]


class DecoderCheck:
    def __init__(self, session: "Session", encoder: AgainstReplay, precision: str | None) -> None:
        assert isinstance(session.engine, ShowsDecoder)
        self._session, self._engine, self._encoder = session, session.engine, encoder
        reference, file = encoder.reference, encoder.file
        with waiting("loading upstream's decoder"):
            reference.require_usual_decoder()
            name, weights = reference.architecture.name, reference.weights(file)
            self._decoder = decoders.load(name, weights)
            self._model = forced.hooked(name, self._decoder, weights)
        self._asked = replace(self._decoder.asked_by([]), timestamps=False)
        types = precision_for(_decoder_types(reference, file))
        own, self._why = allowed(
            precision, Declared(coarsest([types, self._engine.decoder_precision])), types
        )
        allow = [each for each in encoder.allow if not allowances.edit(each).reshapes]
        self._against = replace(encoder, precision=own, allow=allow, unneeded=[])

    def cases(self, single: Single) -> list[Case]:
        """There are none where the encoder gave no usable output, for which its own case has failed."""
        table, clip = self._engine.task.architecture.taps, single.clip
        encoded = dict(our_names(single.dump, table, self._engine.info.names.renames)).get(table.output)
        if encoded is None or encoded.shape[-1:] != (self._decoder.width,) or not np.isfinite(encoded).all():
            single.case.notes.append(f"the decoder was not judged, as it needs a usable {table.output}")
            single.case.account.lacking[RESULTS] = single.case.notes[-1]
            return []
        log(f"judging the decoder on {clip.name}")
        try:
            case = self._with_and_without_taps(clip.source, as_rows(encoded))
        except EngineCrash as crash:
            case = self._session.crashed("", crash)
        case.name, case.command = f"{clip.name}, decoder", single.case.command
        case.facts = {"precision": f"{self._against.precision.name}, {self._why}"} | case.facts
        return [case]

    def _with_and_without_taps(self, samples: Array, encoded: Array) -> Case:
        prompt, again = Case(""), Case("")
        if not (tapped := self._run(prompt, samples, encoded, tapped=True)):
            return prompt
        untapped = self._run(again, samples, tapped.encoded, tapped=False)
        # Near a tie the two may choose other tokens. Then each is replayed on its own.
        alike = untapped and np.array_equal(tapped.ids, untapped.ids)
        replay, case = self._judged(tapped, Untapped(Dump(untapped.tensors)) if untapped and alike else None)
        if untapped and not (alike or case.failed):
            row = self._judged(untapped, None)[1].rows[-1]
            case.rows.append(as_untapped(row))
            unless = _TOO_NOISY if row.status == "inconclusive" else None
            case.account.enter(UNTAPPED, "it was run both ways", unless)
        self._against.look_closer(case, replay)
        if case.first_bad:
            self._encoder.failures.append(Failure(case, lambda: replay))
        case.problems, case.facts = prompt.problems or again.problems, prompt.facts
        case.account.shown |= prompt.account.shown
        case.account.lacking |= prompt.account.lacking
        return case

    def _judged(self, run: _Run, untapped: Untapped | None) -> tuple[Replay, Case]:
        dump, names = Dump(run.tensors), TapNames()
        replay = self._against.replay(self._model, run.ids, run.options, dump, names)
        self._encoder.unneeded.append({id: "" for id in self._encoder.allow if id not in replay.passes.allow})
        return replay, replay.judged(dump, names, untapped)

    def _run(self, case: Case, samples: Array, encoded: Array, tapped: bool) -> _Run | None:
        """The verdict on the prompt goes into `case`, and so does the reason if there is nothing more to judge."""
        decoding = self._captured(samples, encoded, tapped)
        encoded = decoding.encoded(encoded)
        ids = self._checked_ids(case, decoding, len(encoded))
        if not decoding.scored_to_the_end:
            case.account.lacking[RESULTS] = (
                f"{LOGITS} was not found: the graph that reads the tokens has no product with "
                f"{self._decoder.vocabulary} columns. Judge this engine's text with parity transcripts."
            )
            return None
        case.account.enter(STEPS, f"{decoding.steps} came alone", None if decoding.steps else _NO_STEPS)
        scored, logits = decoding.logits()
        run = _Run(ids, encoded, forced.forced_on(encoded, scored), {LOGITS: logits})
        if tapped:
            with waiting("finding the decoder's layers"):
                run.tensors = self._layers(decoding, Pass(ids, run.options, float64=False), logits)
        return run

    def _checked_ids(self, case: Case, decoding: Decoding, frames: int) -> Array:
        ids = decoding.ids
        given = ids[: decoding.prompt_length(len(ids))]
        asked = self._asked if self._engine.obeys_options else self._decoder.asked_by(given)
        expected = self._decoder.prompt(frames, asked)
        prompt = with_audio(ids[: decoding.prompt_length(len(expected))], expected)
        after = ids[len(prompt) :]
        if prompt != expected:
            case.problems.append(Problem("prompt", difference(prompt, expected)))
        case.facts["tokens"] = (
            f"{len(prompt)} of the prompt, which {'is' if prompt == expected else 'differs from'} upstream's, "
            f"and {'the first ' * decoding.cut_short}{len(after)} after it"
        )
        return np.array(prompt + after, np.int64)

    def _captured(self, samples: Array, encoded: Array, tapped: bool) -> Decoding:
        decoder, engine = self._decoder, self._engine
        embedding, shapes = (decoder.vocabulary, decoder.width), [(MOST_STEPS, decoder.vocabulary)]
        shapes += [((len(encoded) + MOST_TOKENS) * len(decoder.sites), decoder.width)] if tapped else []
        doing = "running the engine's decoder" + ("" if tapped else " with no taps")
        captured = engine.decoding(samples, self._asked)
        with captured.running(shapes, None, embedding) as program, waiting(doing):
            decoding = Decoding.of(program.graphs(), embedding)
            program.require_an_orderly_end()
        if not decoding.calls:
            raise ParityError(
                f"{engine.info.name} ran no graph that reads a token embedding of {list(embedding)}, so no decoder.\n"
                "Check that it transcribes, or pass --engine transcribe-cpp."
            )
        return decoding

    def _layers(self, decoding: Decoding, request: Pass, logits: Array) -> dict[str, Array]:
        """The stream's taps that every call of the decoder holds, found by value, and the logits."""

        def step(tap: str, given: Mapping[str, Array]) -> Array:
            return self._model.run(replace(request, given=given, only=tap))[tap]

        expected = step(EMBEDDED, {})
        start = decoding.start(expected)
        named = {} if start is None else {EMBEDDED: start}
        shapes = dict.fromkeys(self._model.taps[: -1 - decoding.shortens_last_block], expected.shape) | {
            LOGITS: logits.shape
        }
        matcher = Matcher(ReplayedTargets(forced.TAPS, shapes, step), ordered=True, named=named)
        matcher.add([*decoding.sums(), Candidate(LOGITS, logits, (1,))])
        return named | matcher.tensors() | {LOGITS: logits}


def _decoder_types(reference: Reference, file: ModelFile | None) -> set[str]:
    if not file:
        return set()
    stored = reference.verify(file).types
    plan = file.format.plan(reference.architecture.name, reference.checkpoint)
    return {stored[tensor.name] for tensor in plan.tensors if not tensor.encoder and tensor.name in stored}
