"""The architectures. Each is one module here and one line of the registry."""

from convert.errors import ConvertError
from convert.layout import Architecture
from convert.models import funasr_nano, qwen3_asr, qwen3_embedding, sensevoice, whisper

# A checkpoint is taken for the first that fits it.
REGISTRY = {
    "whisper": whisper.ARCHITECTURE,
    "qwen3-asr": qwen3_asr.ARCHITECTURE,
    "sensevoice": sensevoice.ARCHITECTURE,
    "funasr-nano": funasr_nano.ARCHITECTURE,
    "qwen3-embedding": qwen3_embedding.ARCHITECTURE,
}


def architecture(name: str) -> Architecture:
    if name not in REGISTRY:
        raise ConvertError(f"there is no architecture {name!r}. Choose one of {', '.join(REGISTRY)}.")
    return REGISTRY[name]
