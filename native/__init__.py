"""The ggml engine: load a GGUF, run its encoder, and read any named tensor on the way."""

from native.encoder import Encoder, Operation, load
from native.errors import EngineError
from native.machine import Device, devices, ggml_version

__all__ = ["Device", "Encoder", "EngineError", "Operation", "devices", "ggml_version", "load"]
