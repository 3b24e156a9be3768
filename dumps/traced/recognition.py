"""Which calls of a graph are which operations. A second pass tries each guess, and shows the model deterministic."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from dumps.errors import DumpError, out_of_memory
from dumps.reference.ops import Context, Norm
from dumps.reference.parameters import Parameters
from dumps.traced.graph import Graph, Value, sums_of
from dumps.traced.patterns import Built, Pattern, called
from dumps.traced.spelled import added, residual_of, spelled
from dumps.traced.watch import RETURN, Call, Key, Watch

_SAME = 1e-7  # constants are often written with no more digits
# Calls that only pick or place a weight's values, or take each of them once.
_NO_SUMS = (
    *("embedding", "getitem", "setitem", "index_select", "gather", "cat", "stack", "where", "masked_fill"),
    *("add", "sub", "rsub", "copy", RETURN),
)
_SHAPE_ALONE = ("to", "type_as", "expand_as", "view_as", "reshape_as")


def weighted_calls(graph: Graph) -> int:
    """A bit for each call in which a matrix of weights takes part."""
    calls = (value for value in graph.values if value.name != RETURN)
    return sum(1 << call.number for call in calls if any(x.weights and x.is_matrix for x in call.operands))


def guesses(graph: Graph) -> list[Pattern]:
    """Of two that share a call, the earlier is to be preferred."""
    calls = [value for value in graph.values if value.func and not value.leaf]
    weighted = weighted_calls(graph)
    found = [
        *(pattern for value in calls for pattern in spelled(graph, value)),
        *(pattern for value in calls for pattern in called(graph, value)),
        *(pattern for value in calls for pattern in added(value, weighted)),
    ]
    streams = {pair[0].source for value in calls if (pair := residual_of(value, weighted))}
    return [_placed(pattern, streams) if pattern.kind is Norm else pattern for pattern in found]


def _placed(norm: Pattern, streams: Collection[Value]) -> Pattern:
    x = norm.operands[0][1]

    def build(context: Context, *tensors: Tensor | None) -> Built:
        op, restore = norm.build(context, *tensors)
        assert isinstance(op, Norm)
        return replace(op, before_branch=bool(x and x.source in streams)), restore

    return replace(norm, build=build)


class Operands:
    """Keeps the tensors that patterns need, from the calls that take them until the pattern's last call."""

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        self.ending: dict[Key, list[Pattern]] = {}
        self._wanted: dict[Key, list[tuple[Pattern, int, int]]] = {}
        self._held: dict[Pattern, dict[int, Tensor]] = {}
        for pattern in patterns:
            self.ending.setdefault(pattern.end.key, []).append(pattern)
            for number, (call, operand) in enumerate(pattern.operands):
                if operand:
                    self._wanted.setdefault(call.key, []).append(
                        (pattern, number, call.operands.index(operand))
                    )

    def note(self, call: Call) -> None:
        tensors = call.tensors if call.key in self._wanted else []
        for pattern, number, position in self._wanted.get(call.key, ()):
            if position < len(tensors):
                self._held.setdefault(pattern, {})[number] = tensors[position]

    def built(self, pattern: Pattern, context: Context, trying: bool = False) -> Built | None:
        """None if the pass went another way than the traced one, as it may where values decide."""
        held, tensors = self._held.pop(pattern, {}), list[Tensor | None]()
        for number, (_, operand) in enumerate(pattern.operands):
            tensor = held.get(number)
            if operand and (tensor is None or (not pattern.sure and tensor.shape != operand.shape)):
                return None
            tensors.append(tensor)
        return None if trying and not pattern.plausible(*tensors) else pattern.build(context, *tensors)


class Confirmation(Watch):
    """After it has run, `confirmed` has the guesses that computed what the calls did."""

    def __init__(self, graph: Graph, copies: Parameters, patterns: list[Pattern]) -> None:
        super().__init__(graph.subject, copies)
        self._graph, self._patterns = graph, patterns
        self._operands = Operands(each for each in patterns if not each.sure)
        self._right: set[Pattern] = set()

    @property
    def confirmed(self) -> list[Pattern]:
        return [each for each in self._patterns if each.sure or each in self._right]

    def called(self, call: Call) -> Any:
        self._operands.note(call)
        guessed = dict(self._results(call))
        result = call()
        for pattern, value in guessed.items():
            fits = isinstance(result, Tensor) and value.shape == result.shape
            if fits and (value - result).norm() <= _SAME * result.norm():
                self._right.add(pattern)
        return result

    def _results(self, call: Call) -> Iterator[tuple[Pattern, Tensor]]:
        for pattern in self._operands.ending.get(call.key, ()):
            try:
                if built := self._operands.built(pattern, Context(self.copies), trying=True):
                    yield pattern, built[1](built[0].run())
            except (RuntimeError, ValueError, IndexError) as error:  # a wrong guess may not even fit
                if out_of_memory(error):
                    raise

    def passed(self, key: Key, value: Any) -> Any:
        before, now = self._graph.sums.get(key[0]), sums_of(value)
        if key[1] == RETURN and not (
            before is not None and len(before) == len(now) and np.allclose(before, now, rtol=1e-11, atol=0)
        ):
            raise DumpError(
                f"{self.subject.label(key[0][0])} is not deterministic: in eval mode it gave two results for one "
                "input.\nPass its random values in as an input, or take them out."
            )
        return value


def chosen(patterns: Iterable[Pattern], taps: Iterable[Value]) -> list[Pattern]:
    """Each call in one pattern at most. No pattern may hide a tap, which an engine's tensor replaces."""
    taken, hidden, found = set[Value](), {each.source for each in taps}, []
    for pattern in patterns:
        calls = {pattern.end, *pattern.inside}
        if not (calls & taken or hidden.intersection(pattern.inside)):
            taken |= calls
            found.append(pattern)
    return sorted(found, key=lambda pattern: pattern.end.number)


def unrecognised(graph: Graph, patterns: Iterable[Pattern]) -> Mapping[str, Value]:
    """The weights that meet the input in a call that is part of no operation, each with that call."""
    known = {call.key for pattern in patterns for call in (pattern.end, *pattern.inside)}
    found: dict[str, Value] = {}
    for call in graph.values:
        if call.key in known or not (call.dynamic or call.escapes) or call.name in (*_NO_SUMS, *_SHAPE_ALONE):
            continue
        largest = max((math.prod(each.shape) for each in call.operands if each.dynamic), default=0)
        if call.name in ("mul", "div") and math.prod(call.shape) <= largest:
            continue
        for operand in call.operands:
            if operand.real and (call.dynamic or operand.is_matrix):
                found |= {name: call for name in sorted(operand.weights) if name not in found}
    return {name: call for name, call in found.items() if graph.weights[name].real}
