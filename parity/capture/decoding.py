"""A decoder's graphs, one for each call, read as one sequence of tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np

from dumps.decoders.speech import AUDIO
from dumps.format import Array
from parity.capture.candidates import Candidate
from parity.capture.pieces import by_role, joined
from parity.graph.flow import Graph
from parity.graph.values import Node, as_rows, evaluate

_SAME_OUTPUT = 0.01  # relative distance


def ids_of(graph: Graph, embedding: tuple[int, int]) -> list[int] | None:
    """Those that it looks up. One that attends and looks none up is given rows of audio, and any other is no call."""
    nodes = [each for each in graph.values if isinstance(each, Node)]
    for node in (
        each for each in nodes if each.tensor.op == "GET_ROWS" and each.reads[0].shape[2:] == embedding
    ):
        ids: list[int] = dict(evaluate(node.reads[1:], {}))[node.reads[1]].ravel().tolist()
        return ids
    given = [each for each in graph.inputs if not each.tensor.lasting and each.shape[-1] == embedding[1]]
    attends = any(each.tensor.op in ("FLASH_ATTN_EXT", "SOFT_MAX") for each in nodes)
    return [AUDIO] * given[0].shape[-2] if given and attends else None


@dataclass(frozen=True)
class Call:
    """One graph that read tokens."""

    ids: list[int]
    tensors: Sequence[Candidate]  # that may be taps
    logits: Candidate | None  # of its last ids

    @classmethod
    def of(cls, ids: list[int], tensors: Sequence[Candidate], graph: Graph, vocabulary: int) -> "Call":
        """The logits are the first form of the last product that the program reads, short of probabilities."""
        forms = [
            each
            for each in tensors
            if each.value.shape[-1] == vocabulary and len(as_rows(each.value)) <= len(ids)
        ]
        forms = [each for each in forms if each.role.weight is forms[-1].role.weight]
        scores = takewhile(lambda each: each.role.kind != "SOFT_MAX", forms)
        read = [each for each in scores if each.of[0] in graph.results]
        return cls(ids, tensors, next(iter(read or forms), None))

    @property
    def scored(self) -> int:
        return len(as_rows(self.logits.value)) if self.logits else 0


@dataclass
class Decoding:
    """The first sequence. A lone token before it, which detects the language, is none."""

    most_steps: int  # tokens after the prompt
    calls: list[Call] = field(default_factory=list)
    cut_short: bool = False

    def takes(self, ids: Sequence[int], scored: int) -> bool:
        """Whether a call on these ids goes on with the sequence. If not, that has ended."""
        if len(ids) > 1 and self.steps:
            if len(self.ids) > 1:  # the next window, or a second try
                return False
            self.calls.clear()
        elif scored == len(ids) > 1 and self.scored_to_the_end:
            return False  # each id continues a sequence of its own, as in a beam search
        self.cut_short = self.steps == self.most_steps
        return not self.cut_short

    @property
    def ids(self) -> list[int]:
        return [token for call in self.calls for token in call.ids]

    @property
    def steps(self) -> int:
        """How many tokens came one at a time, after the prompt."""
        return next((n for n, call in enumerate(reversed(self.calls)) if len(call.ids) > 1), len(self.calls))

    @property
    def scored_to_the_end(self) -> bool:
        return bool(self.calls and self.calls[-1].scored)

    def prompt_length(self, expected: int) -> int:
        """Where even the prompt came a token at a time, nothing marks its end, so it is the `expected` one."""
        return len(self.ids) - self.steps or min(expected, len(self.ids))

    def logits(self) -> tuple[list[int], Candidate]:
        """The places that were scored, and their scores. There must be some."""
        ends = np.cumsum([len(call.ids) for call in self.calls]).tolist()
        places = [
            place
            for call, end in zip(self.calls, ends, strict=True)
            for place in range(end - call.scored, end)
        ]
        return places, next(joined([call.logits for call in self.calls if call.logits]))

    def stream(self, width: int) -> list[Candidate]:
        """What has one role in every call, with a row for each id, joined in time."""
        rows = [
            each
            for call in self.calls
            for each in call.tensors
            if as_rows(each.value).shape == (len(call.ids), width)
        ]
        # Calls may start in other ways, from ids or from rows.
        same = by_role([replace(each, role=each.role._replace(family=None)) for each in rows])
        return [next(joined(each)) for each in same if len(each) == len(self.calls)]

    def start(self, expected: Array) -> Candidate | None:
        """Of each call, the tensor nearest to its rows of `expected`, if every call has a near one."""
        ends = np.cumsum([len(call.ids) for call in self.calls])[:-1]
        pieces = [
            nearest(call.tensors, rows, 0.25)
            for call, rows in zip(self.calls, np.split(expected, ends), strict=True)
        ]
        return next(joined(list(filter(None, pieces)))) if all(pieces) else None


def handed_over(tensors: Sequence[Candidate], known: Array) -> Array:
    """The encoder's output in this very run, whose last bits may differ from those of the run that gave `known`."""
    wholes = (whole for pieces in by_role(tensors) for whole in joined(pieces))
    found = nearest(
        (replace(each, value=as_rows(each.value)[: len(known)]) for each in wholes), known, _SAME_OUTPUT
    )
    return np.array(found.value, np.float32) if found else known


@np.errstate(all="ignore")
def nearest(tensors: Iterable[Candidate], expected: Array, within: float) -> Candidate | None:
    best, least = None, within * float(np.linalg.norm(expected))
    for each in (each for each in tensors if as_rows(each.value).shape == expected.shape):
        if (distance := float(np.linalg.norm(as_rows(each.value) - expected))) < least or (
            distance == least and not best
        ):
            best, least = each, distance
    return best
