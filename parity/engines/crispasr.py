"""CrispASR, through its Python package."""

import importlib.metadata
import importlib.util
import os
import pickle
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from dumps.decoders.speech import DecodedText, DecodeOptions, most_tokens
from dumps.format import Array
from parity.capture.program import Captured, library
from parity.engines.base import FLASH, THREADS, TIMEOUT, EngineInfo, Transcriber, all_cores, installed_files
from parity.engines.child import Child
from parity.engines.presets import WhisperCpp
from parity.errors import EngineCrash, ParityError


class Host:
    def __init__(self, path: Path, threads: int, flash: bool) -> None:
        import crispasr

        try:
            self._session = crispasr.Session(str(path), n_threads=threads, use_gpu=False, flash_attn=flash)
        except RuntimeError:
            raise ParityError(f"crispasr cannot load {path}.\nConvert it again.") from None

    def transcribe(self, samples: Array, asked: DecodeOptions, most: int) -> DecodedText:
        session = self._session
        session.set_max_new_tokens(most)
        session.set_source_language(asked.language or "")
        session.set_hotwords(asked.prompt or "")
        session.set_fallback_thresholds(2.4, -1.0, 1.0, 0.0)  # no fallback, and no window dropped as silence
        started = time.perf_counter()
        try:
            segments = session.transcribe(samples, language=asked.language or "auto")
        except RuntimeError as error:
            raise EngineCrash(f"refused the input: {error}") from None
        text = " ".join(each.text.strip() for each in segments).strip()
        return DecodedText(text, seconds=time.perf_counter() - started)


class CrispAsr(Transcriber):
    name, flags, formats = "crispasr", (THREADS, FLASH, TIMEOUT), ("crispasr", "whisper-cpp")
    ends_at: ClassVar[Mapping[str, str]] = {"sensevoice": "ctc_logits"}  # a greedy search needs no softmax

    @property
    def _environment(self) -> dict[str, str]:
        """It is to take a clip whole, as upstream does, and to leave a loop in its text, to be seen."""
        windowed = self.task.options.get("attention") == "windowed"
        return {
            "CRISPASR_SESSION_AUTOCHUNK": "0",
            "CRISPASR_NGRAM_LOOPFIX_OFF": "1",
            "CRISP_AUDIO_WINDOWED_ATTN": str(int(windowed)),
        } | (
            {} if self.settings["flash"] else {"CRISPASR_SENSEVOICE_NO_FA": "1", "CRISPASR_FUNASR_NO_FA": "1"}
        )

    @classmethod
    def is_installed(cls) -> bool:
        return bool(importlib.util.find_spec("crispasr"))

    def open(self) -> EngineInfo:
        if not self.is_installed():
            raise ParityError("crispasr is not installed.\nInstall it with: pip install crispasr")
        threads = self.settings["threads"] or all_cores()
        self._loading = self.task.path.absolute(), threads, self.settings["flash"]
        self._child: Child | None = None
        self._asked = DecodeOptions()
        if not self.task.text_only:
            library()
        declared, versions = self.task.as_plain_ggml(), {self.name: importlib.metadata.version(self.name)}
        return EngineInfo(
            self.name, "CPU", declared, versions=versions, selects_taps=True, threads=threads, has_graph=True
        )

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[Captured]:
        return list(map(self.captured, sources))

    def captured(self, source: Array) -> Captured:
        return self._once(source, DecodeOptions(str(self.task.options.get("language", "en"))), 1)

    def decoding(self, samples: Array, asked: DecodeOptions) -> Captured:
        return self._once(samples, asked, most_tokens(len(samples)))

    def _once(self, samples: Array, asked: DecodeOptions, most: int) -> Captured:
        request = self._loading, (samples, asked, most)
        return self.as_a_program(__name__, request, samples, environment=self._environment)

    def transcribe(self, samples: Array, asked: DecodeOptions) -> DecodedText:
        if not self._child or asked != self._asked:  # a session keeps the last language that it was given
            self.close()
            self._child = Child(Host, *self._loading, environment=self._environment, timeout=self.timeout())
            self._asked = asked
        said: DecodedText = self._child.call(
            "transcribe", samples, asked, most_tokens(len(samples)), timeout=self.timeout([samples])
        )
        return said

    def made_of(self) -> list[Path]:
        return [] if os.environ.get("CRISPASR_LIB_PATH") else installed_files(self.name)

    def known_departures(self, arch: str) -> dict[str, str]:
        if arch == "whisper":
            return WhisperCpp(flash=self.settings["flash"]).known_departures(arch)
        if arch == "qwen3-asr":
            return {
                "fft-angles-rounded": "the FFT's angles lose digits in float32",
                "audio-not-padded": "audio under 0.5 s is not padded",
            }
        return {"itn-option=true": "text is always normalised"} if arch == "sensevoice" else {}

    def unlike_upstream(self, asked: DecodeOptions) -> list[str]:
        arch = self.task.architecture.name
        ways = {
            "always normalises its text, as upstream does only with --itn": not asked.itn
            and arch in ("sensevoice", "funasr-nano"),
            "takes no prompt": asked.prompt and arch != "qwen3-asr",
            "puts a prompt into a sentence of its own": asked.prompt and arch == "qwen3-asr",
            "asks for a language by its code, where upstream's prompt has the Chinese word for it": asked.language
            and arch == "funasr-nano",
            "does not go from window to window by timestamps": asked.timestamps,
        }
        return [way for way, applies in ways.items() if applies]

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None


if __name__ == "__main__":
    loading, arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    Host(*loading).transcribe(*arguments)
