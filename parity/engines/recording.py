"""A program that ran elsewhere, and left a recording."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dumps.format import Array
from parity.capture.program import Captured
from parity.engines.base import Engine, EngineInfo
from parity.errors import ParityError
from parity.flags import Flag
from parity.recordings.recording import Recording

RECORDING = Flag("recording", "judge what `parity record` wrote, on any machine", Path, metavar="FILE")


class RecordedProgram(Engine):
    name, flags, chosen_by, one_input = "recording", (RECORDING,), RECORDING, True

    def open(self) -> EngineInfo:
        path, model = (
            self.task.folder / self.settings["recording"],
            self.task.path if self.task.file else None,
        )
        self._recording = replace(Recording.at(path, model), as_a_chain=True)
        return EngineInfo(
            f"recording {self.settings['recording']}", "unknown", self.task.as_plain_ggml(), has_graph=True
        )

    def captured(self, source: Array) -> Captured:
        return self._recording

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[Captured]:
        raise ParityError(
            "a recording holds only some rows of each tap, so it can be judged by its graph alone.\n"
            "Leave --precision out, or pass the program as --capture."
        )
