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
from parity.graph.values import Leaf, Node, as_rows, evaluate

_SAME_OUTPUT, _SAME_TOKEN = 0.01, 0.35  # relative distances; the second has room for 2 bits a weight
_PADDED = 0.02
_AT_ONCE = 8192  # rows


@dataclass(frozen=True)
class Tokens:
    """Tells which ids a graph reads."""

    table: Array  # upstream's embedding
    audio: Array  # the encoder's output

    def of(self, graph: Graph) -> list[int] | None:
        """Those that it looks up, or whose rows it is given. A graph that does not attend is no call."""
        nodes = [each for each in graph.values if isinstance(each, Node)]
        if not any(each.tensor.op in ("FLASH_ATTN_EXT", "SOFT_MAX") for each in nodes):
            return None
        for node in nodes:
            if node.tensor.op == "GET_ROWS" and self._is_the_table(node.reads[0].shape[2:]):
                ids: list[int] = dict(evaluate(node.reads[1:], {}))[node.reads[1]].ravel().tolist()
                return ids
        for each in graph.values:
            if isinstance(each, Leaf) and not each.tensor.lasting and each.shape[-1] == self.table.shape[1]:
                rows = as_rows(each.compute())
                found = np.full(len(rows), AUDIO)
                if (others := _places(rows, self.audio, _SAME_OUTPUT) < 0).any():
                    places = _places(rows[others], self.table, _SAME_TOKEN)
                    found[others] = np.where(places < 0, AUDIO, places)
                return [int(token) for token in found]
        return None

    def _is_the_table(self, shape: tuple[int, ...]) -> bool:
        """A converter may pad it, or cut rows off that no token has."""
        return shape[1] == self.table.shape[1] and abs(shape[0] / len(self.table) - 1) < _PADDED


@np.errstate(all="ignore")
def _places(rows: Array, among: Array, within: float) -> Array:
    """Of the row that is nearest to each, or -1 if that is too far."""
    least, places = within**2 * np.square(rows).sum(1), np.full(len(rows), -1)
    for start in range(0, len(among), _AT_ONCE):
        part = among[start : start + _AT_ONCE].astype(np.float32)
        nearest = (np.square(part).sum(1) - 2 * rows @ part.T).argmin(1)
        gaps = np.square(rows - part[nearest]).sum(1)
        places, least = np.where(gaps < least, start + nearest, places), np.fmin(gaps, least)
    return places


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
        """How many tokens came one at a time, after the prompt. A last piece of audio may be one row too."""
        alone = (len(call.ids) == 1 and call.ids != [AUDIO] for call in reversed(self.calls))
        return sum(takewhile(bool, alone))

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
