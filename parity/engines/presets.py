"""Captures of known programs: where they are, what they are passed, and how they round."""

import shlex
import shutil
from dataclasses import replace
from typing import ClassVar

from parity.engines.base import FLASH, THREADS, TIMEOUT, EngineInfo
from parity.engines.capture import Capture
from parity.engines.template import Template
from parity.errors import ParityError
from parity.models.file import weight_types
from parity.verdict.precision import Declared, called_for, coarsest


class Preset(Capture):
    flags, chosen_by = (THREADS, FLASH, TIMEOUT), None
    program: ClassVar[str]
    package: ClassVar[str]  # on conda-forge
    arguments: ClassVar[str]
    without_flash: ClassVar[str]

    @property
    def template(self) -> Template:
        words = [self.program, self.arguments, *[self.without_flash] * (not self.settings["flash"])]
        return Template(" ".join(words), f"--engine {self.name}")

    def open(self) -> EngineInfo:
        if not (found := shutil.which(self.program)):
            raise ParityError(
                f"{self.program} is not on PATH.\nInstall it (conda-forge has {self.package}), or name your build "
                f"with --capture {shlex.quote(f'PATH/TO/{self.template.text}')}."
            )
        # Whatever the file's type, both round what enters attention to f16.
        declared = Declared(coarsest([called_for(weight_types(self.task.file)), "f16"]))
        return replace(super().open(), name=f"{self.name} ({found})", declared=declared)


class WhisperCpp(Preset):
    name, formats, program, package = "whisper-cpp", ("whisper-cpp",), "whisper-cli", "whisper.cpp"
    arguments, without_flash = "-m {file} -f {audio} -t {threads} -l en -bs 1 -nf", "-nfa"


class LlamaCpp(Preset):
    name, formats, program, package = "llama-cpp", ("llama-cpp",), "llama-mtmd-cli", "llama.cpp"
    architectures = ("qwen3-asr",)
    arguments = "-m {text_model} --mmproj {mmproj} --audio {audio} -t {threads} -p . -n 1 -c 4096 --no-warmup"
    without_flash, run_to_the_end = "-fa off", True
