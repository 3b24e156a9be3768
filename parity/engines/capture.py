"""An unmodified ggml program, whose tensors are recorded as it runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from dumps.decoders.speech import DecodeOptions
from dumps.format import Array
from parity.capture.program import Captured, library
from parity.engines.base import THREADS, TIMEOUT, EngineInfo, ShowsDecoder, all_cores
from parity.engines.template import Template
from parity.flags import Flag
from parity.inputs.registry import kind_of

CAPTURE = Flag(
    "capture", "judge an unmodified ggml program; {file} and {audio} are filled in", metavar="TEMPLATE"
)


class Capture(ShowsDecoder):
    name, obeys_options = "capture", False
    flags: ClassVar[tuple[Flag, ...]] = (CAPTURE, THREADS, TIMEOUT)
    chosen_by: ClassVar[Flag | None] = CAPTURE
    in_pieces: ClassVar[bool] = False

    @property
    def template(self) -> Template:
        return Template(self.settings["capture"], "--capture")

    @property
    def needs_file(self) -> bool:
        return self.template.needs_file

    def open(self) -> EngineInfo:
        if not self.task.text_only:
            library()
        self.template.require(kind_of(self.task.architecture).placeholders)
        threads = self.settings["threads"] or all_cores()
        self._values = {"threads": str(threads)} | self.template.files(self.task)
        info = EngineInfo(f"capture {self.template.text}", "unknown", self.task.as_plain_ggml())
        info.selects_taps = info.has_graph = True
        return replace(info, threads=threads if "threads" in self.template.used else None)

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[Captured]:
        return list(map(self.captured, sources))

    def captured(self, source: Array) -> Captured:
        return self._program(source, partial(self._words, self.template, source))

    def decoding(self, samples: Array, asked: DecodeOptions) -> Captured:
        return self.captured(samples)

    def _program(self, source: Array, words: Callable[[Path], Sequence[str]]) -> Captured:
        return Captured(words, self.task.folder, self.timeout([source]), in_pieces=self.in_pieces)

    def _words(self, template: Template, source: Array, folder: Path) -> list[str]:
        return template.filled(
            self._values | kind_of(self.task.architecture).files(source, folder, template.used, self.text)
        )
