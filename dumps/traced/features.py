"""What a text model does only on a long input, or at late positions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

WINDOW, SCALING = "sliding-window", "rope-scaling"  # as --leave-out names them
_SWITCHING = ("dynamic", "longrope")  # kinds of scaling that do nothing below their threshold


@dataclass(frozen=True)
class Feature:
    name: str
    what: str
    beyond: int  # tokens
    by_position: bool = False  # a short input that starts late reaches it too
    always: bool = False  # any input shows it, and a longer one shows it better


def features_of(config: Any) -> Iterator[Feature]:
    kinds = getattr(config, "layer_types", None)
    for key, kind in (
        ("sliding_window", "sliding"),
        ("attention_chunk_size", "chunked"),
        ("window_size", ""),
    ):
        size = getattr(config, key, None)
        used = not kinds or any(kind in each for each in kinds)
        if isinstance(size, int) and used and 0 < size < getattr(config, "max_position_embeddings", size + 1):
            yield Feature(WINDOW, f"the window of {size:,} tokens", size)
    stated = getattr(config, "rope_parameters", None) or {}
    for rope in (
        [stated] if "rope_type" in stated else [each for each in stated.values() if isinstance(each, dict)]
    ):
        if (kind := rope.get("rope_type", "default")) != "default":
            start = (
                kind != "dynamic" and rope.get("original_max_position_embeddings")
            ) or config.max_position_embeddings
            what = f"the {kind} RoPE scaling, which starts at position {start:,}"
            yield Feature(SCALING, what, start, by_position=True, always=kind not in _SWITCHING)
