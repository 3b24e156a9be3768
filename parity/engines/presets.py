"""Known programs: where they are, what they are passed, how they round, and how they give their text."""

import contextlib
import json
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from dumps.decoders import qwen3_chat
from dumps.decoders.speech import DecodedText, DecodeOptions, most_tokens
from dumps.format import Array
from dumps.spool import Spool
from parity.capture.program import Captured
from parity.engines.base import DEVICE, FLASH, THREADS, TIMEOUT, EngineInfo, Transcriber
from parity.engines.capture import Capture
from parity.engines.template import Template
from parity.errors import EngineCrash, ParityError
from parity.inputs.audio import write_wav
from parity.processes import Process, crash, libraries_of
from parity.subjects.file import weight_types
from parity.verdict.precision import Declared, coarsest, precision_for

_MOST_TEXT = 1 << 24  # bytes
_AT_ONE_START, _POLL = 100, 0.02  # clips, and seconds


class Preset(Capture, Transcriber):
    flags, chosen_by, obeys_options = (DEVICE, THREADS, FLASH, TIMEOUT), None, True
    program: ClassVar[str]
    package: ClassVar[str]  # on conda-forge
    arguments: ClassVar[str]
    for_taps: ClassVar[str]
    without_flash: ClassVar[str]
    without_gpu: ClassVar[str]

    @property
    def template(self) -> Template:
        return self._with(self.for_taps)

    def _with(self, more: str = "") -> Template:
        words = [self.program, self.arguments, more, "" if self.settings["flash"] else self.without_flash]
        return Template(" ".join(words).rstrip(), f"--engine {self.name}")

    def _words(self, template: Template, source: Array, folder: Path) -> list[str]:
        """For transcripts, the device is the program's own choice."""
        return super()._words(template, source, folder) + (
            [] if self.task.text_only else self._on_its_device()
        )

    def _on_its_device(self) -> list[str]:
        """A build with a GPU's backend takes its first GPU, unless it is told not to."""
        return self.without_gpu.split() if self.settings["device"].lower() == "cpu" else []

    def require_its_device(self, used: Collection[str]) -> None:
        """These programs fall back to the CPU in silence, and a pass there says nothing of the device."""
        asked = self.settings["device"].lower()
        names = ("metal", "mtl") if asked == "metal" else asked
        if used and asked not in ("cpu", "auto") and not any(each.lower().startswith(names) for each in used):
            raise ParityError(
                f"{self.program} ran on {' and '.join(sorted(used))}, and not on {self.settings['device']}.\n"
                "Put a build with that backend first on PATH, or pass --device auto."
            )

    @classmethod
    def is_installed(cls) -> bool:
        return bool(shutil.which(cls.program))

    def open(self) -> EngineInfo:
        if not (found := shutil.which(self.program)):
            own = f"name your build with --capture {shlex.quote(f'PATH/TO/{self.template.text}')}"
            raise ParityError(
                f"{self.program} is not on PATH.\nInstall it (conda-forge has {self.package}), or "
                f"{'add your build to PATH' if self.task.text_only else own}."
            )
        # Whatever the file's type, both round what enters attention to f16.
        declared = Declared(coarsest([precision_for(weight_types(self.task.file)), "f16"]))
        return replace(super().open(), name=f"{self.name} ({found})", declared=declared)

    def made_of(self) -> list[Path]:
        program = Path(shutil.which(self.program) or "").resolve()
        if not (libraries := libraries_of(program)):
            return []
        folders = {each.parent for each in (program, *libraries) if each is program or "ggml" in each.name}
        return [program, *libraries, *(backend for folder in folders for backend in folder.glob("libggml*"))]

    def decoding(self, samples: Array, asked: DecodeOptions) -> Captured:
        return self._program(
            samples,
            lambda folder: self._words(self._with(), samples, folder) + self._asking(samples, asked, folder),
        )

    def transcribe(self, samples: Array, asked: DecodeOptions) -> DecodedText:
        with tempfile.TemporaryDirectory(prefix="parity-") as name:
            words, started = self.decoding(samples, asked).words(Path(name)), time.perf_counter()
            with Process(words, self.task.folder, piped=True) as process:
                with process.within(self.timeout([samples])):
                    process.pipes[0].close()
                    printed = process.pipes[1].read(_MOST_TEXT).decode(errors="replace")
                    process.pipes[1].close()
                    if process.wait():
                        raise process.failure()
                seconds = time.perf_counter() - started
                return self._said(printed, process.output().decode(errors="replace"), Path(name), seconds)

    def _asking(self, samples: Array, asked: DecodeOptions, folder: Path) -> list[str]:
        raise NotImplementedError

    def _said(self, printed: str, log: str, folder: Path, seconds: float) -> DecodedText:
        raise NotImplementedError


