"""The registry of architectures: one file and one line each."""

from collections.abc import Iterable

from dumps.architectures import funasr_nano, qwen3_asr, qwen3_embedding, sensevoice, whisper
from dumps.format import Array
from dumps.upstream import Architecture

_FILES = whisper, qwen3_asr, sensevoice, funasr_nano, qwen3_embedding
ARCHITECTURES: dict[str, Architecture] = {each.ARCHITECTURE.name: each.ARCHITECTURE for each in _FILES}

OPTIONS = {option.name: option for each in ARCHITECTURES.values() for option in each.options}


def recognise(tensors: Iterable[tuple[str, Array]]) -> Architecture | None:
    """The architecture that knows the most of these names, if no other knows as many."""
    tensors = list(tensors)

    def known(architecture: Architecture) -> int:
        return len(architecture.taps.ordered(architecture.taps.translate(*tensor)[0] for tensor in tensors))

    best, second, *_ = sorted(ARCHITECTURES.values(), key=known, reverse=True)
    return best if known(best) > known(second) else None
