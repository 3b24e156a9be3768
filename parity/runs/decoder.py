"""`--decoder`: the engine transcribes under capture, and its graphs are held to upstream's decoder on its tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from dumps import Dump, decoders
from dumps.decoders import forced
from dumps.decoders.base import EMBEDDED, LOGITS
from dumps.format import Array
from dumps.reference import Pass
from dumps.reference.dispatched import stored_values
from parity.capture.again import run_again
from parity.capture.candidates import View
from parity.capture.decoding import Call, Decoding, Tokens, handed_over
from parity.capture.program import Captured, library
from parity.capture.stream import candidates, fitting, possible_taps
from parity.engines.base import ShowsDecoder
from parity.errors import EngineCrash, ParityError
from parity.faults import allowances
from parity.match.exact import ExactMatcher
from parity.match.in_graphs import InGraphs, Located
from parity.match.interpreted import Interpreter
from parity.match.targets import ReplayedTargets
from parity.progress import log, waiting
from parity.replay.replay import Replay
from parity.runs.against_graph import AgainstGraph
from parity.runs.against_replay import AgainstReplay
from parity.runs.explain import Failure
from parity.runs.invariance import Single
from parity.runs.real_run import STEPS, judge_real_steps
from parity.verdict.account import RESULTS
from parity.verdict.align import TapNames
from parity.verdict.limits import as_rows
from parity.verdict.prompt import difference, with_audio
from parity.verdict.result import Case, Problem

if TYPE_CHECKING:
    from parity.runs.run import Session

_NO_STEPS = (
    "no token came alone after the prompt, so a fault in the cache of keys and values would not show. "
    "Decode greedily, and on speech."
)
# Each step reads every weight, so a large decoder is followed for fewer.
_FEWEST_STEPS, _MOST_STEPS, _WEIGHTS_READ = 4, 32, 1 << 30


class DecoderCheck:
    def __init__(self, session: "Session", graph: AgainstGraph | None) -> None:
        library()
        assert isinstance(session.engine, ShowsDecoder) and graph
        self._session, self._engine, self._graph = session, session.engine, graph
        reference, self._name = self._graph.real.reference, session.engine.task.architecture.name
        with waiting("loading upstream's decoder"):
            reference.require_usual_decoder()
            self._decoder = decoders.load(self._name, weights := reference.weights())
            self._model = forced.hooked(self._name, self._decoder, weights)
        self._asked = replace(self._decoder.asked_by([]), timestamps=False)
        self._exact = self._for_the_decoder(self._graph.exact)

    @staticmethod
    def _for_the_decoder(against: AgainstReplay) -> AgainstReplay:
        allow = [each for each in against.allow if not allowances.edit(each).reshapes]
        return replace(against, allow=allow, leave_out=(), details=False, unneeded=[])

    def cases(self, single: Single) -> list[Case]:
        """There are none where the encoder gave no usable output, for which its own case has failed."""
        output, clip = self._engine.task.architecture.taps.output, single.clip
        encoded = single.results.tensors.get(output)
        if encoded is None or encoded.shape[-1:] != (self._decoder.width,) or not np.isfinite(encoded).all():
            single.case.notes.append(f"the decoder was not judged, as it needs a usable {output}")
            single.case.account.lacking[RESULTS] = single.case.notes[-1]
            return []
        log(f"judging the decoder on {clip.name}")
        try:
            case = self._judged(self._engine.decoding(clip.source, self._asked), as_rows(encoded))
        except EngineCrash as crash:
            case = self._session.crashed("", crash)
        case.name, case.command = f"{clip.name}, decoder", single.case.command
        return [case]

    def _judged(self, captured: Captured, encoded: Array) -> Case:
        graph, prompt = self._graph, Case("")
        table = next(each for name, each in self._model.tensors.items() if "embed_tokens" in name)
        tokens = Tokens(stored_values(table), encoded)
        interpreter, decoding = self._interpreted(captured, tokens)
        given = interpreter.flow.taken_as_real
        encoded = handed_over(
            [each for one in interpreter.flow.graphs for each in candidates(one, given)], encoded
        )
        ids = self._checked_ids(prompt, decoding, len(encoded))
        if not decoding.scored_to_the_end:
            prompt.account.lacking[RESULTS] = (
                f"{LOGITS} was not found: the graph that reads the tokens has no product with "
                f"{self._decoder.vocabulary} columns. Judge this engine's text with parity transcripts."
            )
            return prompt
        options = forced.forced_on(encoded, decoding.logits()[0])
        with waiting("finding the decoder's layers"):
            dump, found = self._layers(decoding, interpreter, Pass(ids, options, float64=False))

        def real_taps(against: AgainstReplay) -> Case:
            against, names = self._for_the_decoder(against), TapNames()
            values = [value for each in found.taps.values() for value in each.values]
            real = run_again(captured, found.flow, graph.store, values)
            taps = Dump({name: each.tensor(real) for name, each in found.taps.items()})
            weights = against.reference.weights(against.file)
            model = forced.hooked(self._name, decoders.load(self._name, weights), weights)
            replay = Replay(against.needed_passes(model, ids, options, taps, names), against.precision)
            against.failures.append(Failure(case := replay.judged(taps, names, None), lambda: replay))
            return case

        case, replay = graph.judge_taps(
            self._model, ids, options, dump, interpreter, found, real_taps, self._exact
        )
        graph.real.unneeded[-1] |= {id: "" for id in graph.real.allow if allowances.edit(id).reshapes}
        self._exact.finish(case, replay)
        judge_real_steps(case, captured, graph.store, found, graph.least, tokens)
        case.problems, case.facts = prompt.problems + case.problems, prompt.facts | case.facts
        case.account.enter(STEPS, f"{decoding.steps} came alone", None if decoding.steps else _NO_STEPS)
        return case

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

    def _interpreted(self, captured: Captured, tokens: Tokens) -> tuple[Interpreter, Decoding]:
        decoder, graph = self._decoder, self._graph
        embedding, start = (decoder.vocabulary, decoder.width), np.zeros(1, np.int64)
        fits = fitting([(1, size) for size in embedding])
        interpreter = Interpreter(
            graph.store,
            graph.real.reference.binder(self._model, lambda: start, forced.forced_on(tokens.audio, [0])),
            fits,
        )
        decoding = Decoding(min(max(_WEIGHTS_READ // self._model.size, _FEWEST_STEPS), _MOST_STEPS))
        with captured.running() as program, waiting("running the decoder's graphs in float64"):
            for live in program.graphs():
                if not (one := interpreter.meet(live, handed_over=True)):
                    continue
                ids = tokens.of(one)
                scored = [
                    each.shape[-2]
                    for each in one.values
                    if each.shape[-1] == decoder.vocabulary and each in one.nodes
                ]
                if ids and not decoding.takes(ids, scored[-1] if scored else 0):
                    break
                tensors = interpreter.interpret(one, possible_taps(one, fits) if ids else ())
                decoding.calls += [Call.of(ids, tensors, one, decoder.vocabulary)] if ids else []
            else:
                program.require_an_orderly_end()
        if not decoding.calls:
            raise ParityError(
                f"{self._engine.info.name} ran no graph that reads upstream's token embedding, so no decoder.\n"
                "Check that it transcribes, or pass --engine transcribe-cpp."
            )
        return interpreter, decoding

    def _layers(self, decoding: Decoding, interpreter: Interpreter, request: Pass) -> tuple[Dump, InGraphs]:
        """The stream's taps that every call of the decoder holds, found by value, and the logits."""
        edited = replace(request, edits=list(map(allowances.edit, self._exact.allow)))

        def step(tap: str, given: Mapping[str, Array], float64: bool = False) -> Array:
            return self._model.run(replace(edited, float64=float64, given=given, only=tap))[tap]

        expected, logits = step(EMBEDDED, {}), decoding.logits()[1]
        start = decoding.start(expected)
        ends = {EMBEDDED: Located(View(start, expected.shape))} if start else {}
        ends[LOGITS] = Located(View(logits, as_rows(logits.value).shape))
        named = {name: each.view.tensor() for name, each in ends.items()}
        shapes = dict.fromkeys(self._model.taps, expected.shape) | {LOGITS: named[LOGITS].shape}
        matcher = ExactMatcher(ReplayedTargets(forced.TAPS, shapes, step), ordered=True, named=named)
        matcher.add(decoding.stream(self._decoder.width))
        matcher.end_at(ends[LOGITS].view)
        matcher.finish()
        taps = {**InGraphs.of(matcher, interpreter.flow).taps, **ends}
        return Dump(named | matcher.tensors()), InGraphs(interpreter.flow, taps, {LOGITS: ends[LOGITS]})
