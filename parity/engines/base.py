"""What an engine declares, and what it is asked to do."""

import contextlib
import copy
import importlib.metadata
import math
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self, cast

from dumps import Dump
from dumps.decoders.speech import DecodedText, DecodeOptions
from dumps.format import Array
from dumps.front_end import SAMPLE_RATE
from dumps.upstream import Architecture, Options
from parity.capture.program import Captured
from parity.engines.child import Child
from parity.errors import EngineCrash
from parity.flags import Flag
from parity.inputs.clip import Clip
from parity.subjects.file import ModelFile, weight_types
from parity.verdict.align import TapNames
from parity.verdict.precision import Declared, precision_for

# Flags that several engines have.
FILE = Flag("file", "check this file against --model, weight by weight too", Path, metavar="FILE")
THREADS = Flag(
    "threads", "engine threads (default: all cores; ONNX Runtime: 1)", int, metavar="N", bounds=(1, 4096)
)
DEVICE = Flag("device", "cpu, auto, cuda, vulkan, metal or a name from `parity devices`", str, "cpu", "D")
FLASH = Flag("flash", "flash attention (default) or manual", bool, True)
TIMEOUT = Flag(
    "timeout",
    "for each run of the engine (default: 600, plus 30 for each second of audio or 60 tokens)",
    float,
    metavar="SECONDS",
    bounds=(0.001, math.inf),
)
MAP = Flag("map", "rename a tensor; {n} is a block number; repeatable", metavar="THEIRS=OURS", many=True)

_LARGE_FILE = 256 << 20


def all_cores() -> int:
    """On Apple silicon, the fast ones: ggml's threads wait for the slowest."""
    if sys.platform == "darwin":
        said = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True)
        if said.stdout.strip().isdigit():
            return int(said.stdout)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def installed_files(pattern: str) -> list[Path]:
    """Of every package whose name starts with this expression."""
    packages = (each for each in importlib.metadata.distributions() if re.match(pattern, each.name or ""))
    files = (Path(str(file.locate())) for each in packages for file in each.files or ())
    return [file for file in files if file.suffix != ".pyc"]


@dataclass(frozen=True)
class Task:
    """What an engine is to compute."""

    architecture: Architecture
    options: Options
    file: ModelFile | None = None
    folder: Path = Path()  # relative paths start here
    text_only: bool = False  # it will be asked for transcripts, and for no tensors
    f16_sums: bool = False  # its judge has limits for attention that sums in f16
    in_steps: bool = False  # its judge can follow a language model from call to call

    @property
    def path(self) -> Path:
        assert self.file, "an engine that reads a file says so in `needs_file`"
        return self.file.path

    def as_plain_ggml(self, on_cpu: bool = False) -> Declared:
        """How a program rounds that multiplies with the file's weights as they are."""
        types = weight_types(self.file)
        return Declared(precision_for(types), on_cpu, follows_weights=2 * types["f32"] > types.total())


@dataclass
class EngineInfo:
    """What is known of an engine once it has started."""

    name: str
    device: str = "unknown"
    declared: Declared = field(default_factory=Declared)
    names: TapNames = field(default_factory=TapNames)
    facts: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    batches: bool = False
    selects_taps: bool = False
    threads: int | None = None  # None: the count is not ours to choose
    exact: bool = False  # it promises the same bits for any thread count, taps and earlier calls
    exact_batches: bool = False
    has_graph: bool = False  # it is a ggml program, which `Engine.captured` gives


