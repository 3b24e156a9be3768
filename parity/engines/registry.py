"""The engines. Each is one class, and one line here. With no --engine, the first that reads the file is used."""

from parity.engines.base import Engine
from parity.engines.capture import Capture
from parity.engines.command import Command
from parity.engines.ggml import Native
from parity.engines.onnx import OnnxRuntime
from parity.engines.presets import LlamaCpp, WhisperCpp
from parity.engines.stored import StoredDump
from parity.engines.transcribe import TranscribeCpp

ENGINES: list[type[Engine]] = [
    Native,
    TranscribeCpp,
    OnnxRuntime,
    StoredDump,
    Command,
    Capture,
    WhisperCpp,
    LlamaCpp,
]
