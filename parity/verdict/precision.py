"""The rounding that an engine is allowed. Every command takes it from here."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dumps.format import Array

PRECISIONS = ("f32", "f16", "bf16", "q8", "int8")  # finest first
SUMS = "+sums"  # after a name: attention also keeps its running sums in f16, as flash attention does on a GPU
NAMES = (*PRECISIONS, *(name + SUMS for name in ("f16", "bf16", "q8")))
_ON_A_GPU = "f16"  # what a GPU rounds even f32 products to


@dataclass(frozen=True)
class Precision:
    """The rounding that an engine is allowed in what enters its products; with `stored`, in its taps too."""

    name: str = "f32"
    stored: bool = False
    least: str | None = None  # a step whose own weights call for less than `name` gets no less than this
    unrounded: frozenset[str] = frozenset()  # the taps that `stored` does not apply to
    interpreted: bool = False  # the taps are a graph's in float64, so no norm has lost digits in its sums

    @property
    def key(self) -> str:
        """Under which its floors are stored."""
        return f"{self.name}/f32" if self.least == "f32" else self.name

    def of_step(self, weight_types: Iterable[str]) -> str:
        own = coarsest([precision_for(weight_types), self.least or self.inputs])
        return min(own, self.inputs, key=PRECISIONS.index)

    @property
    def inputs(self) -> str:
        return self.name.removesuffix(SUMS)

    @property
    def f16_sums(self) -> bool:
        return self.name.endswith(SUMS)

    def finer(self) -> list["Precision"]:
        last = PRECISIONS.index(self.inputs) + self.f16_sums
        return [replace(self, name=name, least=None) for name in PRECISIONS[:last]]

    def coarser(self) -> list["Precision"]:
        """Those that allow more, as they would be asked for."""
        first = max(1, PRECISIONS.index(self.inputs) + self.stored)
        names = (name + SUMS * self.f16_sums for name in PRECISIONS[first:])
        return [replace(self, name=name, stored=True, least=None) for name in names if name in NAMES]


OF_A_GRAPH = Precision(interpreted=True)


@dataclass(frozen=True)
class Declared:
    """What an engine says of its own rounding."""

    name: str | None = None
    on_cpu: bool = False
    never_rounds_f32: bool = False  # with f32 weights it computes in f32, so it needs no allowance
    follows_weights: bool = False  # it is taken to do so too, unless a precision is asked for


def coarsest(names: Iterable[str]) -> str:
    """The finest that allows all that any of them does."""
    found = [Precision(name) for name in names]
    inputs = max((each.inputs for each in found), key=PRECISIONS.index, default="f32")
    return inputs + SUMS * any(each.f16_sums for each in found)


def in_16_bits(value: Array) -> bool:
    """Whether a tensor's values are all those of f16, or all those of bf16."""
    with np.errstate(over="ignore"):
        if np.array_equal(value, value.astype(np.float16), equal_nan=True):
            return True
        return not (np.ascontiguousarray(value, np.float32).view(np.uint32) & 0xFFFF).any()


def with_f16_sums(asked: str | None) -> bool:
    return Precision(asked or "f32").f16_sums


def precision_for(weight_types: Iterable[str]) -> str:
    """What plain ggml rounds activations to before products with weights of these types."""
    return coarsest(name if name in PRECISIONS else "q8" for name in weight_types)


def allowed(asked: str | None, engine: Declared, weights: str, frozen: bool = False) -> tuple[Precision, str]:
    """The precision to judge at, and why. `weights` is what the model's weights call for.

    Built-in engines keep float32 between products; one that needs `asked` may store its taps rounded too.
    With `frozen`, `weights` is a golden's, and caps what is declared: the file under test has no say.
    """
    declared = engine.name or "f32"
    why = "as the engine declares" if engine.name else "by default"
    if engine.never_rounds_f32 and weights == "f32":
        if asked not in (None, "f32"):
            why = f"finer than the {asked} that was asked: this engine never rounds with an f32 file"
            return Precision(), why
    elif asked:
        return _by_step(asked, weights, stored=True), "as asked"
    exact = engine.never_rounds_f32 or engine.follows_weights
    most = weights if engine.on_cpu else coarsest([weights, _ON_A_GPU + SUMS * with_f16_sums(declared)])
    if frozen and coarsest([declared, most]) != most:
        why = f"the most that the frozen weights allow; the engine declares {declared}"
        return _by_step(most, weights, exact), why
    return _by_step(declared, weights, exact), "as asked" if asked else why


def _by_step(name: str, weights: str, exact: bool = False, stored: bool = False) -> Precision:
    """Where the weights are the reason for a precision, it holds only in the steps that have such weights."""
    if name.removesuffix(SUMS) != weights or weights == "f32":
        return Precision(name, stored)
    return Precision(name, stored, "f32" if exact else "f16" if weights == "q8" else None)


def to_store(
    asked: str | None, weight_types: Iterable[str], any_device: bool = False, f16_sums: bool = False
) -> list[Precision]:
    """The precisions that stored floors must cover, for `allowed` to find its own among them later.

    With `any_device`, they cover all that an engine may declare on another processor, or on a GPU in its exact mode.
    With `f16_sums` too, they cover its default mode.
    """
    names = {"f32", *(precision_for([each]) for each in weight_types)}
    weights = coarsest(names)
    if any_device:
        last = PRECISIONS.index(coarsest([*names, _ON_A_GPU]))
        names = {"f32"} if asked else set(PRECISIONS[: last + 1])
    names |= {name + SUMS for name in names if f16_sums}
    found = [_by_step(name, weights) for name in NAMES if name in names]
    found += [_by_step(asked, weights, stored=True)] if asked else [_by_step(weights, weights, exact=True)]
    return list({each.key: each for each in found}.values())
