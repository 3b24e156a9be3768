"""A ggml program that runs a traced language model or embedder. It is judged on the ids and the rows that it really has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dumps import Dump
from dumps.format import Array
from dumps.traced import arrays
from parity.capture.again import run_again
from parity.capture.candidates import Candidate, View
from parity.capture.decoding import Call, Decoding, Tokens
from parity.capture.program import Captured
from parity.capture.stream import fitting, possible_taps
from parity.graph.values import as_rows
from parity.inputs.clip import Clip
from parity.match.exact import ExactMatcher
from parity.match.in_graphs import InGraphs
from parity.match.interpreted import Interpreter
from parity.match.outputs import Matched
from parity.progress import waiting
from parity.runs.against_graph import AgainstGraph
from parity.runs.against_replay import AgainstReplay
from parity.runs.real_run import STEPS, Shipping, judge_real_steps
from parity.subjects.traced_base import TracedReference
from parity.tokens.runtime import at_the_edge, side_by_side
from parity.verdict.align import TapNames
from parity.verdict.judge import Untapped
from parity.verdict.result import Case, Problem
from parity.verdict.scope import TOKENS

_MOST_STEPS, _WARMING_UP = 4, 2  # tokens
_NO_STEPS = (
    "no token came alone after the prompt, so a fault in the cache would not show. Have it generate three."
)
_PAIRING = (
    "the file's settings of RoPE are the checkpoint's, so check the Q and K permutation: where upstream rotates halves, "
    "mode=normal needs the rows of attn_q and attn_k interleaved, and mode=neox needs them as they are"
)


@dataclass(eq=False)
class TextModel:
    graph: AgainstGraph
    reference: TracedReference
    needs_steps: bool

    def needs_taps(self, case: Case) -> bool:
        return self.graph.needs_taps(case)

    def judge(self, clip: Clip, program: Shipping, minor: bool) -> tuple[Case, Matched, Dump]:
        name, given = self.reference.ids_argument, arrays.unpacked(clip.source)
        if (
            not name
            or name not in given
            or given[name].size != given[name].shape[-1]
            or not given.get("attention_mask", np.ones(1)).all()
        ):
            return self._as_any_model(clip, program, minor)
        prompt, shape = given[name].ravel().tolist(), self.reference.embedding_shape()
        # A graph that is handed rows in place of ids is judged as any other.
        tokens = Tokens(np.broadcast_to(np.float32(0), shape), np.zeros((0, shape[1]), np.float32))
        interpreter, decoding = self._interpreted(clip, program.captured, tokens, prompt)
        if not (ending := self._ending(decoding, arrays.POOLED in given)):
            return self._as_any_model(clip, program, minor)
        (more, end), ids = ending, decoding.ids
        own = {name: np.array(ids, given[name].dtype).reshape(*given[name].shape[:-1], -1)}
        if "position_ids" in given:
            own["position_ids"] = given["position_ids"].flat[0] + np.arange(len(ids))[None]
        rest = {
            key: each
            for key, each in given.items()
            if key not in ("attention_mask", "token_type_ids", arrays.POOLED)
        }
        case, matched = self._judged(
            replace(clip, source=arrays.packed(rest | own | more)),
            program.captured,
            interpreter,
            decoding,
            end,
            minor,
        )
        assert matched.in_graphs
        judge_real_steps(
            case, program.captured, self.graph.store, matched.in_graphs, self.graph.least, tokens
        )
        self._add_tokens(case, decoding, prompt)
        if self.needs_steps and arrays.SCORED in more and len(prompt) > _MOST_STEPS:
            case.account.enter(STEPS, f"{decoding.steps} came alone", None if decoding.steps else _NO_STEPS)
        return case, matched, Dump({})

    def _as_any_model(self, clip: Clip, program: Shipping, minor: bool) -> tuple[Case, Matched, Dump]:
        found = self.graph.judge(clip, program, minor)
        if self.needs_steps and not self.reference.pools:
            found[0].account.lacking[STEPS] = (
                "no graph of the program looks up token ids and ends in logits, so it has no decoder to judge."
            )
        return found

    def _interpreted(
        self, clip: Clip, captured: Captured, tokens: Tokens, prompt: Sequence[int]
    ) -> tuple[Interpreter, Decoding]:
        vocabulary, width = tokens.table.shape
        binder = self.reference.binder(self.reference.hooked(), lambda: clip.source)
        fits = fitting([(len(prompt), size) for size in (vocabulary, width)])
        interpreter, decoding = Interpreter(self.graph.store, binder, fits), Decoding(_MOST_STEPS)
        with captured.running() as program, waiting("running the engine's graphs in float64"):
            for live in program.graphs():
                if not (graph := interpreter.meet(live)) or not (ids := tokens.of(graph)) or min(ids) < 0:
                    continue
                if (
                    not decoding.calls
                    and len(ids) <= _WARMING_UP < len(prompt)
                    and ids != list(prompt[: len(ids)])
                ):
                    continue
                if (
                    len(ids) > 1 and decoding.scored_to_the_end and len(decoding.ids) >= len(prompt)
                ) or not decoding.takes(ids, 0):
                    break
                tensors = interpreter.interpret(graph, [*possible_taps(graph, fits), *graph.results])
                decoding.calls.append(Call.of(ids, tensors, graph, vocabulary))
            else:
                program.require_an_orderly_end()
        return interpreter, decoding

    def _ending(self, decoding: Decoding, must_pool: bool) -> tuple[dict[str, Array], Candidate] | None:
        """What upstream is to give, as arguments, and where the program has that."""
        if self.reference.pools and len(decoding.calls) == 1:
            last = decoding.calls[0].tensors[-1]
            if len(as_rows(last.value)) == 1 or must_pool:
                return {arrays.POOLED: np.ones(1, np.int64)}, last
        if not (decoding.scored_to_the_end and self.reference.predicts_tokens):
            return None
        places, logits = decoding.logits()
        return {arrays.SCORED: np.array(places, np.int64)}, logits

    def _judged(
        self,
        clip: Clip,
        captured: Captured,
        interpreter: Interpreter,
        decoding: Decoding,
        end: Candidate,
        minor: bool,
    ) -> tuple[Case, Matched]:
        graph, reference = self.graph, self.reference
        targets = replace(graph.exact.targets(clip), names_of=lambda leaf: interpreter.binder(leaf).names)
        matcher, width = ExactMatcher(targets, ordered=True), reference.embedding_shape()[1]
        with waiting("finding the model's layers"):
            single = decoding.calls[0].tensors if len(decoding.calls) == 1 else ()
            matcher.add(
                [
                    each
                    for each in single
                    if each.of != end.of and len(as_rows(each.value)) >= len(decoding.ids)
                ]
                or decoding.stream(width)
            )
            matcher.end_at(View(end, targets.shapes[matcher.output]))
            matcher.finish()
        matched = Matched.of(matcher, found := InGraphs.of(matcher, interpreter.flow))

        def real_taps(against: AgainstReplay) -> Case:
            real = run_again(
                captured,
                found.flow,
                graph.store,
                [value for each in found.taps.values() for value in each.values],
            )
            taps = Dump({name: each.tensor(real) for name, each in found.taps.items()})
            return against.judge(clip, Matched(taps), TapNames(), Untapped(), minor=True)

        model = reference.hooked().on(clip.source, matched.dump.tensors)
        case, replay = graph.judge_taps(
            model, clip.source, reference.options, matched.dump, interpreter, found, real_taps
        )
        graph.exact.finish(case, replay, minor)
        graph.real.library = graph.exact.library
        return case, matched

    def _add_tokens(self, case: Case, decoding: Decoding, prompt: list[int]) -> None:
        """The rows were judged on the engine's own ids, so a wrong token shows here and nowhere else."""
        ids, tokenizer = decoding.ids, self.reference.tokenizer
        own = (
            prompt
            if ids[: len(prompt)] == prompt and len(ids) - decoding.steps <= len(prompt)
            else ids[: decoding.prompt_length(len(prompt))]
        )
        case.facts[TOKENS] = f"{len(ids) - decoding.steps} at once, and {decoding.steps} one at a time"
        if own != prompt and TOKENS not in self.graph.real.leave_out:
            said = [side_by_side(own, prompt, tokenizer), at_the_edge(own, prompt, tokenizer)]
            case.problems.insert(0, Problem(TOKENS, "; ".join(filter(None, said))))


def name_the_permutation(case: Case) -> None:
    at_rope = any(each.blamed.name.startswith("ROPE") for each in case.departures[:1])
    if at_rope and not any(".rope." in each.name for each in case.problems):
        case.remedies.append(_PAIRING)
