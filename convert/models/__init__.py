"""The architectures. Each is one module here and one line of the registry."""

from convert.errors import ConvertError
from convert.models import funasr_nano, qwen3_asr, qwen3_embedding, sensevoice, whisper
from convert.spec import Converter

# A checkpoint is taken for the first that fits it.
REGISTRY = {
    "whisper": whisper.CONVERTER,
    "qwen3-asr": qwen3_asr.CONVERTER,
    "sensevoice": sensevoice.CONVERTER,
    "funasr-nano": funasr_nano.CONVERTER,
    "qwen3-embedding": qwen3_embedding.CONVERTER,
}


def architecture(name: str) -> Converter:
    if name not in REGISTRY:
        raise ConvertError(f"there is no architecture {name!r}. Choose one of {', '.join(REGISTRY)}.")
    return REGISTRY[name]
