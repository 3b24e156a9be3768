"""One pass through an encoder: its taps, and the places where a mistake can be made."""

import functools
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Mistake:
    """`changes` is keyed by the names that the port gives to `let`, and by those of its `changeable` methods."""

    changes: dict
    at: str | None = None  # the tap of the only step that has it


def changeable(method):
    """A mistake replaces the method with `change(run, honest, *arguments)`."""

    @functools.wraps(method)
    def call(run, *arguments):
        function = functools.partial(method, run)
        for change in run.changes(method.__name__):
            function = functools.partial(change, run, function)
        return function(*arguments)

    return call


class Run:
    def __init__(self, model, arithmetic, mistakes, skip):
        self.model, self.math, self._mistakes, self._skip = model, arithmetic, mistakes, skip
        self.taps, self.tap, self.changed = {}, None, set()

    def changes(self, name):
        found = [m.changes[name] for m in self._mistakes if name in m.changes and m.at in (None, self.tap)]
        self.changed |= {name} if found else set()
        return found

    def let(self, name, value):
        """The value, unless a mistake gives another, or a function of it."""
        for change in self.changes(name):
            value = change(value) if callable(change) else change
        return value

    def step(self, tap, function, x):
        self.tap = tap
        y = x if tap == self._skip else self.let("output", self.compute(function, x))
        assert y.dtype == np.float32, tap
        self.taps[tap] = np.ascontiguousarray(self.math.store(y))
        return self.taps[tap]

    @changeable
    def compute(self, function, x):
        return function(x)

    @changeable
    def weight(self, name):
        return self.model.weight(name)
