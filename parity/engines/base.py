"""What an engine declares, and what it is asked to do."""

import contextlib
import copy
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from dumps import Dump
from dumps.decoders.speech import Asked, Said
from dumps.format import Array
from dumps.front_end import SAMPLE_RATE
from dumps.upstream import Architecture, Options
from parity.capture.candidates import Candidate, Shape
from parity.capture.guides import Guide
from parity.flags import Flag
from parity.inputs.clip import Clip
from parity.models.file import ModelFile
from parity.verdict.align import Reading
from parity.verdict.precision import Declared

# Flags that several engines have.
THREADS = Flag(
    "threads", "engine threads (default: all cores; ONNX Runtime: 1)", int, metavar="N", bounds=(1, 4096)
)
FLASH = Flag("flash", "flash attention (default) or manual", bool, True)
TIMEOUT = Flag(
    "timeout",
    "for each run of the engine (default: 600, plus 30 for each second of audio or 60 tokens)",
    float,
    metavar="SECONDS",
    bounds=(0.001, math.inf),
)
MAP = Flag("map", "rename a tensor; {n} is a block number; repeatable", metavar="THEIRS=OURS", many=True)


def all_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Task:
    """What an engine is to compute."""

    architecture: Architecture
    options: Options
    file: ModelFile | None = None
    folder: Path = Path()  # relative paths start here
    text_only: bool = False  # it will be asked for transcripts, and for no tensors
    f16_sums: bool = False  # its judge has limits for attention that sums in f16

    @property
    def path(self) -> Path:
        assert self.file, "an engine that reads a file says so in `needs_file`"
        return self.file.path


@dataclass
class EngineInfo:
    """What is known of an engine once it has started."""

    name: str
    device: str = "unknown"
    declared: Declared = field(default_factory=Declared)
    reading: Reading = field(default_factory=Reading)
    facts: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    batches: bool = False
    selects_taps: bool = False
    threads: int | None = None  # None: the count is not ours to choose
    exact: bool = False  # it promises the same bits for any thread count, taps and earlier calls
    exact_batches: bool = False


@dataclass(frozen=True)
class Launch:
    words: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    told: bool = True  # it was told what to ask of its decoder; else that is the user's own command's choice


class Engine:
    """It is built from its own settings alone, and learns its task when it is started."""

    name: ClassVar[str] = "engine"  # as --engine spells it
    flags: ClassVar[tuple[Flag, ...]] = ()
    chosen_by: ClassVar[Flag | None] = None  # one of its flags, which selects it in place of --engine
    formats: ClassVar[tuple[str, ...] | None] = None  # the file formats that it reads; None is any
    architectures: ClassVar[tuple[str, ...] | None] = None  # if it runs fewer than those formats hold
    one_input: ClassVar[bool] = False  # it cannot be run on an input of our choosing
    transcribes: ClassVar[bool] = False
    shows_decoder: ClassVar[bool] = False  # it has `decoding`

    task: Task
    info: EngineInfo
    guide: Callable[[Array], Guide]  # what to look for on an input, for an engine whose tensors have no names

    def __init__(self, **settings: Any) -> None:
        defaults = {flag.name: () if flag.many else flag.default for flag in self.flags}
        settings = defaults | settings
        self._timeout: float | None = settings.pop(TIMEOUT.name, None)
        self.settings: Mapping[str, Any] = settings

    def timeout(self, sources: Sequence[Array] = ()) -> float:
        """The seconds that one run on these inputs may take; with none, that loading may."""
        units = sum(len(each) / (60 if each.dtype.kind == "i" else SAMPLE_RATE) for each in sources)
        return self._timeout or float(600 + math.ceil(30 * units))

    @property
    def needs_file(self) -> bool:
        return self.formats is not None

    @property
    def decoder_precision(self) -> str:
        """The finest that its decoder has, whatever the weights."""
        return "f32"

    def open(self) -> EngineInfo:
        """Get ready for `self.task`."""
        return EngineInfo(self.name)

    def begin(self, clip: Clip) -> None:
        """The next runs are of this input's windows, in order."""

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[Dump]:
        """A dump per input; several go as one batch. Untapped, each needs only the output tap."""
        raise NotImplementedError

    def transcribe(self, samples: Array, asked: Asked) -> Said:
        """Greedily, with no fallback. The audio is no longer than one window."""
        raise NotImplementedError

    def decoding(self, samples: Array, asked: Asked, folder: Path) -> Launch:
        """The program that transcribes these samples, for its decoder to be captured. `folder` is for its files."""
        raise NotImplementedError

    def unlike_upstream(self, asked: Asked) -> list[str]:
        """Where it cannot be made to decode as upstream does."""
        return []

    def notes(self) -> list[str]:
        """What the report should say about the last run."""
        return []

    def matches(self) -> dict[str, str]:
        """The taps that the last run found by value, each with the tensor that it was found in."""
        return {}

    def finer(self, source: Array) -> Callable[[Collection[Shape]], Sequence[Candidate]] | None:
        """A way to get, once it is closed, the tensors of some shapes that the last run passed over."""
        return None

    def close(self) -> None:
        pass

    @contextlib.contextmanager
    def started(self, task: Task) -> Iterator[Self]:
        self.task = task
        self.info = self.open()
        try:
            yield self
        finally:
            self.close()

    def restart(self) -> None:
        self.close()
        self.open()

    def twin(self, **settings: Any) -> Self:
        """Another engine like this one, to be started on its own."""
        other = copy.copy(self)
        other.settings = {**self.settings, **settings}
        return other


class NoEngine(Engine):
    """Stands where the engine would, in a job that runs the reference alone."""

    name = "reference"
