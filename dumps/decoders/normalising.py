"""Whisper's text normalisers, as transformers has them. Published error rates of all four models use them."""

import functools
from collections.abc import Callable, Mapping


def normaliser(spellings: Mapping[str, str]) -> Callable[[str, bool], str]:
    """From a text, and whether it is English."""
    from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

    basic, english = BasicTextNormalizer(), EnglishTextNormalizer(dict(spellings))

    @functools.cache
    def normalised(text: str, is_english: bool) -> str:
        try:
            return str((english if is_english else basic)(text))
        except (AssertionError, ValueError, ArithmeticError):  # its reading of numbers, on a loop of digits
            return str(basic(text))

    return normalised
