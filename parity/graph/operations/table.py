"""How an operation is declared: its function, whose signature gives its sources, and where its parameters lie."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from dumps.format import Array
from parity.graph.tensor import Shape, Tensor

Function = TypeVar("Function", bound=Callable[..., Array])
WORDS = 16  # of parameters in a tensor, each of four bytes


@dataclass(frozen=True)
class Result:
    """What an operation is to give."""

    shape: Shape
    dtype: type

    def wide(self, values: Array) -> Array:
        """Perhaps `values` itself, so not to be changed."""
        return values.astype(self.dtype, copy=False)

    def packed(self, values: Array) -> Array:
        return np.ascontiguousarray(values, self.dtype)

    def copy(self, values: Array) -> Array:
        return values.astype(self.dtype, order="C")

    def empty(self) -> Array:
        return np.empty(self.shape, self.dtype)

    def zeros(self) -> Array:
        return np.zeros(self.shape, self.dtype)


@dataclass(frozen=True)
class Parameter:
    words: Sequence[int]
    read: Callable[[Tensor], Any]  # gives None for what is not understood
    neutral: Any = None
    matters: Callable[[Tensor], object] = lambda tensor: True


def real(word: int, neutral: float | None = None) -> Parameter:
    return Parameter([word], lambda tensor: tensor.real(word), neutral)


def integer(word: int, neutral: int | None = None, least: int = 0) -> Parameter:
    return Parameter([word], lambda t: t.integer(word) if t.integer(word) >= least else None, neutral)


def integers(*words: int, neutral: int | None = None, least: int = 0) -> Parameter:
    """One for each axis, in ggml's order."""

    def read(tensor: Tensor) -> tuple[int, ...] | None:
        found = tuple(map(tensor.integer, words))
        return found if min(found) >= least else None

    return Parameter(words, read, (neutral,) * len(words))


def choice(word: int, names: Mapping[int, object], neutral: object = None) -> Parameter:
    return Parameter([word], lambda tensor: names.get(tensor.integer(word)), neutral)


def flag(word: int) -> Parameter:
    return choice(word, {0: False, 1: True}, neutral=False)


@dataclass(frozen=True)
class Operation:
    function: Callable[..., Array]
    needs: int  # sources
    takes: int
    parameters: Mapping[str, Parameter]
    unread: int  # a mask of the bits of its parameters that must be zero
    accepts: Callable[[Tensor], bool]


OPERATIONS: dict[str, Operation] = {}


def operation(
    *names: str,
    ignores: Sequence[int] = (),
    accepts: Callable[[Tensor], bool] = lambda tensor: True,
    **parameters: Parameter,
) -> Callable[[Function], Function]:
    """Its function takes a `Result`, the sources by slot, and the parameters by name.

    `ignores` lists the words that cannot change the function, such as a precision.
    """

    def declare(function: Function) -> Function:
        arguments = list(inspect.signature(function).parameters.values())[1:]
        sources = [each for each in arguments if each.kind is each.POSITIONAL_OR_KEYWORD]
        needs = sum(each.default is each.empty for each in sources)
        read = {*ignores, *(word for each in parameters.values() for word in each.words)}
        unread = sum(0xFFFFFFFF << 32 * word for word in range(WORDS) if word not in read)
        for name in names:
            OPERATIONS[name] = Operation(function, needs, len(sources), parameters, unread, accepts)
        return function

    return declare


def repeated(values: Array, shape: Shape) -> Array:
    """Ready to be broadcast to `shape`. ggml repeats an axis of any size that divides the other."""
    times = [1 if size == 1 else wanted // size for size, wanted in zip(values.shape, shape, strict=True)]
    return np.tile(values, times) if max(times) > 1 else values
