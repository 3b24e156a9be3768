"""Converts upstream checkpoints to GGUF or ONNX."""

from convert.conversion import convert
from convert.errors import ConvertError
from convert.formats.weight_types import TYPES
from convert.models import REGISTRY as _REGISTRY
from convert.planning import plan
from convert.sources import open_source

ARCHITECTURES = tuple(_REGISTRY)

__all__ = ["ARCHITECTURES", "TYPES", "ConvertError", "convert", "open_source", "plan"]
