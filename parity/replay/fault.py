"""What a catalogue entry is, and a hypothesis made from one."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dumps.format import Array
from dumps.reference.ops import Edit, Op, Place, Proceed

Change = Callable[[Any, Any, Proceed], Any]  # the operation, the fault's value, how to compute a changed one

_MOST_SINGLE_PLACES = 16


@dataclass(frozen=True)
class Clues:
    """What a fault may look at to propose its value."""

    actual: Array
    expected: Array
    probe: Callable[[Change], Array]  # the step's result with this change in place of the fault's own


@dataclass(frozen=True, eq=False)
class Fault:
    name: str
    on: type[Op]
    says: str | Callable[[Any, Any], str]  # `{v}` is the value, `{op}` the operation, `{at}` its name
    change: Change
    when: Callable[[Any], bool] = lambda op: True
    values: Sequence[Any] | Callable[[Any], Sequence[Any]] = (None,)  # usual ones; selftest plants the first
    guess: Callable[[Any, Clues], Sequence[Any]] | None = None  # values read from the error
    neutral: Callable[[Any], float] | None = None  # for a value that is fitted: the one that changes nothing
    scope: Literal["all", "one", "any"] = "all"  # how many of a step's operations it strikes at once
    subtle: bool = False  # its error is usually small, so it is tried first on a small one
    rounds: bool = False  # two honest runs of it differ by far more than float32's floor
    reshapes: bool = False
    provable: bool = True  # random faults can be planted, and never replayed

    def usual(self, op: Op) -> list[Any]:
        values = self.values(op) if callable(self.values) else self.values
        return [value for value in values if not self.neutral or value != self.neutral(op)]

    def groups(self, seen: Mapping[Place, Op]) -> Iterator[tuple[str, dict[Place, Op]]]:
        """The sets of operations that this fault may have struck, widest first, each with a label."""
        found = {place: op for place, op in seen.items() if isinstance(op, self.on) and self.when(op)}
        if found and (self.scope != "one" or len(found) == 1):
            yield "", found
        if self.scope == "all" or len(found) <= 1:
            return
        roles: dict[str, dict[Place, Op]] = {}
        for place, op in found.items():
            roles.setdefault(_role(place, op), {})[place] = op
        yield from (role for role in roles.items() if self.scope == "one" or len(roles) > 1)
        if len(roles) < len(found) <= _MOST_SINGLE_PLACES:
            for role, members in roles.items():
                for place, op in members.items() if len(members) > 1 else ():
                    yield f"{role} of {place[0]}", {place: op}


def _role(place: Place, op: Op) -> str:
    """An operation's name within its block."""
    return op.in_stack[2] if op.in_stack else op.name or f"{place[1].__name__.lower()} {place[2] + 1}"


@dataclass(frozen=True, eq=False)
class Hypothesis:
    fault: Fault
    value: Any
    label: str
    places: Mapping[Place, Op]

    @property
    def op(self) -> Op:
        return next(iter(self.places.values()))

    @property
    def key(self) -> tuple[Any, ...]:
        return self.fault.name, self.value, self.label

    @property
    def edit(self) -> Edit:
        fault = self.fault
        return Edit(
            fault.on, lambda op, run: fault.change(op, self.value, run), set(self.places), fault.reshapes
        )

    def __str__(self) -> str:
        says, at = self.fault.says, self.label or _role(next(iter(self.places)), self.op)
        text = says(self.op, self.value) if callable(says) else says.format(v=self.value, op=self.op, at=at)
        if self.label and (callable(says) or "{at}" not in says):
            text += f", in {self.label} only"
        return plain_exponents(text)


def plain_exponents(text: str) -> str:
    return re.sub(r"(?<=\de)\+?(-?)0(?=\d)", r"\1", text)
