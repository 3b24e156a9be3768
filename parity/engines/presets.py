"""Known programs: where they are, what they are passed, how they round, and how they give their text."""

import re
import shlex
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from dumps.decoders import qwen3_chat
from dumps.decoders.speech import MOST_TOKENS, Asked, Said
from dumps.format import Array
from parity.engines.base import FLASH, THREADS, TIMEOUT, EngineInfo, Launch, all_cores
from parity.engines.capture import Capture
from parity.engines.template import Template
from parity.errors import ParityError
from parity.models.file import weight_types
from parity.processes import Process, crash
from parity.verdict.precision import Declared, called_for, coarsest


class Preset(Capture):
    flags, chosen_by, transcribes = (THREADS, FLASH, TIMEOUT), None, True
    program: ClassVar[str]
    package: ClassVar[str]  # on conda-forge
    arguments: ClassVar[str]
    for_taps: ClassVar[str]
    without_flash: ClassVar[str]

    @property
    def template(self) -> Template:
        return self._with(self.for_taps)

    @property
    def decoder_precision(self) -> str:
        return "f16"

    def _with(self, more: str = "") -> Template:
        words = [self.program, self.arguments, more, *[self.without_flash] * (not self.settings["flash"])]
        return Template(" ".join(words), f"--engine {self.name}")

    def open(self) -> EngineInfo:
        if not (found := shutil.which(self.program)):
            own = f"name your build with --capture {shlex.quote(f'PATH/TO/{self.template.text}')}"
            raise ParityError(
                f"{self.program} is not on PATH.\nInstall it (conda-forge has {self.package}), or "
                f"{'add your build to PATH' if self.task.text_only else own}."
            )
        if self.task.text_only:
            threads = self.settings["threads"] or all_cores()
            self._values = {"threads": str(threads)} | self.template.files(self.task)
            return EngineInfo(f"{self.name} ({found})", threads=threads)
        # Whatever the file's type, both round what enters attention to f16.
        declared = Declared(coarsest([called_for(weight_types(self.task.file)), "f16"]))
        return replace(super().open(), name=f"{self.name} ({found})", declared=declared)

    def decoding(self, samples: Array, asked: Asked, folder: Path) -> Launch:
        return Launch(self._filled(self._with(), samples, folder) + self._asking(asked, folder))

    def transcribe(self, samples: Array, asked: Asked) -> Said:
        with tempfile.TemporaryDirectory(prefix="parity-") as name:
            words, started = self.decoding(samples, asked, Path(name)).words, time.perf_counter()
            with Process(words, self.task.folder, piped=True) as process:
                with process.within(self.timeout([samples])):
                    process.pipes[0].close()
                    printed = process.pipes[1].read().decode(errors="replace")
                    if process.wait():
                        raise process.failure()
                seconds = time.perf_counter() - started
                return self._said(printed, process.output().decode(errors="replace"), Path(name), seconds)

    def _asking(self, asked: Asked, folder: Path) -> list[str]:
        raise NotImplementedError

    def _said(self, printed: str, log: str, folder: Path, seconds: float) -> Said:
        raise NotImplementedError


class WhisperCpp(Preset):
    name, formats, program, package = "whisper-cpp", ("whisper-cpp",), "whisper-cli", "whisper.cpp"
    arguments, for_taps, without_flash = "-m {file} -f {audio} -t {threads}", "-l en -bs 1 -nf", "-nfa"

    def unlike_upstream(self, asked: Asked) -> list[str]:
        return ["does not apply the checkpoint's list of suppressed tokens"]

    def _asking(self, asked: Asked, folder: Path) -> list[str]:
        context = ["--prompt", f" {asked.prompt.strip()}"] if asked.prompt else []
        greedy = ["-bs", "1", "-bo", "1", "-nf", "-nt", "-nth", "1"]
        return ["-l", asked.language or "auto", *greedy, *context, "-oj", "-of", str(folder / "text")]

    def _said(self, printed: str, log: str, folder: Path, seconds: float) -> Said:
        if not (folder / "text.json").exists():
            raise crash(f"exited with 0 and gave no transcript: {log.strip()[-300:]}")
        loading = re.search(r"load time = +([\d.]+) ms", log)
        return Said(printed.strip(), seconds=seconds - (float(loading[1]) / 1000 if loading else 0))


class LlamaCpp(Preset):
    name, formats, program, package = "llama-cpp", ("llama-cpp",), "llama-mtmd-cli", "llama.cpp"
    architectures = ("qwen3-asr",)
    arguments = "-m {text_model} --mmproj {mmproj} --audio {audio} -t {threads}"
    for_taps, without_flash, run_to_the_end = "-p . -n 1 -c 4096 --no-warmup", "-fa off", True

    def unlike_upstream(self, asked: Asked) -> list[str]:
        full = self.task.options.get("attention") == "full"
        return ["encodes 8 s at a time, as upstream does only with --attention windowed"] * full

    def _asking(self, asked: Asked, folder: Path) -> list[str]:
        # A template that adds nothing, so that the prompt is upstream's to the letter.
        verbatim = [
            "--jinja",
            "--chat-template",
            "{% for m in messages %}{{ m.content }}{% endfor %}",
            "--no-escape",
        ]
        greedy = ["--temp", "0", "--repeat-penalty", "1", "-n", str(MOST_TOKENS), "-c", "4096", "--no-warmup"]
        return [*verbatim, "-p", qwen3_chat.chat(asked, "<__media__>"), *greedy]

    def _said(self, printed: str, log: str, folder: Path, seconds: float) -> Said:
        return Said(qwen3_chat.reply(printed)[0], seconds=seconds)
