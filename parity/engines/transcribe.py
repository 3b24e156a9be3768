"""transcribe.cpp, through its Python package and the dumps that it writes."""

import contextlib
import importlib.metadata
import importlib.util
import math
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dumps
from dumps.decoders.speech import DecodedText, DecodeOptions
from dumps.format import Array
from dumps.upstream import Options
from parity.capture.program import Captured
from parity.engines.base import (
    DEVICE,
    FLASH,
    THREADS,
    TIMEOUT,
    EngineInfo,
    Transcriber,
    all_cores,
    installed_files,
)
from parity.engines.child import Child
from parity.engines.command import written_by_engine
from parity.errors import EngineCrash, ParityError


class Host:
    def __init__(self, path: Path, threads: int, device: str = "cpu") -> None:
        try:
            import transcribe_cpp
        except ImportError:
            raise ParityError(
                "transcribe-cpp is not installed.\nInstall it with: pip install transcribe-cpp"
            ) from None
        self._package = transcribe_cpp
        devices, asked = transcribe_cpp.backends(), device.lower()
        chosen = next((each for each in devices if asked in (each.name.lower(), each.kind)), None)
        if not chosen and asked != "auto":
            raise ParityError(
                f"transcribe-cpp sees no device {device}.\nPass one of {', '.join(each.name for each in devices)}."
            )
        how = {"backend": asked} if asked in ("cpu", "auto") else {"device": chosen}
        try:
            self._model = transcribe_cpp.Model(path, **how)
            self._session: Any = self._model.session(n_threads=threads)
        except transcribe_cpp.TranscribeError as error:
            raise ParityError(f"transcribe-cpp cannot load {path}: {error}\nConvert it again.") from None

    def device(self) -> str:
        return str(self._model.device.name)

    def run(self, samples: Array, options: dict[str, Any]) -> float:
        """Transcribe, and return the seconds that the encoder took."""
        return float(self._result(samples, options)[0].timings.encode_ms) / 1000

    def transcribe(self, samples: Array, asked: DecodeOptions) -> DecodedText:
        arch = self._model.arch
        options: dict[str, Any] = {
            "language": asked.language,
            "timestamps": "segment" if asked.timestamps else "none",
        }
        if arch == "whisper":  # no fallback, and no window dropped as silence
            options["family"] = self._package.WhisperRunOptions(
                initial_prompt=asked.prompt,
                condition_on_prev_tokens=True,
                temperature_inc=0.0,
                no_speech_thold=math.inf,
            )
        elif arch == "qwen3_asr":
            options["prompt"] = asked.prompt
        else:
            options |= {"itn": "on" if asked.itn else "off", "vocabulary": asked.prompt and [asked.prompt]}
        started = time.perf_counter()
        result, finished = self._result(samples, options)
        return DecodedText(result.text, finished, time.perf_counter() - started, result.language or None)

    def _result(self, samples: Array, options: dict[str, Any]) -> tuple[Any, bool]:
        try:
            return self._session.run(samples, **options), True
        except self._package.OutputTruncated as error:  # the decoder's trouble, after the encoder has run
            return error.partial_result, False
        except self._package.TranscribeError as error:
            raise EngineCrash(f"refused the input: {error}") from None


def run_options(options: Options) -> dict[str, Any]:
    """The options that transcribe.cpp has, as it spells them."""
    spelled: dict[str, dict[Any, Any]] = {"itn": {True: "on", False: "off"}, "language": {"auto": None}}
    return {name: spelled[name].get(value, value) for name, value in options.items() if name in spelled}


class TranscribeCpp(Transcriber):
    name, flags, formats = "transcribe-cpp", (DEVICE, THREADS, FLASH, TIMEOUT), ("transcribe-cpp",)

    @classmethod
    def is_installed(cls) -> bool:
        return bool(importlib.util.find_spec("transcribe_cpp"))

    @property
    def _environment(self) -> dict[str, str]:
        return {} if self.settings["flash"] else {"TRANSCRIBE_NO_FLASH": "1"}

    def open(self) -> EngineInfo:
        threads = self.settings["threads"] or all_cores()
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="parity-")))
            environment = self._environment | (
                # Upstream has no guard against loops, and this one would hide them.
                {"TRANSCRIBE_NO_REPETITION_GUARD": "1"}
                if self.task.text_only
                else {"TRANSCRIBE_DUMP_DIR": str(self._folder)}
            )
            self._child = stack.enter_context(
                Child(
                    Host,
                    self.task.path,
                    threads,
                    self.settings["device"],
                    environment=environment,
                    timeout=self.timeout(),
                )
            )
            self._resources = stack.pop_all()
        device = self._child.call("device")
        declared = self.task.as_plain_ggml(on_cpu=device == "CPU")
        versions = {self.name: importlib.metadata.version(self.name)}
        return EngineInfo(self.name, device, declared, versions=versions, threads=threads, has_graph=True)

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[dumps.Dump]:
        (samples,) = sources
        for stale in self._folder.iterdir():
            stale.unlink()
        self._child.call("run", samples, run_options(self.task.options), timeout=self.timeout(sources))
        for of_the_decoder in self._folder.glob("dec.*"):
            of_the_decoder.unlink()
        return [written_by_engine(self._folder)]

    def transcribe(self, samples: Array, asked: DecodeOptions) -> DecodedText:
        said: DecodedText = self._child.call("transcribe", samples, asked, timeout=self.timeout([samples]))
        return said

    def most_tokens(self) -> int | None:
        return 256 if self.task.architecture.name == "whisper" else None

    def made_of(self) -> list[Path]:
        return [] if os.environ.get("TRANSCRIBE_LIBRARY") else installed_files("transcribe.cpp")

    def captured(self, source: Array) -> Captured:
        return self._once(source, "run", run_options(self.task.options))

    def decoding(self, samples: Array, asked: DecodeOptions) -> Captured:
        return self._once(samples, "transcribe", asked)

    def _once(self, samples: Array, method: str, how: object) -> Captured:
        request = (
            (self.task.path.absolute(), self.info.threads, self.settings["device"]),
            method,
            (samples, how),
        )
        return self.as_a_program(__name__, request, samples, environment=self._environment)

    def known_departures(self, arch: str) -> dict[str, str]:
        if arch in ("sensevoice", "funasr-nano"):
            return {
                "mel-triangles=Hz": "the mel filters are triangles in Hz, not in mel",
                "norm-epsilon=1e-12": "LayerNorm's epsilon is 1e-12, not 1e-5",
            }
        return {"audio-not-padded": "audio under 0.5 s is not padded"} if arch == "qwen3-asr" else {}

    def unlike_upstream(self, asked: DecodeOptions) -> list[str]:
        if self.task.architecture.name == "funasr-nano" and asked.language:
            return ["asks for a language by its code, where upstream's prompt has the Chinese word for it"]
        windowed = self.task.options.get("attention") == "windowed"
        return ["attends to the whole clip, whatever --attention says"] if windowed else []

    def close(self) -> None:
        self._resources.close()


if __name__ == "__main__":
    loading, method, arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    getattr(Host(*loading), method)(*arguments)
