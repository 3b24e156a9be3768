"""What an architecture's file declares: its taps, and where upstream's code computes each of them.

Nothing here imports torch, so that tap tables stay cheap to read.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dumps.errors import DumpError
from dumps.format import Array
from dumps.front_end import FrontEndSpec
from dumps.taps import TapTable

if TYPE_CHECKING:
    from torch import Tensor, nn

    from convert.checkpoint import Checkpoint


Options = Mapping[str, Any]  # the value chosen for each option of an architecture


@dataclass(frozen=True)
class Option:
    """A choice that both sides must make alike. It is a flag of `parity run`, and a fault that is looked for."""

    name: str
    values: tuple[Any, ...]  # the default first
    help: str
    subject: str  # as in "the language prefix is zh"
    spelled: Mapping[Any, str] = field(default_factory=dict)  # for values that do not read well as they are


@dataclass(frozen=True)
class AudioInput:
    """Samples: 16 kHz, mono, float32."""

    boundaries: tuple[int, ...]  # lengths at which the count of frames, rows, chunks or windows changes
    shortest: int = 1
    window: int | None = None  # longer input is run in pieces of this length
    # If a model may have another window: that, from its tensors, which have a `shape`.
    window_of: Callable[[Mapping[str, Any]], int] | None = None


@dataclass(frozen=True)
class TextInput:
    """Token ids, as int64."""

    boundaries: tuple[int, ...]
    tokenize: Callable[[Checkpoint, str], Array]
    vocabulary: Callable[[Checkpoint], int]
    shortest: int = 1
    window: int | None = None


@dataclass(frozen=True)
class NamedInput:
    """Arrays by argument name, as `dumps.traced.arrays` packs them."""

    boundaries: tuple[int, ...] = ()
    shortest: int = 1
    window: int | None = None


@dataclass(frozen=True)
class Site:
    """Where a tap is in upstream's forward pass.

    `at` is the "input" or "output" of the module `name`, the "result" of the torch function `name`,
    "positions": the table that is added to the stream, or "features": what the front end gives.
    """

    at: str
    name: str = ""
    nth: int = 0  # which call, when there are several in one pass
    channels_first: bool = False
    axes: int = 2


@dataclass(frozen=True)
class Upstream:
    """Upstream's model with the checkpoint's weights in it, and how to call it."""

    library: str
    model: nn.Module
    forward: Callable[[Any, Tensor, Options], Any]  # the output tap, from a batch of features or of token ids
    sites: Mapping[str, Site]  # in the order that upstream reaches them
    front_end: Callable[[Array], Array] | None = None
    spec: FrontEndSpec | None = None
    first_position: int | None = None  # of the sinusoids that it adds
    long_front_end: Callable[[Array], Array] | None = None  # for a recording of more than one window


@dataclass(frozen=True)
class Architecture:
    name: str
    taps: TapTable
    load: Callable[[Checkpoint], Upstream]
    input: AudioInput | TextInput | NamedInput
    options: tuple[Option, ...] = ()
    scores: bool = False  # each row of the output scores tokens, and the largest is the one taken
    # Lines for the report, from upstream's output tap and the engine's.
    remarks: Callable[[Checkpoint, Array, Array], Mapping[str, str]] | None = None

    @property
    def traced(self) -> bool:
        """Its taps are found by running it, and it has no converter and no engine of ours."""
        return isinstance(self.input, NamedInput)

    @property
    def defaults(self) -> Options:
        return {option.name: option.values[0] for option in self.options}


def require(module: str, package: str) -> Any:
    """Import an optional reference, whose notices must not reach stdout."""
    from convert.system.imports import quiet_import

    try:
        with quiet_import():
            return importlib.import_module(module)
    except ImportError as error:
        raise DumpError(
            f"this needs a package that is not installed ({error}).\nInstall it with: pip install {package}"
        ) from error


def present(config: Mapping[str, Any] | None, *keys: str) -> dict[str, Any]:
    """The entries of a config that are not null; only `keys`, if any are given."""
    return {k: v for k, v in (config or {}).items() if v is not None and (not keys or k in keys)}
