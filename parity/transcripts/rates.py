"""Error rates of normalised texts, their intervals, and whether two of them can be told apart."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

_Z = 1.96  # 95%
_RUN = 3  # errors come in runs; a longer run counts as several of this length
_HAN = "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_KANA = "\u3040-\u30ff"
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han have no spaces, and Korean's are free. So each character is a word.
_UNSPACED = f"\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\uac00-\ud7af{_KANA}{_HAN}"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
_LOOP = re.compile(r"(\S.{0,119}?)\1{3,}", re.DOTALL)
_LOOP_LENGTH = 32  # characters


def words(text: str) -> list[str]:
    return _WORD.findall(text)


def characters(text: str) -> list[str]:
    """Spaces do not count, so that a language is scored alike however it is spaced."""
    return list("".join(text.split()))


def is_unspaced(text: str) -> bool:
    return bool(re.search(f"[{_UNSPACED}]", text))


def is_chinese(text: str) -> bool:
    return bool(re.search(f"[{_HAN}]", text)) and not re.search(f"[{_KANA}]", text)


def marks(text: str) -> int:
    """How much punctuation it has, and how many symbols."""
    return sum(unicodedata.category(char)[0] in "PS" for char in text)


def head_like(whole: str, part: str) -> str:
    """The start of `whole` that is nearest to `part`."""
    from rapidfuzz.distance import Levenshtein

    ends = range(len(part) * 3 // 4, min(len(part) * 5 // 4, len(whole)) + 1)
    nearest = min(
        ends[:: len(ends) // 500 + 1], key=lambda end: Levenshtein.distance(whole[:end], part), default=None
    )
    return whole[:nearest]


def loop_in(text: str) -> str | None:
    """A phrase that comes four times or more in a row, and at some length."""
    loops = (found for found in _LOOP.finditer(" ".join(text.split()) + " ") if len(found[0]) >= _LOOP_LENGTH)
    return next((found[1].strip() for found in loops), None)


@dataclass(frozen=True)
class Difference:
    """A run of errors: the expected units from `start` on, and what stands in their place."""

    start: int
    expected: tuple[str, ...]
    actual: tuple[str, ...]
    errors: int


@dataclass(frozen=True)
class Alignment:
    expected: Sequence[str]
    changes: Sequence[Difference]

    @classmethod
    def of(cls, expected: Sequence[str], actual: Sequence[str]) -> "Alignment":
        from rapidfuzz.distance import Levenshtein  # here, as a gate's light install has it only for max_wer

        changes: list[Difference] = []
        joins = False
        for step in Levenshtein.opcodes(expected, actual):
            if step.tag != "equal":
                lost = tuple(expected[step.src_start : step.src_end])
                added = tuple(actual[step.dest_start : step.dest_end])
                run = changes.pop() if joins else Difference(step.src_start, (), (), 0)
                errors = run.errors + max(len(lost), len(added))
                changes.append(Difference(run.start, run.expected + lost, run.actual + added, errors))
            joins = step.tag != "equal"
        return cls(expected, changes)

    @property
    def errors(self) -> int:
        return sum(change.errors for change in self.changes)


@dataclass(frozen=True)
class Rate:
    errors: int
    total: int
    low: float
    high: float

    @property
    def value(self) -> float:
        return self.errors / max(self.total, 1)


def _variance(runs: Sequence[Difference], errors: Sequence[int], totals: Sequence[int]) -> float:
    """Of a count of errors: from its runs, or from how it differs between clips, whichever is more."""
    within, clips = sum(run.errors * min(run.errors, _RUN) for run in runs), len(errors)
    mean = sum(errors) / max(sum(totals), 1)
    between = sum((count - mean * total) ** 2 for count, total in zip(errors, totals, strict=True))
    if clips < 2:
        return within
    # T over z, to first order: few clips show their spread poorly.
    student = 1 + (_Z**2 + 1) / (4 * (clips - 1))
    return max(within, between * clips / (clips - 1) * student**2)


def rate(clips: Sequence[Alignment]) -> Rate:
    """With the score interval of a count whose variance is a multiple of its mean."""
    errors, totals = [each.errors for each in clips], [len(each.expected) for each in clips]
    count, total = sum(errors), sum(totals)
    spread = (
        _variance([run for each in clips for run in each.changes], errors, totals) / count if count else 1
    )
    middle, reach = count + spread * _Z**2 / 2, _Z * math.sqrt(spread * count + (spread * _Z) ** 2 / 4)
    return Rate(
        count, total, max(0, middle - reach) / max(total, 1) if count else 0, (middle + reach) / max(total, 1)
    )


def difference(first: Sequence[Alignment], second: Sequence[Alignment]) -> tuple[float, float]:
    """The second's rate less the first's, and how far chance may move that. Errors that they share do not enter."""
    unshared: list[Difference] = []
    for one, other in zip(first, second, strict=True):
        ours, theirs = Counter(one.changes), Counter(other.changes)
        unshared += (ours - theirs) + (theirs - ours)
    more = [other.errors - one.errors for one, other in zip(first, second, strict=True)]
    totals = [len(each.expected) for each in first]
    total = max(sum(totals), 1)
    return sum(more) / total, _Z * math.sqrt(max(_variance(unshared, more, totals), _Z**2)) / total
