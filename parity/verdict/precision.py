"""The rounding that an engine is allowed. Every command takes it from here."""

from collections.abc import Iterable
from dataclasses import dataclass

PRECISIONS = ("f32", "f16", "bf16", "q8", "int8")  # finest first
SUMS = "+sums"  # after a name: attention also keeps its running sums in f16, as flash attention does on a GPU
NAMES = (*PRECISIONS, *(name + SUMS for name in ("f16", "bf16", "q8")))
_ON_A_GPU = "f16"  # what a GPU rounds even f32 products to


@dataclass(frozen=True)
class Precision:
    """The rounding that an engine is allowed in what enters its products; with `stored`, in its taps too."""

    name: str = "f32"
    stored: bool = False

    @property
    def inputs(self) -> str:
        return self.name.removesuffix(SUMS)

    @property
    def f16_sums(self) -> bool:
        return self.name.endswith(SUMS)

    def finer(self) -> list["Precision"]:
        last = PRECISIONS.index(self.inputs) + self.f16_sums
        return [Precision(name, self.stored) for name in PRECISIONS[:last]]

    def coarser(self) -> list["Precision"]:
        """Those that allow more, as they would be asked for."""
        first = max(1, PRECISIONS.index(self.inputs) + self.stored)
        names = (name + SUMS * self.f16_sums for name in PRECISIONS[first:])
        return [Precision(name, stored=True) for name in names if name in NAMES]


@dataclass(frozen=True)
class Declared:
    """What an engine says of its own rounding."""

    name: str | None = None
    on_cpu: bool = False
    never_rounds_f32: bool = False  # with f32 weights it computes in f32, so it needs no allowance


def coarsest(names: Iterable[str]) -> str:
    """The finest that allows all that any of them does."""
    found = [Precision(name) for name in names]
    inputs = max((each.inputs for each in found), key=PRECISIONS.index, default="f32")
    return inputs + SUMS * any(each.f16_sums for each in found)


def with_f16_sums(asked: str | None) -> bool:
    return Precision(asked or "f32").f16_sums


def called_for(weight_types: Iterable[str]) -> str:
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
            return (
                Precision(),
                f"finer than the {asked} that was asked: this engine never rounds with an f32 file",
            )
    elif asked:
        return Precision(asked, stored=True), "as asked"
    most = weights if engine.on_cpu else coarsest([weights, _ON_A_GPU + SUMS * with_f16_sums(declared)])
    if frozen and coarsest([declared, most]) != most:
        return Precision(most), f"the most that the frozen weights allow; the engine declares {declared}"
    return Precision(declared), "as asked" if asked else why


def to_store(
    asked: str | None, weight_types: Iterable[str], any_device: bool = False, f16_sums: bool = False
) -> list[Precision]:
    """The precisions that stored floors must cover, for `allowed` to find its own among them later.

    With `any_device`, they cover all that an engine may declare on another processor, or on a GPU in its exact mode.
    With `f16_sums` too, they cover its default mode.
    """
    names = {"f32", *(called_for([each]) for each in weight_types)}
    if any_device:
        last = PRECISIONS.index(coarsest([*names, _ON_A_GPU]))
        names = {"f32"} if asked else set(PRECISIONS[: last + 1])
    names |= {name + SUMS for name in names if f16_sums}
    found = {name: Precision(name) for name in NAMES if name in names}
    if asked:
        found[asked] = allowed(asked, Declared(), "f32")[0]
    return list(found.values())
