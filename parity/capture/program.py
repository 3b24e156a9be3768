"""Runs an unmodified program with the capture library preloaded, and hands over its tensors graph by graph."""

import contextlib
import importlib.util
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from parity.capture.candidates import Candidate, Node, Shape, row_count, row_range
from parity.capture.trace import CaptureFolder
from parity.errors import ParityError
from parity.processes import Process
from parity.shadowing import require_ours

Shapes = Collection[Shape]
LIBRARY = "ggml-parity-capture.so"
_ROOM_PER_TAP, _SPARE_ROOM = 8, 256 << 20  # a program may write so many times its taps' bytes, and then these
WITH_BRANCHES = (-2, -1)  # in place of a node: read what lies beside the stream too
_FEWEST_IN_A_PIECE = 8  # rows
_OTHER_WAY = "have it write a dump, and pass it as --command"
_STOPS = {
    "disk": "the captured tensors cannot be written to {folder}.\nFree some space there, or set TMPDIR.",
    "memory": "{program} ran out of memory while it was captured.\nUse a shorter input or a smaller model.",
    "symbol": "the ggml in {program} is too old to be captured: it has no {detail}.\nUpdate it, or "
    + _OTHER_WAY
    + ".",
    "layout": "the ggml in {program} lays its tensors out in an unknown way.\nInstead, " + _OTHER_WAY + ".",
}
_SHARED = f"Build it with -DBUILD_SHARED_LIBS=ON, or {_OTHER_WAY}."


def library() -> Path:
    """It lies in `native`, which is not imported, as that would load our ggml."""
    if sys.platform != "linux":
        raise ParityError(f"a program can be captured on Linux only.\nInstead, {_OTHER_WAY}.")
    require_ours("native")
    package = importlib.util.find_spec("native")
    places = (Path(folder, LIBRARY) for folder in (package and package.submodule_search_locations) or ())
    if found := next((place for place in places if place.is_file()), None):
        return found
    raise ParityError(f"this installation lacks {LIBRARY}.\nInstall ggml-parity again.")


def _wanted(shape: Shape) -> tuple[int, int, int]:
    fewest, most = row_range(shape)
    return shape[-1], min(fewest, _FEWEST_IN_A_PIECE), most


@dataclass(frozen=True)
class Captured:
    """A program on one input. It runs when its tensors are asked for, as what is recorded depends on what is sought."""

    words: Callable[[Path], Sequence[str]]  # its command line, given an empty folder for its files
    cwd: Path
    timeout: float = math.inf
    environment: Mapping[str, str] = field(default_factory=dict)
    in_pieces: bool = False  # only at its end is it known how many pieces it has cut the input into

    @contextlib.contextmanager
    def running(
        self, shapes: Shapes, only: Node | None = None, embedding: Shape | None = None
    ) -> Iterator["Program"]:
        """With `only`, no other node is read. With the shape of a token `embedding`, the graphs that read it are."""
        with tempfile.TemporaryDirectory(prefix="parity-") as folder:
            program = Program(self, Path(folder), shapes, only, embedding)
            with program.process:
                yield program


class Program:
    def __init__(
        self, how: Captured, scratch: Path, shapes: Shapes, only: Node | None, embedding: Shape | None
    ) -> None:
        words = how.words(scratch)
        self.name, self._scratch, self.trace = words[0], scratch, CaptureFolder(scratch)
        self._timeout = how.timeout
        room = _ROOM_PER_TAP * sum(4 * row_count(shape) * shape[-1] for shape in shapes) + _SPARE_ROOM
        request = [os.getpid(), room, *(only or (-1, -1))]
        for width, fewest, most in map(_wanted, sorted(set(shapes))):
            request += [width, 1 if embedding else fewest, most]
        (scratch / "request").write_text(" ".join(map(str, request)))
        preloaded = library()
        if {" ", ":"} & set(str(preloaded)):  # which separate the paths of LD_PRELOAD
            (scratch / LIBRARY).symlink_to(preloaded)
            preloaded = scratch / LIBRARY
        preloads = f"{os.environ.get('LD_PRELOAD', '')} {preloaded}".strip()
        own = {"LD_PRELOAD": preloads, "GGML_PARITY_CAPTURE": str(scratch)}
        own |= {"GGML_PARITY_CAPTURE_TOKENS": f"{embedding[1]} {embedding[0]}"} if embedding else {}
        self.process = Process(words, how.cwd, {**how.environment, **own})

    def graphs(self) -> Iterator[list[Candidate]]:
        """The tensors of each graph that has any. The program waits until the next are asked for."""
        waited = 0.0  # for the program; the time that its tensors take us is not its own
        while True:
            ended = self.process.status is not None
            for number, candidates in self.trace.finished_graphs():
                if candidates:
                    yield candidates
                    (self._scratch / f"go-{number}").touch()
            if self.trace.stopped and (message := _STOPS.get(self.trace.stopped[0])):
                detail = self.trace.stopped[1]
                raise ParityError(
                    message.format(program=self.name, folder=self._scratch.parent, detail=detail)
                )
            if ended or self.trace.stopped:
                return
            if waited > self._timeout:
                self.process.time_out(self._timeout)
                raise self.process.failure()
            started = time.monotonic()
            time.sleep(0.01)
            waited += time.monotonic() - started

    def require_an_orderly_end(self) -> None:
        if self.process.status and self.trace.loaded:
            raise self.process.failure()
        if self.trace.graphs:
            return
        if not self.trace.loaded:
            raise ParityError(
                f"{self.name} did not load the capture library, so it is statically linked, setuid or in a "
                f"container.\n{_SHARED}"
            )
        raise ParityError(
            f"{self.name} ran no ggml graph that could be seen: either ggml is linked statically into it, or it did "
            f"not encode this input (whisper.cpp skips very short audio).\nCheck that the command transcribes the "
            f"input when run alone. If it does, its ggml must be a shared library. {_SHARED}"
        )
