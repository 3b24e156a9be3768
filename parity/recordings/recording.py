"""A recording, in the place of the program that it was made of."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, cast

from parity.capture.program import Captured, Program
from parity.errors import ParityError
from parity.graph.tensor import UNKNOWN
from parity.recordings.file import RecordingFile
from parity.recordings.graph import Recorded

_SECOND_PASS = "Run the program once more, with GGML_PARITY_RECORD_PASS=2."


@dataclass(frozen=True)
class Recording(Captured):
    file: RecordingFile = field(kw_only=True)
    second_pass: bool = False
    as_a_chain: bool = False  # one graph's results are to be followed into the next, so none may be missing
    fill: int = UNKNOWN

    @classmethod
    def at(cls, path: Path, model: Path | None = None) -> Self:
        return cls(lambda _: [str(path)], Path(), file=RecordingFile(path, model))

    def uninterrupted(self) -> Self:
        if len(self.file.passes) < 2:
            raise NoSecondPass(
                f"{self.file.path} has no second pass, so fused kernels cannot be judged.\n{_SECOND_PASS}"
            )
        return replace(self, second_pass=True)

    @contextlib.contextmanager
    def distrusted(self) -> Iterator[None]:
        """ggml has checked a running graph's shapes against its operations. Nothing has checked a file's."""
        try:
            yield
        except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
            self.file.damaged(f"a node does not fit its sources ({type(error).__name__}: {error})")

    @contextlib.contextmanager
    def running(self) -> Iterator[Program]:
        with self.distrusted():
            yield cast(Program, _Playing(self, str(self.file.path)))


class NoSecondPass(ParityError):
    pass


@dataclass
class _Playing:
    recording: Recording
    name: str
    count: int = 0

    def graphs(self) -> Iterator[Recorded]:
        recording = self.recording
        for number, listing in recording.file.passes[recording.second_pass].items():
            if recording.as_a_chain and number != self.count:
                return
            self.count, graph = number + 1, Recorded(recording.file, listing, recording.fill)
            if not recording.second_pass:
                graph.require_every_node()
            if recording.as_a_chain and (gap := graph.gap_in_its_chain()):
                raise ParityError(
                    f"graph {number} of {self.name} {gap}, so its values cannot be followed.\n"
                    "Check it with `parity kernels`, or pass the program to `parity run` as --capture."
                )
            yield graph
            graph.finish()

    def require_an_orderly_end(self) -> None:
        pass
