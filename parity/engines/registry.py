"""The engines. Each is one class, and one line here. With no --engine, the first that reads the file is used."""

import functools

from parity import plugins
from parity.engines.base import Engine
from parity.engines.capture import Capture
from parity.engines.command import Command
from parity.engines.crispasr import CrispAsr
from parity.engines.dump_file import DumpFile
from parity.engines.ggml import Native
from parity.engines.llama_text import LlamaText
from parity.engines.onnx import OnnxRuntime
from parity.engines.presets import LlamaCpp, WhisperCpp
from parity.engines.recording import RecordedProgram
from parity.engines.transcribe import TranscribeCpp
from parity.progress import log

ENGINES: list[type[Engine]] = [Native, TranscribeCpp, OnnxRuntime, DumpFile, Command, Capture]
ENGINES += [WhisperCpp, LlamaCpp, LlamaText, CrispAsr, RecordedProgram]


def engines() -> list[type[Engine]]:
    return [*ENGINES, *_installed()]


@functools.cache
def _installed() -> list[type[Engine]]:
    """A package that is broken must not stop runs that do not use it."""
    found = []
    for name, entry in plugins.installed(plugins.ENGINES).items():
        try:
            engine = entry.load()
            ours = any(each.name == name for each in ENGINES)
            if ours or not issubclass(engine, Engine) or engine.name != name:
                raise TypeError(f"it must be an Engine whose `name` is {name!r}, and no engine's of ours")
            found.append(engine)
        except Exception as error:  # its code may raise anything
            log(f"warning: the engine {name} of {entry.value} is left out: {type(error).__name__}: {error}")
    return found
