"""Where to plant a fault in a traced model. Nobody chose the fault for that model, so it may change nothing there."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from dumps.reference.ops import Op, Place
from parity.causes.step import Memo, Step
from parity.faults.fault import Fault, Hypothesis
from parity.replay.replay import Replay
from parity.verdict.limits import TENSOR_FACTOR, limit_of

Item = TypeVar("Item")

_CLEARLY = 3  # limits
_LAYERS_TRIED, _PLACES_TRIED = 5, 3


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Up to `count` items, evenly from the first to the last."""
    picks = np.linspace(0, len(items) - 1, count).round().astype(int) if count > 1 else [len(items) // 2]
    return [items[index] for index in sorted(set(picks))] if items else []


class Places:
    def __init__(self, honest: Replay, steps: Mapping[str, Mapping[Place, Op]], memo: Memo) -> None:
        self._honest, self._steps, self._memo = honest, steps, memo
        self.left_out: list[str] = []  # faults that fit the model, and change less than rounding does

    def of(self, fault: Fault, count: int) -> list[Hypothesis]:
        """Up to `count` places where it shows clearly, or else the one where it shows best."""
        layers = [layer for layer, ops in self._steps.items() if any(fault.places(ops))]
        sizes: dict[Hypothesis, float] = {}
        clear: list[Hypothesis] = []
        for layer in dict.fromkeys([*spread(layers, count), *spread(layers, _LAYERS_TRIED)]):
            for hypothesis in self._in_layer(fault, layer) if len(clear) < count else ():
                sizes[hypothesis] = self._size(hypothesis)
                if sizes[hypothesis] > _CLEARLY:
                    clear.append(hypothesis)
                    break
        best = [each for each in sorted(sizes, key=sizes.__getitem__)[-1:] if sizes[each] > 1 / TENSOR_FACTOR]
        self.left_out += [fault.name] if sizes and not best else []
        return clear or best

    def _in_layer(self, fault: Fault, layer: str) -> Iterator[Hypothesis]:
        blanks = list(fault.places(self._steps[layer]))[:: -1 if fault.scope == "one" else 1]
        for blank in blanks[:_PLACES_TRIED]:
            yield from (
                replace(blank, value=each, tap=layer) for each in fault.usual(blank.op)[:_PLACES_TRIED]
            )

    def _size(self, hypothesis: Hypothesis) -> float:
        """Of its effect in float64, as a multiple of the step's limit; 0 if the model cannot run with it."""
        step = Step(self._honest, hypothesis.tap, self._memo)
        try:
            faulty = step.output([hypothesis])
        except (RuntimeError, LookupError, ValueError):
            return 0.0
        if faulty.shape != step.expected.shape:
            return math.inf if faulty.size else 0.0
        return step.floor.measure(faulty, step.expected).share_of(limit_of(step.floor))
