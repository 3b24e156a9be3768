"""The architectures. Each is one module here and one line of the registry."""

from convert.errors import ConvertError
from convert.layout import Architecture
from convert.models import whisper

# A checkpoint is taken for the first that fits it.
REGISTRY = {
    "whisper": whisper.ARCHITECTURE,
}


def architecture(name: str) -> Architecture:
    if name not in REGISTRY:
        raise ConvertError(f"there is no architecture {name!r}. Choose one of {', '.join(REGISTRY)}.")
    return REGISTRY[name]