class Engine:
    """It is built from its own settings alone, and learns its task when it is started."""

    name: ClassVar[str] = "engine"  # as --engine spells it
    flags: ClassVar[tuple[Flag, ...]] = ()
    chosen_by: ClassVar[Flag | None] = None  # one of its flags, which selects it in place of --engine
    formats: ClassVar[tuple[str, ...] | None] = None  # the file formats that it reads; None is any
    architectures: ClassVar[tuple[str, ...] | None] = None  # if it runs fewer than those formats hold
    traced: ClassVar[bool] = False  # it reads files, and those are of traced models
    one_input: ClassVar[bool] = False  # it cannot be run on an input of our choosing
    ends_at: ClassVar[Mapping[str, str]] = {}  # by architecture: its last tap, if that is not upstream's last

    task: Task
    info: EngineInfo
    text: str | None = None  # that the present input was made of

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

    def open(self) -> EngineInfo:
        """Get ready for `self.task`."""
        return EngineInfo(self.name)

    def begin(self, clip: Clip) -> None:
        """The next runs are of this input's windows, in order."""
        self.text = clip.text

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> Sequence[Dump | Captured]:
        """A dump per input; several go as one batch. Untapped, each needs only the model's results."""
        raise NotImplementedError

    def captured(self, source: Array) -> Captured:
        """The program that computes this input as the engine ships, with no taps."""
        raise NotImplementedError

    def as_a_program(self, module: str, request: object, source: Array, **how: Any) -> Captured:
        """A module of ours that runs once, on the request in the file that it is given."""

        def words(folder: Path) -> list[str]:
            (path := folder / "request.pickle").write_bytes(pickle.dumps(request))
            return [sys.executable, "-P", "-m", module, str(path)]

        return Captured(words, self.task.folder, self.timeout([source]), **how)

    def known_departures(self, arch: str) -> dict[str, str]:
        """Of a stock runtime: each id, and what it is."""
        return {}

    def require_its_device(self, used: Collection[str]) -> None:
        """`used` are the backends on which its nodes were seen to run."""

    def notes(self) -> list[str]:
        """What the report should say about the last run."""
        return []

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

    @contextlib.contextmanager
    def resting(self) -> Iterator[None]:
        """While it runs as a program of its own, a large model is not held twice."""
        large = self.task.file and self.task.path.stat().st_size > _LARGE_FILE
        if large:
            self.close()
        yield
        if large:
            self.open()

    def twin(self, **settings: Any) -> Self:
        """Another engine like this one, to be started on its own."""
        other = copy.copy(self)
        other.settings = {**self.settings, **settings}
        return other


class Hosted(Engine):
    """An engine that lives in a child process. Its host there has `info` and `notes`."""

    def host(self, factory: Callable[..., Any], *arguments: Any) -> EngineInfo:
        self._child = Child(factory, *arguments, timeout=self.timeout())
        return cast(EngineInfo, self._child.call("info"))

    def notes(self) -> list[str]:
        return list(self._child.call("notes"))

    def close(self) -> None:
        self._child.close()


class ShowsDecoder(Engine):
    """An engine whose decoder can be captured."""

    obeys_options: ClassVar[bool] = True  # else what its decoder is asked is the choice of the user's command

    def decoding(self, samples: Array, asked: DecodeOptions) -> Captured:
        """The program that transcribes these samples."""
        raise NotImplementedError


class Transcriber(ShowsDecoder):
    """A runtime that gives text."""

    @classmethod
    def is_installed(cls) -> bool:
        raise NotImplementedError

    def transcribe(self, samples: Array, asked: DecodeOptions) -> DecodedText:
        """Greedily, with no fallback."""
        raise NotImplementedError

    def transcribe_each(
        self, clips: Iterable[Array], asked: DecodeOptions
    ) -> Iterator[DecodedText | EngineCrash]:
        """Each text as soon as it is there. A crash costs one clip."""
        for samples in clips:
            try:
                yield self.transcribe(samples, asked)
            except EngineCrash as error:
                yield error
                self.restart()

    def most_tokens(self) -> int | None:
        """Where it stops in silence, and does not go back for the rest."""
        return None

    def made_of(self) -> list[Path]:
        """Every file of code that it runs; none if those cannot be told."""
        return []

    def unlike_upstream(self, asked: DecodeOptions) -> list[str]:
        """Where it cannot be made to decode as upstream does."""
        return []


class NoEngine(Engine):
    """Stands where the engine would, in a job that runs the reference alone."""

    name = "reference"