class WhisperCpp(Preset):
    name, formats, program, package = "whisper-cpp", ("whisper-cpp",), "whisper-cli", "whisper.cpp"
    arguments, for_taps, without_flash = "-m {file} -f {audio} -t {threads}", "-l en -bs 1 -nf", "-nfa"
    without_gpu = "-ng"

    def known_departures(self, arch: str) -> dict[str, str]:
        padding = {"padding-visible=36": "36 keys of zero padding are visible to flash attention"}
        return {"gelu-table": "GELU is the tanh form"} | (padding if self.settings["flash"] else {})

    def unlike_upstream(self, asked: DecodeOptions) -> list[str]:
        splits = "splits a prompt into its longest known tokens, with no merges; parity run --decoder compares them"
        return ["does not apply the checkpoint's list of suppressed tokens", *[splits] * bool(asked.prompt)]

    def most_tokens(self) -> int:
        return 220

    def _asking(self, samples: Array, asked: DecodeOptions, folder: Path) -> list[str]:
        context = ["--prompt", f" {asked.prompt.strip()}"] if asked.prompt else []
        greedy = ["-bs", "1", "-bo", "1", "-nf", *([] if asked.timestamps else ["-nt"]), "-nth", "1"]
        return ["-l", asked.language or "auto", *greedy, *context, "-oj", "-of", str(folder / "0")]

    def _said(self, printed: str, log: str, folder: Path, seconds: float) -> DecodedText:
        if not (folder / "0.json").exists():
            raise crash(f"exited with 0 and gave no transcript: {log.strip()[-300:]}")
        loading = re.search(r"load time = +([\d.]+) ms", log)
        text = re.sub(r"\n*^\[[\d:.]+ --> [\d:.]+\]  ", "", printed, flags=re.MULTILINE)
        seconds -= float(loading[1]) / 1000 if loading else 0
        return DecodedText(text.strip(), seconds=seconds, language=_language_in(_written(folder / "0.json")))

    def transcribe_each(
        self, clips: Iterable[Array], asked: DecodeOptions
    ) -> Iterator[DecodedText | EngineCrash]:
        """One start of the program serves many clips. The clip at which that ends early is tried alone."""
        waiting, rest = Spool(on_disk=True), enumerate(clips)
        while True:
            waiting.update((str(number), each) for number, each in islice(rest, _AT_ONE_START - len(waiting)))
            if not waiting:
                return
            for said in self._in_one_start(waiting, asked) if len(waiting) > 1 else ():
                del waiting[next(iter(waiting))]
                yield said
            yield from super().transcribe_each([waiting.pop(next(iter(waiting)))] if waiting else [], asked)

    def _in_one_start(self, clips: Mapping[str, Array], asked: DecodeOptions) -> Iterator[DecodedText]:
        with tempfile.TemporaryDirectory(prefix="parity-") as name:
            folder, limits, words = Path(name), list[float](), list[str]()
            for number, samples in enumerate(clips.values()):
                if limits:
                    write_wav(path := folder / f"{number}.wav", samples)
                    words += ["-f", str(path), "-of", str(folder / str(number))]
                else:
                    words += self.decoding(samples, asked).words(folder)
                limits.append(self.timeout([samples]))
            with Process(words, self.task.folder) as process:
                started = time.perf_counter()
                for number, limit in enumerate(limits):
                    with process.within(limit):
                        while process.status is None and not _written(folder / f"{number}.json"):
                            time.sleep(_POLL)
                            if not number and not process.has_printed(b"processing '"):  # it is still loading
                                started = time.perf_counter()
                    # A crash after the last text is that clip's.
                    if number == len(limits) - 1:
                        with process.within(limit):
                            if process.wait():
                                return
                    if "transcription" not in (found := _written(folder / f"{number}.json")):
                        return
                    text = "".join(each["text"] for each in found["transcription"])
                    seconds, started = time.perf_counter() - started, time.perf_counter()
                    yield DecodedText(_as_text(text).strip(), seconds=seconds, language=_language_in(found))


def _written(path: Path) -> dict[str, Any]:
    """Nothing while it is unfinished. A character may be split between two segments, so bytes stay as they are."""
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(path.read_bytes().decode(errors="surrogateescape"), strict=False))
    return {}


def _as_text(written: str) -> str:
    return written.encode(errors="surrogateescape").decode(errors="replace")


def _language_in(written: Mapping[str, Any]) -> str | None:
    return written.get("result", {}).get("language") or None


class LlamaCpp(Preset):
    name, formats, program, package = "llama-cpp", ("llama-cpp",), "llama-mtmd-cli", "llama.cpp"
    architectures = ("qwen3-asr",)
    arguments = "-m {text_model} --mmproj {mmproj} --audio {audio} -t {threads}"
    for_taps, without_flash, in_pieces = "-p . -n 1 --temp 0 -c 4096 --no-warmup", "-fa off", True
    without_gpu = "-dev none --no-mmproj-offload"

    def known_departures(self, arch: str) -> dict[str, str]:
        return {
            "frame-count=0": "the front end makes one frame too many; take this out for llama.cpp 1.0",
            "padding-not-trimmed": "the last chunk keeps its padding rows; take this out for llama.cpp 1.0",
        }

    def _on_its_device(self) -> list[str]:
        device = self.settings["device"]
        return ["-dev", device] if device[-1].isdigit() else super()._on_its_device()

    def unlike_upstream(self, asked: DecodeOptions) -> list[str]:
        full = self.task.options.get("attention") == "full"
        return ["encodes 8 s at a time, as upstream does only with --attention windowed"] if full else []

    def _asking(self, samples: Array, asked: DecodeOptions, folder: Path) -> list[str]:
        # A template that adds nothing, so that the prompt is upstream's to the letter.
        template = "{% for m in messages %}{{ m.content }}{% endfor %}"
        verbatim = ["--jinja", "--chat-template", template, "--no-escape"]
        most = most_tokens(len(samples))  # and its audio takes fewer rows than that
        greedy = [
            "--temp",
            "0",
            "--repeat-penalty",
            "1",
            "-n",
            str(most),
            "-c",
            str(3072 + 2 * most),
            "--no-warmup",
        ]
        return [*verbatim, "-p", qwen3_chat.chat(asked, "<__media__>"), *greedy]

    def _said(self, printed: str, log: str, folder: Path, seconds: float) -> DecodedText:
        text, language = qwen3_chat.reply(printed)
        return DecodedText(text, seconds=seconds, language=language)
