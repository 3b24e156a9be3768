"""A parting in words, and its id for --allow."""

import hashlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from dumps.reference.dispatched import Call
from parity.departures.attention import inside
from parity.departures.places import name_of, place_of, with_settings
from parity.departures.points import is_attention
from parity.departures.search import Parting, is_move
from parity.faults.fault import plain_exponents
from parity.graph import operations
from parity.graph.binding import Bound
from parity.graph.values import Leaf, Node, Value
from parity.verdict.result import Departure, Operation

_T = TypeVar("_T")
_MOST_SHOWN = 6
_GROWTH = 2  # on another input, an allowed departure may be this many times the size in its id
_SILENT = {
    "alpha": 1,
    "beta": 1,
    "dropout_p": 0,
    "is_causal": False,
    "transposed": False,
    "half_to_float": False,
}
_OF_SHAPES = (
    "normalized_shape",
    "output_padding",
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "keepdim",
)
_CALLED = {"addmm": "linear", "mm": "matmul", "bmm": "matmul", "safe_softmax": "softmax"}
_KINDS = {
    ("SOFT_MAX", "FLASH_ATTN", "DIAG_MASK"): ("dot_product", "softmax"),
    ("MUL_MAT", "CONV_"): ("mm", "convolution", "dot_product"),
    ("NORM", "RMS_NORM", "GROUP_NORM"): ("norm", "add"),
    ("ROPE",): ("mul",),
}


@dataclass(frozen=True)
class Worded:
    departure: Departure
    kind: str  # the same for its repeats
    name: str  # of its id
    size: float | None  # what its id pins beside the name, if its parameters do not settle it
    known: str | None  # the id that the catalogue would give it

    @property
    def id(self) -> str:
        return self.name if self.size is None else f"{self.name}={plain_exponents(f'{self.size:.2g}')}"

    def is_allowed_by(self, id: str) -> bool:
        name, _, size = id.partition("=")
        return name == self.name and (self.size is None or self.size <= _GROWTH * float(size or 0))


def worded(parting: Parting, bound: Callable[[Leaf], Bound]) -> Worded:
    computing = [each for each in parting.nodes if not is_move(each) or each is parting.blamed]
    counterpart = parting.lacking or _counterpart(parting)
    title, known, looked = *_recognised(parting, computing, counterpart), inside(parting)
    blamed = _node(parting.blamed)
    theirs = _call(counterpart) if counterpart else None
    if parting.moves is None and not looked:
        title = f"{blamed.name} gives a tap of another shape than upstream's"
    elif looked:
        title, known = looked.words, f"padding-visible={looked.zero_keys}" if looked.zero_keys else None
    elif parting.lacking:
        title = f"upstream's {_call(parting.lacking).name} is missing before {blamed.name}"
    elif not title and theirs and parting.blamed.tensor.op == "ROPE":
        title = f"{blamed.name} does not rotate as upstream does; check its mode, dims, base and positions"
    elif not title and theirs:
        more = len(parting.calls) > 1
        title = f"{blamed.name} gives something other than upstream's {theirs.name}{' and what goes with it' * more}"
    elif not title:
        title = f"{blamed.name} changes a value that was right; upstream has no such operation"
    yours = list(
        map(
            _node,
            _around(
                [each for each in parting.nodes if each in computing or isinstance(each, Node)],
                parting.blamed,
            ),
        )
    )
    upstream = list(map(_call, _around(parting.calls, counterpart)))
    node, call = parting.agreed
    yours[:0], upstream[:0] = [_node(node, False)] if node else [], [_call(call, False)] if call else []

    leaves = [leaf for each in parting.nodes for leaf in _leaves(each)]
    weights = [re.sub(r"\.\d+\.", ".", name) for leaf in leaves for name in bound(leaf).names]
    calls = [
        (each.name, {k: v for k, v in _settings(each).items() if isinstance(v, float | str)})
        for each in parting.calls
    ]
    kind = repr([[name_of(each) for each in computing], calls, looked and looked.zero_keys])
    # Only a lone operation on one value is settled by its parameters. Of anything else, the effect is pinned too.
    open_ended = len(parting.nodes) > 1 or len(parting.blamed.reads) > 1 or is_move(parting.blamed)
    role = _role(parting, bound)
    digest = hashlib.sha256(repr([kind, weights, role]).encode()).hexdigest()[:8]
    name = f"{(parting.blamed.tensor.op or 'input').lower().replace('_', '-')}-{digest}"
    beside = [] if looked else [each for each in map(_node, _beside(parting)) if each.place != blamed.place]
    departure = Departure(title, yours, upstream, blamed, theirs, beside=beside[:_MOST_SHOWN])
    return Worded(departure, kind, name, min(parting.size, 1e9) if open_ended else None, known)


