"""What a catalogue entry is, and a hypothesis made from one."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from dumps.format import Array
from dumps.reference.ops import (
    Activation,
    Attention,
    Conv,
    Edit,
    Linear,
    Op,
    Place,
    Proceed,
    Residual,
    Result,
    Weighted,
)
from parity.verdict.limits import slice_errors

_WRONG, _FAR_OVER = 1e-3, 8  # a row's error, beside the worst one's and beside the first one's
_ACTIVATIONS = {"gelu": "GELU", "gelu_tanh": "GELU", "gelu_quick": "GELU", "relu": "ReLU", "silu": "SiLU"}
_ACTIVATIONS |= {"soft_cap": "the soft cap"}
_KINDS = {Conv: "the convolution", Linear: "the product", Residual: "the residual connection"}
Change = Callable[[Any, Any, Proceed], Any]  # the operation, the fault's value, how to compute a changed one


@dataclass(frozen=True)
class Clues:
    """What a fault may look at to propose its value."""

    actual: Array
    expected: Array
    probe: Callable[[Change], Array]  # the step's result with this change in place of the fault's own
    output: Callable[[Any], Array]  # the same with the fault itself, at this value
    ops: Sequence[Op]  # of the step

    def row_errors(self, output: Array) -> Array:
        return slice_errors(self.actual, output)[1]

    @property
    def first_wrong_row(self) -> int:
        errors = self.row_errors(self.expected)
        return int(np.argmax(errors > max(_WRONG * errors.max(), _FAR_OVER * errors[0])))

    def nearest(self, values: Sequence[Any]) -> Any:
        return min(values, key=lambda value: float(np.square(self.actual - self.output(value)).sum()))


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
    common: bool = False  # shipping runtimes have it, so it is tried first
    subtle: bool = False  # its error is usually small, so it is tried first on a small one
    deep: bool = False  # --deep seeks it under the rounding noise
    rounds: bool = False  # two honest runs of it differ by far more than float32's floor
    reshapes: bool = False
    inner: bool = False  # a fault of a step's result that is sought inside a span too, not only at its end
    provable: bool = True  # random faults can be planted, and never replayed
    sought: bool = True  # else it only names one result of a measurement
    forms: Callable[[Any, Any], Iterator[tuple["Fault", Any]]] | None = (
        None  # of a measured one: plainer names
    )

    @property
    def id(self) -> str:
        return slug(self.name)

    def usual(self, op: Op) -> list[Any]:
        values = self.values(op) if callable(self.values) else self.values
        return [value for value in values if not self.neutral or value != self.neutral(op)]

    def places(self, ops: Mapping[Place, Op]) -> Iterator["Hypothesis"]:
        """Where in a span it may have struck, widest first. Each hypothesis is still without a value."""
        found = {place: op for place, op in ops.items() if isinstance(op, self.on) and self.when(op)}
        if self.on is Result:
            last = list(ops)[-1][0]
            inside = [place for place in reversed(found) if self.inner or place[0] == last]
            yield from (Hypothesis(self, found[at], tap=at[0], in_span=at[0] != last) for at in inside)
            return
        roles: dict[str, dict[str, Op]] = {}
        for place, op in found.items():
            roles.setdefault(role_of(place, op), {})[place[0]] = op
        if found and self.scope != "one":
            yield Hypothesis(self, next(iter(found.values())))
        # A decoder's block attends twice, and a port writes each of the two apart.
        apart = self.scope == "any" or (
            self.on is Attention and any(op.context.traced for op in found.values())
        )
        if self.scope == "one" or (apart and len(roles) > 1):
            yield from (
                Hypothesis(self, next(iter(steps.values())), role=role) for role, steps in roles.items()
            )
        for role, steps in roles.items() if self.scope != "all" else ():
            for tap, op in steps.items() if len(steps) > 1 else ():
                yield Hypothesis(self, op, role=role, tap=tap, in_span=True)


def slug(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text.lower())


def role_of(place: Place, op: Op) -> str:
    """An operation's name within its block, as an id spells it."""
    return name_of(op) if _has_a_module(op) else f"{place[1].__name__.lower()} {place[2] + 1}"


def kind_of(op: Op) -> str:
    if isinstance(op, Activation):
        return _ACTIVATIONS.get(op.name, op.name)
    return _KINDS.get(type(op), f"the {type(op).__name__.lower()}")


def name_of(op: Op) -> str:
    """As a porter knows it: by its module, or else by its kind and the module before it."""
    if _has_a_module(op):
        return op.in_stack[2] if op.in_stack else op.name
    before = next(filter(_has_a_module, reversed(op.context.earlier)), None)
    return f"{kind_of(op)} after {name_of(before)}" if before else kind_of(op)


def _has_a_module(op: Op) -> bool:
    return bool(op.name) and not isinstance(op, Activation)


def edit_of(fault: Fault, value: Any, role: str = "", tap: str = "") -> Edit:
    """The fault in every operation that it fits, or only in those of this role or of the step to this tap."""

    def where(op: Op, place: Place) -> bool:
        return tap in ("", place[0]) and role in ("", slug(role_of(place, op))) and fault.when(op)

    def apply(op: Op, run: Proceed) -> Any:
        # Another fault may have taken away what this one changes, such as a bias.
        return (
            fault.change(op, value, run)
            if not isinstance(op, Weighted | Attention) or fault.when(op)
            else run(op)
        )

    return Edit(fault.on, apply, reshapes=fault.reshapes, where=where)


@dataclass(frozen=True, eq=False)
class Hypothesis:
    fault: Fault
    op: Op = field(repr=False)  # one of the operations that it strikes
    value: Any = None
    role: str = ""
    tap: str = ""
    in_span: bool = False  # it strikes one step of several, so its sentence says which

    @property
    def where(self) -> tuple[str, str]:
        return self.role, self.tap

    @property
    def key(self) -> tuple[Any, ...]:
        return self.fault.name, self.value, *self.where

    @property
    def plainest(self) -> "Hypothesis":
        forms = self.fault.forms(self.op, self.value) if self.fault.forms else ()
        return next((replace(self, fault=fault, value=value) for fault, value in forms), self)

    @property
    def edit(self) -> Edit:
        return edit_of(self.fault, self.value, slug(self.role), self.tap)

    def __str__(self) -> str:
        says, name = self.fault.says, name_of(self.op) if self.role else ""
        at = " of ".join(filter(None, (name, self.tap * self.in_span)))
        if isinstance(says, str):
            text = says.format(v=self.value, op=self.op, at=at or kind_of(self.op))
        else:
            text = says(self.op, self.value)
        if at and (callable(says) or "{at}" not in says):
            text += f", in {at}" if self.fault.scope == "one" else f", in {at} only"
        return plain_exponents(text)


def plain_exponents(text: str) -> str:
    return re.sub(r"(?<=\de)\+?(-?)0(?=\d)", r"\1", text)
