"""What a converter declares, and the plan that it makes of a checkpoint.

A plan lists tensors and settings, and knows no file: a format chooses their types and writes them.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from convert.checkpoint import Checkpoint
from convert.checkpoint.containers import Array
from convert.errors import ConvertError

# Which types a tensor may be stored in: any; f32 or f16; f32 alone.
Kind = Literal["matrix", "conv", "f32"]
# The Python type fixes the GGUF type: int is u32, float is f32, and a list of int is an array of i32.
Value = bool | int | float | str | Sequence[int] | Sequence[float] | Sequence[str]

CHUNK_VALUES = 1 << 18  # tensors are handled in pieces that stay in the processor's cache


# Tables from a formula, which another converter or processor may round otherwise.
COMPUTED = ("frontend.mel_filterbank", "frontend.window")


def encoder_reads(name: str) -> bool:
    """Whether a tensor lies on the way to the output that `parity` judges. Plans name the rest dec.*"""
    return not name.startswith("dec.")


def row_chunks(array: Array) -> Iterator[Array]:
    """The array as consecutive [rows, last axis] pieces."""
    rows = array.reshape(-1, array.shape[-1])
    step = max(1, CHUNK_VALUES // rows.shape[1])
    return (rows[start : start + step] for start in range(0, len(rows), step))


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    sources: tuple[str, ...]  # checkpoint tensors, joined along the first axis; none if `given`
    shape: tuple[int, ...]  # PyTorch order
    kind: Kind
    encoder: bool
    given: Array | None = field(default=None, compare=False, repr=False)  # values from elsewhere
    computed: bool = False  # `given` comes from a formula, so other converters may round it otherwise
    optional: bool = False
    # From a source and a type to the bytes that were chosen for it, if any.
    calibrated: Callable[[str, str], Array | None] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Naming:
    """One published way to name a model's tensors, known by the `modules` that it has under `root`."""

    name: str
    root: str
    modules: tuple[str, ...]
    embedding: str = ""
    head: str = ""  # tied to `embedding`

    def prefix_in(self, names: Sequence[str]) -> str | None:
        """What stands in place of `root` in these names, if they follow this naming."""
        prefixes = [
            {name[:at] for name in names if (at := f".{name}".find(f".{module}.")) >= 0}
            for module in self.modules
        ]
        return min(set.intersection(*prefixes), key=lambda prefix: (len(prefix), prefix), default=None)


@dataclass
class Plan:
    """Everything that goes into one file. An architecture fills it in through the methods below."""

    arch: str
    checkpoint: Checkpoint
    naming: Naming
    tensors: list[PlannedTensor] = field(default_factory=list)
    metadata: dict[str, Value] = field(default_factory=dict)  # must agree with the checkpoint
    labels: dict[str, Value] = field(default_factory=dict)  # descriptive: another converter may differ
    implied: dict[str, Value] = field(default_factory=dict)  # not written; a file that has one must agree
    closed: tuple[str, ...] = ()  # prefixes under which any other key would change what a runtime computes
    optional: set[str] = field(default_factory=set)  # metadata keys that another converter may leave out
    unordered: set[str] = field(default_factory=set)  # keys of lists whose order means nothing
    synonyms: list[set[str]] = field(default_factory=list)  # spellings of one token
    dropped: set[str] = field(default_factory=set)

    def put(self, prefix: str, **values: Value) -> None:
        self.metadata.update({f"{prefix}.{key}": value for key, value in values.items()})

    def add(self, name: str, source: str | Sequence[str], shape: tuple[int, ...], kind: Kind) -> None:
        sources = (source,) if isinstance(source, str) else tuple(source)
        expected = (shape[0] // len(sources), *shape[1:])
        for part in sources:
            found = self.checkpoint.lazy(part)
            if found.shape != expected:
                raise ConvertError(
                    f"{self.checkpoint.label}: {part} has shape {list(found.shape)}, but the rest of the model "
                    f"needs {list(expected)}. Use weights and a config that belong together."
                )
            if "float" not in found.dtype:
                raise ConvertError(
                    f"{self.checkpoint.label}: {part} holds {found.dtype}, as in a quantized model. "
                    "Pass the floating-point checkpoint."
                )
        self.tensors.append(PlannedTensor(name, sources, shape, kind, encoder_reads(name)))

    def module(self, name: str, source: str | Sequence[str], *shape: int, bias: bool = True) -> None:
        """A norm, a linear layer or a convolution, by the rank of its weight."""
        sources = [source] if isinstance(source, str) else source
        kind: Kind = "f32" if len(shape) == 1 else "matrix" if len(shape) == 2 else "conv"
        self.add(f"{name}.weight", [f"{part}.weight" for part in sources], shape, kind)
        if bias:
            self.add(f"{name}.bias", [f"{part}.bias" for part in sources], shape[:1], "f32")

    def give(self, name: str, values: Array, *, optional: bool = False) -> None:
        given, computed = values.astype(np.float32), name in COMPUTED
        self.tensors.append(PlannedTensor(name, (), given.shape, "f32", True, given, computed, optional))

    def drop(self, pattern: str) -> None:
        """Leave out, on purpose, the checkpoint's tensors whose names start with this expression."""
        self.dropped.update(name for name in self.checkpoint.names if re.match(pattern, name))

    def shape(self, name: str, rank: int) -> tuple[int, ...]:
        shape = self.checkpoint.shape(name)
        if len(shape) != rank or 0 in shape:
            raise ConvertError(
                f"{self.checkpoint.label}: {name} has shape {list(shape)}, but needs {rank} non-empty axes. "
                "Pass an unmodified floating-point checkpoint."
            )
        return shape

    def depth(self, prefix: str) -> int:
        """How many numbered blocks follow `prefix`."""
        pattern = re.compile(re.escape(prefix) + r"\.([0-9]{1,6})\.")
        return max((int(m[1]) + 1 for name in self.checkpoint.names if (m := pattern.match(name))), default=0)

    def parts(self, tensor: PlannedTensor) -> Iterator[tuple[str, Array]]:
        """The tensor's values as (source name, array), in order along the first axis."""
        if tensor.given is not None:
            yield tensor.name, tensor.given
        for source in tensor.sources:
            yield source, self.checkpoint.tensor(source)


@dataclass(frozen=True)
class Converter:
    gguf_name: str  # general.architecture
    published: str  # hub id of the default model
    namings: tuple[Naming, ...]
    model: Callable[[Plan], None]  # adds the tensors and their sizes
    tokenizer: Callable[[Plan], None]  # adds the vocabulary; apart, since it is slow to read
    seed: Callable[[Path, bool], None]  # writes a seeded checkpoint, small or of full size, into a folder
    seed_packages: tuple[str, ...] = ("transformers",)
    format: str = "transcribe-cpp"  # what is written when none is asked for
