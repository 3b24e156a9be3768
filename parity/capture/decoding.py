"""A decoder's captured graphs, one for each call, read as one sequence of tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from dumps.decoders.speech import AUDIO
from dumps.format import Array
from parity.capture.candidates import Candidate
from parity.capture.pieces import by_node, joined

MOST_STEPS = 96  # tokens after the prompt
_SAME_OUTPUT = 0.01  # relative distance


def _rows(candidate: Candidate) -> Array:
    return candidate.value.reshape(-1, candidate.value.shape[-1])


@dataclass(frozen=True)
class Call:
    """One graph that read the token embedding."""

    ids: list[int]
    stream: list[Candidate]  # with a row for each id
    logits: Array | None  # of its last ids

    @classmethod
    def of(cls, tensors: Sequence[Candidate], embedding: tuple[int, int]) -> "Call":
        given, (vocabulary, width) = tensors[0], embedding
        # Where a graph is given rows, it does not look its ids up.
        ids = given.value.reshape(-1).tolist() if given.read_later else [AUDIO] * given.value.size
        stream = [each for each in tensors[1:] if _rows(each).shape == (len(ids), width)]
        products = [_rows(each) for each in tensors if each.operation == "MUL_MAT"]
        logits = [each for each in products if each.shape[1] == vocabulary and len(each) <= len(ids)]
        return cls(ids, stream, logits[-1] if logits else None)

    @property
    def scores_every_id(self) -> bool:
        return self.logits is not None and len(self.logits) == len(self.ids)


@dataclass
class Decoding:
    calls: list[Call] = field(default_factory=list)
    others: list[Candidate] = field(default_factory=list)  # the results of the graphs before and between them
    cut_short: bool = False

    @classmethod
    def of(cls, graphs: Iterable[list[Candidate]], embedding: tuple[int, int]) -> "Decoding":
        """The first sequence. A lone token before it, which detects the language, is none."""
        found = cls()
        for tensors in graphs:
            if tensors[0].value.dtype.kind != "i":
                found.others += tensors
                continue
            call = Call.of(tensors, embedding)
            if len(call.ids) > 1 and found.steps:
                if len(found.ids) > 1:  # the next window, or a second try
                    break
                found.calls.clear()
            elif len(call.ids) > 1 and call.scores_every_id and found.scored_to_the_end:
                break  # each id continues a sequence of its own, as in a beam search
            if found.steps == MOST_STEPS:
                found.cut_short = True
                break
            found.calls.append(call)
        return found

    @property
    def ids(self) -> list[int]:
        return [token for call in self.calls for token in call.ids]

    @property
    def steps(self) -> int:
        """How many tokens came one at a time, after the prompt."""
        return next((n for n, call in enumerate(reversed(self.calls)) if len(call.ids) > 1), len(self.calls))

    @property
    def scored_to_the_end(self) -> bool:
        return bool(self.calls) and self.calls[-1].logits is not None

    def prompt_length(self, expected: int) -> int:
        """Where even the prompt came a token at a time, nothing marks its end, so it is the `expected` one."""
        return len(self.ids) - self.steps or min(expected, len(self.ids))

    def logits(self) -> tuple[list[int], Array]:
        """The places that were scored, and their scores. There must be some."""
        places, scores, end = list[int](), [], 0
        for call in self.calls:
            end += len(call.ids)
            if call.logits is not None:
                places += range(end - len(call.logits), end)
                scores.append(call.logits)
        return places, np.concatenate(scores, dtype=np.float32)

    def sums(self) -> list[Candidate]:
        """The n-th residual sum of every call, joined in time. Calls differ in their other nodes."""
        each_call = ([each for each in call.stream if each.operation == "ADD"] for call in self.calls)
        sums = [
            (same[0].name, np.concatenate(list(map(_rows, same)))) for same in zip(*each_call, strict=False)
        ]
        return [Candidate(f"{name}, and its like in later graphs", value, (0,)) for name, value in sums]

    @property
    def shortens_last_block(self) -> bool:
        """Some call computes it only for the places that are scored."""
        return len({sum(each.operation == "ADD" for each in call.stream) for call in self.calls}) > 1

    def start(self, expected: Array) -> Array | None:
        """Of each call, the tensor nearest to its rows of `expected`, if every call has a near one."""
        pieces, at = [], 0
        for call in self.calls:
            rows, at = expected[at : at + len(call.ids)], at + len(call.ids)
            if (nearest := _nearest(map(_rows, call.stream), rows, 0.25)) is None:
                return None
            pieces.append(nearest)
        return np.concatenate(pieces)

    def encoded(self, known: Array) -> Array:
        """The encoder's output in this very run, whose last bits may differ from those of the run that gave `known`."""
        wholes = (_rows(whole)[: len(known)] for pieces in by_node(self.others) for whole in joined(pieces))
        nearest = _nearest((each for each in wholes if each.shape == known.shape), known, _SAME_OUTPUT)
        return known if nearest is None else nearest


@np.errstate(all="ignore")
def _nearest(tensors: Iterable[Array], expected: Array, within: float) -> Array | None:
    best, least = None, within * float(np.linalg.norm(expected))
    for each in tensors:
        if (distance := float(np.linalg.norm(each - expected))) <= least:
            best, least = each, distance
    return None if best is None else np.array(best, np.float32)
