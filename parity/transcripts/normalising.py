"""What of a text is left out before its errors are counted."""

import contextlib
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable

NAMES = ("default", "whisper", "none")
Normaliser = Callable[[str], str]

# Whisper's normalisers would drop what stands between these. The last only stretches Arabic letters.
_KEEPING_WORDS = str.maketrans(dict.fromkeys("()[]<>", " ") | {"İ": "i", "\u0640": ""})
_DOTLESS = ("tr", "az")
_SPLIT_VOWELS = {
    "\u0e4d\u0e32": "\u0e33",
    "\u0ecd\u0eb2": "\u0eb3",
}  # Thai's and Lao's, which NFKC takes apart


@functools.cache
def _whispers() -> tuple[Normaliser, Normaliser, Normaliser]:
    """Imported here, as a gate's light install has them only for max_wer."""
    from whisper_normalizer.basic import BasicTextNormalizer
    from whisper_normalizer.english import EnglishTextNormalizer

    basic, of_english = BasicTextNormalizer(), EnglishTextNormalizer()

    def english(text: str) -> str:
        with contextlib.suppress(AssertionError, ValueError, ArithmeticError):  # on a loop of digits
            return str(of_english(text))
        return str(basic(text))

    return english, basic, BasicTextNormalizer(preserve_marks=True)


def _is_latin(text: str) -> bool:
    return all(unicodedata.name(char, "").startswith("LATIN") for char in text if char.isalpha())


def normaliser(name: str, language: str | None, expected: Iterable[str]) -> Normaliser:
    """For one clip. The one for English drops marks, so it serves only where `expected` are in Latin letters."""
    if name == "none":
        return functools.partial(unicodedata.normalize, "NFC")
    english, basic, with_marks = _whispers()
    if name == "whisper":
        return english if language == "en" else basic
    chosen = english if language == "en" and all(map(_is_latin, expected)) else with_marks

    def normalised(text: str) -> str:
        text = unicodedata.normalize("NFKC", text).translate(_KEEPING_WORDS).replace("\u2019", "'")
        text = chosen(text.replace("I", "\u0131") if language in _DOTLESS else text)
        return re.sub("|".join(_SPLIT_VOWELS), lambda found: _SPLIT_VOWELS[found[0]], text)

    return normalised


@functools.cache
def _to_simplified() -> Normaliser:
    import opencc

    return opencc.OpenCC("t2s").convert


def simplified(text: str) -> str:
    return _to_simplified()(text)