def _beside(parting: Parting) -> list[Value]:
    """Nodes of the blamed one's kind that it does not lead to, such as the queries' RoPE beside the keys'."""
    after = {parting.blamed}
    for each in parting.nodes:
        after |= set() if after.isdisjoint(each.reads) else {each}
    alike = (each for each in parting.nodes if each.tensor.op == parting.blamed.tensor.op)
    return [each for each in alike if each not in after and not is_move(each)]


def _around(operations: list[_T], one: _T | None) -> list[_T]:
    start = max(0, operations.index(one) - _MOST_SHOWN // 2) if one in operations else 0
    return operations[start : start + _MOST_SHOWN]


def _role(parting: Parting, bound: Callable[[Leaf], Bound]) -> list[str]:
    """The weight that was last read before it, which tells one place in a block from another."""
    waiting, seen = [parting.nodes[-1]], set[Value]()
    while waiting and len(seen) < 64:
        waiting.sort(key=lambda value: value.number)
        seen.add(value := waiting.pop())
        if isinstance(value, Leaf) and (names := bound(value).names):
            return [re.sub(r"\.\d+\.", ".", each) for each in names]
        waiting += [each for each in value.reads if each not in seen]
    return []


def _leaves(value: Value) -> list[Leaf]:
    """Those that it reads, also through views."""
    found = []
    for source in value.reads:
        while not isinstance(source, Leaf | Node) and len(source.reads) == 1:
            source = source.reads[0]
        found += [source] if isinstance(source, Leaf) else []
    return found


def _counterpart(parting: Parting) -> Call | None:
    """The first of upstream's calls that is of its kind, or else of its size."""
    kinds = next((names for start, names in _KINDS.items() if parting.blamed.tensor.op.startswith(start)), ())
    fitting = [each for each in parting.calls if any(name in each.name for name in kinds)]
    of_its_size = [each for each in parting.calls if each.value.size == math.prod(parting.blamed.shape)]
    if parting.blamed.tensor.op == "ROPE":  # the queries may have more heads than the keys
        fitting = [each for each in fitting if each in of_its_size] or fitting
    fitting += of_its_size
    return next(iter(fitting or parting.calls), None)


def _recognised(
    parting: Parting, computing: list[Value], counterpart: Call | None
) -> tuple[str | None, str | None]:
    """Its words and the catalogue's id, for what nearly every runtime has."""
    tensor, settings = parting.blamed.tensor, [each.settings for each in parting.calls]
    if len(computing) == 1 and tensor.op == "GELU" and settings == [{"approximate": "none"}]:
        return "GELU is the tanh form; upstream's is exact", "gelu-table"
    if len(computing) == 1 and tensor.op in ("NORM", "RMS_NORM") and counterpart:
        own, sums = (
            operations.parameters(tensor).get("eps", 0.0),
            [each.name for each in parting.calls][:3] == ["pow", "mean", "add"],
        )
        theirs = settings[2].get("other") if sums and tensor.op == "RMS_NORM" else None
        theirs = (
            settings[0].get("eps")
            if counterpart.name == {"NORM": "native_layer_norm"}.get(tensor.op, "fused_rms_norm")
            else theirs
        )
        if (
            isinstance(theirs, float)
            and isinstance(own, float)
            and not math.isclose(own, theirs, rel_tol=1e-6)
        ):
            own_text, its_text = (plain_exponents(f"{each:.7g}") for each in (own, theirs))
            return f"a norm's epsilon is {own_text}; upstream's is {its_text}", f"norm-epsilon={own_text}"
    return None, None


def _shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _shape(shape[1:]) if shape[1:] and shape[0] == 1 else shape


def _node(value: Value, differs: bool = True) -> Operation:
    return Operation(name_of(value), _shape(value.shape), *place_of(value), differs)


def _settings(call: Call) -> dict[str, Any]:
    return {
        key: value
        for key, value in call.settings.items()
        if key not in _OF_SHAPES and _SILENT.get(key, ...) != value
    }


def _call(call: Call, differs: bool = True) -> Operation:
    name = (
        "scaled_dot_product_attention"
        if is_attention(call)
        else _CALLED.get(call.name, call.name.removeprefix("native_"))
    )
    within = call.function and f"in {call.function}"
    return Operation(
        with_settings(name, _settings(call)), _shape(call.value.shape), call.place, within, differs
    )
