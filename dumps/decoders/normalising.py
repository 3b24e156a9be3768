"""Whisper's text normalisers, as transformers has them. Published error rates of all four models use them."""

import functools
from collections.abc import Callable

from convert.checkpoint import Checkpoint


def normaliser(checkpoint: Checkpoint) -> Callable[[str, bool], str]:
    """From a text, and whether it is English. American spellings come from the checkpoint, if it has the list."""
    from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

    basic, english = (
        BasicTextNormalizer(),
        EnglishTextNormalizer(checkpoint.side_json("normalizer.json") or {}),
    )

    @functools.cache
    def normalised(text: str, is_english: bool) -> str:
        try:
            return str((english if is_english else basic)(text))
        except (AssertionError, ValueError, ArithmeticError):  # its reading of numbers, on a loop of digits
            return str(basic(text))

    return normalised
