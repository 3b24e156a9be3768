"""What one pass computed from what: every tensor's call, shape and sources, and none of its values."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dumps.masks import blanked, mask_of
from dumps.reference.parameters import Parameters, storage_of
from dumps.traced import nested
from dumps.traced.subject import Subject
from dumps.traced.watch import INPUT, RETURN, ROOT, Call, Key, Scope, Watch

WEIGHT = "<weight>"  # the module's own tensor
FOREIGN = "<foreign>"  # one that no call of torch was seen to make
_SHAPED_BY_VALUES = ("nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount")
_INTO_THE_FIRST = (
    "index_add",
    "index_put",
    "index_copy",
    "setitem",
    "scatter",
    "scatter_add",
    "masked_scatter",
)
_MASK_SIZED = 1e30


class Value:
    """One tensor, or a call that gives none."""

    def __init__(self, number: int, key: Key, leaf: int, parents: list["Value"]) -> None:
        self.number, self.key, self.leaf, self.parents = number, key, leaf, parents
        self.users: list[Value] = []
        self.shape: tuple[int, ...] = ()
        self.strides: tuple[int, ...] = ()
        self.dtype = torch.bool
        self.dynamic: bool = any(parent.dynamic for parent in parents)  # it depends on the input
        self.weights: frozenset[str] = frozenset[str]().union(
            *(each.weights for each in parents if not self.dynamic)
        )
        self.ancestors = 1 << number  # a bit for each, and for itself
        self.scalar: float | None = None  # of a constant that is one number
        self.measurable = False  # it has values, and none is infinite or stands for infinity
        self.escapes = False  # its values decide what Python does next
        self.in_place = False
        self.chosen = False  # integers that floats of the model's own have decided
        self.ragged = False  # such integers have decided its shape
        self.time_last: bool | None = None  # whether its frames lie along its last axis, where a layer tells
        # The call that made it, with a Value for each tensor.
        self.func: Any = None
        self.args: tuple[Any, ...] = ()
        self.kwargs: Mapping[str, Any] = {}
        for parent in parents:
            parent.users.append(self)
            self.ancestors |= parent.ancestors

    @property
    def name(self) -> str:
        return self.key[1]

    @property
    def real(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_matrix(self) -> bool:
        return self.real and sum(size > 1 for size in self.shape) > 1

    @property
    def operands(self) -> list["Value"]:
        return nested.found((self.args, self.kwargs), Value)

    @property
    def source(self) -> "Value":
        """The same tensor, before modules returned it."""
        return self.parents[0].source if self.name == RETURN and len(self.parents) == 1 else self

    @property
    def readers(self) -> list["Value"]:
        """The calls that take it, in whichever module."""
        return [each for user in self.users for each in (user.readers if user.name == RETURN else [user])]

    def bound(self, *names: str) -> dict[str, Any]:
        return dict.fromkeys(names) | dict(zip(names, self.args, strict=False)) | dict(self.kwargs)

    def descends_from(self, other: "Value") -> bool:
        return bool(self.ancestors >> other.number & 1)


@dataclass(eq=False)
class Visit:
    """One call of a module."""

    scope: Scope
    parent: "Visit | None"
    arguments: list[Value]
    first: int  # the values that were made during it
    last: int = 0
    children: list["Visit"] = field(default_factory=list)
    results: dict[nested.Path, Value] = field(default_factory=dict)
    returned: Any = None  # with a Value for each tensor

    def holds(self, value: Value) -> bool:
        return self.first <= value.number < self.last

    def inside(self) -> Iterator["Visit"]:
        for child in self.children:
            yield child
            yield from child.inside()

    def chain(self) -> Iterator["Visit"]:
        yield self
        yield from self.parent.chain() if self.parent else ()


class Graph(Watch):
    """Run it once, and it holds the graph."""

    def __init__(self, subject: Subject, copies: Parameters) -> None:
        super().__init__(subject, copies)
        self.values: list[Value] = []
        self.inputs: dict[str, Value] = {}
        self.visits = {ROOT: Visit(ROOT, None, [], 0)}
        self.weights: dict[str, Value] = {}
        # Each type of few bits, and the first module to cast to it.
        self.narrowed: dict[torch.dtype, str] = {}
        self.finite: set[str] = set()  # the model's results that have values, each a number or a mask value
        self.sums: dict[Scope, list[float]] = {}  # of what each module returned
        self._known: Any = WeakIdKeyDictionary()
        self._writers: dict[int, Value] = {}  # by storage

    def called(self, call: Call) -> Any:
        operands = [self._value_of(tensor) for tensor in call.given]
        parents = operands + self._later_writes(call.tensors, operands)
        result, path = call(), call.key[0][0]
        for tensor, value in zip(call.tensors, operands, strict=True):
            self._known.setdefault(tensor, value)
        if narrow := call.narrows or (torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")):
            self.narrowed.setdefault(narrow, path)
        written = nested.found((call.args[: call.in_place], call.kwargs.get("out")), Tensor)
        made = written or nested.found(result, Tensor)
        if not written and len(made) == 1 and any(made[0] is each for each in call.tensors[:1]):
            return result  # a cast, say, that had nothing to do
        values = [self._add(call.key, leaf, parents, tensor) for leaf, tensor in enumerate(made)]
        values = values or [self._add(call.key, 0, parents, None)]
        self._writers |= {storage_of(tensor): value for tensor, value in zip(written, values, strict=False)}
        queue = iter(operands)
        args, kwargs = nested.mapped((call.args, call.kwargs), Tensor, lambda _: next(queue))
        for value in values:
            value.func, value.args, value.kwargs = call.func, args, kwargs
            value.escapes, value.in_place = not made or _shaped_by_values(value), call.in_place
            _trace_choices(value)
            value.time_last = _time_last(value)
        return result

    def entered(self, scope: Scope, arguments: Any, forward: Callable[[], Any]) -> Any:
        values = [self._value_of(tensor) for tensor in nested.found(arguments, Tensor)]
        parent = self.visits[self.scopes[-2]]
        parent.children.append(visit := Visit(scope, parent, values, len(self.values)))
        self.visits[scope] = visit
        return forward()

    def passed(self, key: Key, value: Any) -> Any:
        made: list[Value] = []

        def marked(tensor: Tensor) -> Tensor:
            parents = [] if key[1] == INPUT else [self._value_of(tensor)]
            parents += self._later_writes([tensor], parents) if parents else []
            alias = self._real(tensor).detach()  # the tensor may also reach its readers by another way
            made.append(new := self._add(key, len(made), parents, alias))
            for own in parents[:1]:
                new.chosen, new.ragged, new.time_last = own.chosen, own.ragged, own.time_last
            return alias

        value = nested.mapped(value, Tensor, marked)
        paths = [path for path, leaf in nested.leaves(value) if isinstance(leaf, Tensor)]
        visit, queue = self.visits[key[0]], iter(made)
        if key[1] == INPUT:
            self.inputs = {path[0]: each for path, each in zip(paths, made, strict=True)}
            visit.arguments = made
        else:
            visit.results, visit.last = dict(zip(paths, made, strict=True)), len(self.values)
            visit.returned = nested.mapped(value, Tensor, lambda _: next(queue))
            self._measure(key[0], value)
        return value

    def _measure(self, scope: Scope, returned: Any) -> None:
        self.sums[scope] = sums_of(returned)
        for name, result in returned.items() if scope == ROOT else ():
            if result.numel() and np.isfinite(blanked(result.numpy(), mask_of(result.numpy()))).all():
                self.finite.add(name)

    def _add(self, key: Key, leaf: int, parents: list[Value], tensor: Tensor | None) -> Value:
        self.values.append(value := Value(len(self.values), key, leaf, parents))
        value.dynamic |= key[1] == INPUT
        if tensor is not None:
            self._known[tensor] = value
            value.shape, value.dtype = tuple(tensor.shape), self.copies.type_for(tensor.dtype)
            if tensor.layout is torch.strided:
                value.strides = tensor.stride()
            if tensor.is_meta:
                value.measurable = value.real
                return value
            if value.real and value.strides and tensor.numel() and key[1] != WEIGHT:
                value.measurable = all(abs(float(end)) < _MASK_SIZED for end in tensor.aminmax())
            if value.real and tensor.numel() == 1:
                value.measurable = abs(float(tensor)) < _MASK_SIZED
                value.scalar = None if value.dynamic else float(tensor)
        return value

    def _value_of(self, tensor: Tensor) -> Value:
        name, scope = self.copies.name_of(tensor), self.scopes[-1]
        if name and name not in self.weights:
            value = self.weights[name] = self._add((ROOT, WEIGHT, len(self.weights)), 0, [], tensor)
            value.weights = frozenset([name])
        if name:
            return self.weights[name]
        if tensor not in self._known:
            # It may come from NumPy or from compiled code, and so from anything that the module has at hand.
            visit = self.visits.get(scope) or self.visits[self.scopes[-2]]
            at_hand = [*visit.arguments, *self.values[visit.first :]]
            self._add((visit.scope, FOREIGN, len(self.values)), 0, [v for v in at_hand if v.dynamic], tensor)
        return self._known[tensor]  # type: ignore[no-any-return]

    def _later_writes(self, tensors: list[Tensor], values: list[Value]) -> list[Value]:
        """Calls that changed one of these through another view of it."""
        writers = (self._writers.get(storage_of(tensor)) for tensor in tensors)
        return [
            each for each, value in zip(writers, values, strict=True) if each and each.number > value.number
        ]


def _shaped_by_values(value: Value) -> bool:
    by_mask = value.name == "getitem" and any(each.dtype is torch.bool for each in value.operands[1:])
    return by_mask or value.name in _SHAPED_BY_VALUES or (value.name == "where" and len(value.args) == 1)


def _trace_choices(value: Value) -> None:
    parents = value.parents
    computed = any(each.real and each.dynamic and each.source.name != INPUT for each in parents)
    value.chosen = not value.real and (computed or any(each.chosen for each in parents))
    if value.name in _INTO_THE_FIRST:
        parents = parents[:1]
    value.ragged = any(each.ragged or (each.chosen and _shaped_by_values(value)) for each in parents)


def _time_last(value: Value) -> bool | None:
    if value.name in ("conv1d", "conv_transpose1d", "linear"):
        return value.name != "linear"
    for parent in (each for each in value.parents if each.time_last is not None):
        if value.name in ("transpose", "permute", "mT", "T", "t"):
            return not parent.time_last if value.shape[-2:] == parent.shape[:-3:-1] else None
        if (
            value.shape[-2:-1] == parent.shape[-2:-1]
            if parent.time_last
            else value.shape[-1:] == parent.shape[-1:]
        ):
            return parent.time_last
    return None


def sums_of(result: Any) -> list[float]:
    """Enough to tell two results apart."""
    tensors = (each for each in nested.found(result, Tensor) if each.layout is torch.strided)
    flat = ((each + 0).abs().double().flatten().nan_to_num(0, 0, 0).clamp(max=1e9) for each in tensors)
    return [float(each @ torch.linspace(1, 2, len(each), dtype=torch.float64)) for each in flat]
