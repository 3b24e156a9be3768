"""What was found: the one object that the reports read."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Literal

from parity.transcripts import rates
from parity.transcripts.normalising import simplified
from parity.transcripts.rates import Alignment, Rate

Against = Literal["upstream", "reference"]
_FEWEST_STRAY_MARKS = 6


@dataclass(frozen=True)
class Text:
    raw: str
    normalised: str
    finished: bool = True
    language: str | None = None  # that the model detected, or was told


@dataclass(frozen=True)
class Recording:
    """One clip, and what it is held to."""

    name: str
    seconds: float
    language: str | None
    upstream: Text
    reference: Text | None


@dataclass(frozen=True)
class Score:
    words: Alignment
    characters: Alignment

    @classmethod
    def of(cls, expected: Text, actual: Text) -> "Score":
        splits = rates.words, rates.characters
        return cls(*(Alignment.of(split(expected.normalised), split(actual.normalised)) for split in splits))


@dataclass(frozen=True)
class Transcript:
    clip: Recording
    text: Text
    crash: str | None = None  # how the runtime failed on it; what it did not give counts as missing
    reached: Text | None = None  # upstream's text as far as the runtime had tokens, if it ran out
    in_pieces: int | None = None  # the errors in a long clip when both sides get the same pieces

    @property
    def expected(self) -> dict[Against, Text]:
        true = self.clip.reference
        return {"upstream": self.reached or self.clip.upstream, **({"reference": true} if true else {})}

    @cached_property
    def scores(self) -> dict[Against, Score]:
        return {against: Score.of(text, self.text) for against, text in self.expected.items()}

    @cached_property
    def as_written(self) -> Alignment:
        """The characters against upstream's, with their case and punctuation."""
        return Alignment.of(*map(rates.characters, (self.expected["upstream"].raw, self.text.raw)))

    def only_in_script(self, against: Against) -> int:
        """The errors that are only traditional against simplified Chinese."""
        texts = self.expected[against].normalised, self.text.normalised
        if not (errors := self.scores[against].words.errors) or not all(map(rates.is_chinese, texts)):
            return 0
        return errors - Alignment.of(*(rates.words(simplified(each)) for each in texts)).errors

    @property
    def empty(self) -> bool:
        return not self.text.normalised.strip() and any(each.words.expected for each in self.scores.values())

    @cached_property
    def loop(self) -> str | None:
        found, true = rates.loop_in(self.text.raw), self.clip.reference
        return None if found and true and rates.loop_in(true.raw) else found

    @cached_property
    def breakdown(self) -> str | None:
        """What no rate of words shows at its true weight, and upstream's text does not have."""
        ours, theirs = self.text, self.clip.upstream
        if self.crash:
            return None
        if not ours.normalised.strip() and theirs.normalised.strip():
            return "empty output"
        if (loop := rates.loop_in(ours.raw)) and not rates.loop_in(theirs.raw):
            return f"loops on {loop!r:.60}"
        if "\ufffd" in ours.raw and "\ufffd" not in theirs.raw:
            return "broken UTF-8"
        more = rates.marks(ours.raw) - rates.marks(theirs.raw)
        if more >= max(_FEWEST_STRAY_MARKS, len(rates.words(ours.normalised)) / 2):
            return f"{more} stray marks of punctuation"
        return None

    @property
    def troubles(self) -> list[str]:
        if self.crash:
            return [f"the runtime {self.crash}"]
        heard, found = (self.text.language, self.clip.upstream.language), list[str]()
        if all(heard) and len(set(heard)) > 1:
            found.append("detects the language {}, where upstream detects {}".format(*heard))
        if self.breakdown or self.empty or self.loop:
            found.append(self.breakdown or ("empty output" if self.empty else f"loops on {self.loop!r:.60}"))
        elif self.reached:
            lost = len(rates.words(self.clip.upstream.normalised)) - len(rates.words(self.reached.normalised))
            found.append(
                f"the runtime ran out of tokens; the last {lost} words are not counted against upstream"
            )
        elif not self.text.finished:
            found.append("ran out of tokens before the end")
        return found


@dataclass
class TranscriptSet:
    """A model file in its runtime, or upstream itself."""

    name: str
    engine: str = ""
    size: int | None = None
    types: str = ""
    seconds: float = 0.0  # in the runtime
    transcripts: list[Transcript] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    refusal: str | None = None  # why it could not be run

    def scores(self, against: Against) -> list[Score]:
        return [each.scores[against] for each in self.transcripts if against in each.scores]

    def wer(self, against: Against = "upstream") -> Rate | None:
        return rates.rate([each.words for each in found]) if (found := self.scores(against)) else None

    def cer(self, against: Against = "upstream") -> Rate | None:
        return rates.rate([each.characters for each in found]) if (found := self.scores(against)) else None

    def raw_cer(self) -> Rate | None:
        return rates.rate([each.as_written for each in self.transcripts]) if self.transcripts else None

    def by_language(self) -> dict[str, "TranscriptSet"]:
        """The language is upstream's word for each clip."""
        found = defaultdict[str, list[Transcript]](list)
        for each in self.transcripts:
            found[each.clip.language or "unknown"].append(each)
        return {language: TranscriptSet(self.name, transcripts=found[language]) for language in sorted(found)}

    @property
    def speed(self) -> float | None:
        """Seconds of audio in each second."""
        heard = sum(each.clip.seconds for each in self.transcripts if not each.crash)
        return heard / self.seconds if heard and self.seconds > 0 else None

    def worst(self, against: Against = "upstream") -> list[Transcript]:
        scored = (each for each in self.transcripts if against in each.scores)
        wrong = [each for each in scored if each.scores[against].words.errors or each.breakdown]
        return sorted(wrong, key=lambda each: (not each.breakdown, -each.scores[against].words.errors))

    def failures(self, max_wer: float | None) -> list[str]:
        found, count = [], len(self.transcripts)
        if max_wer is not None:
            if (wer := self.wer()) and wer.value > max_wer:
                found.append(
                    f"{self.name} has a word error rate of {wer.value:.2%} against upstream, over {max_wer:.2%}"
                )
            else:  # a language may have little audio, so it fails only beyond chance
                found += [
                    f"{self.name} has a word error rate of {own.value:.2%} against upstream in {language}, over {max_wer:.2%}"
                    for language, part in self.by_language().items()
                    if (own := part.wer()) and own.low > max_wer
                ]
            if broken := [each for each in self.transcripts if each.breakdown]:
                found.append(
                    f"{self.name} breaks down on {len(broken)} of {count} clips, where upstream does not; "
                    f"{broken[0].clip.name}: {broken[0].breakdown}"
                )
        if crashed := [each for each in self.transcripts if each.crash]:
            found.append(f"{self.engine} failed with {self.name} on {len(crashed)} of {count} clips")
        return found


@dataclass(frozen=True)
class Comparison:
    first: str
    second: str
    against: Against
    difference: float  # the second's word error rate less the first's
    margin: float

    @property
    def clear(self) -> bool:
        return abs(self.difference) > self.margin


@dataclass
class Outcome:
    facts: dict[str, str]
    notes: list[str]
    upstream: TranscriptSet
    files: list[TranscriptSet]
    unreadable: dict[str, str]  # clip -> why
    max_wer: float | None = None

    @property
    def has_references(self) -> bool:
        return bool(self.upstream.scores("reference"))

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """Against the true text if there is one, and then upstream takes part."""
        against: Against = "reference" if self.has_references else "upstream"
        ran = [*[self.upstream] * self.has_references, *(each for each in self.files if each.transcripts)]
        words = [(each.name, [score.words for score in each.scores(against)]) for each in ran]
        return [
            Comparison(a[0], b[0], against, *rates.difference(a[1], b[1])) for a, b in combinations(words, 2)
        ]

    @property
    def failures(self) -> list[str]:
        return [each for file in self.files for each in file.failures(self.max_wer)]

    @property
    def gaps(self) -> list[str]:
        """What was asked for and not measured."""
        found = [f"{file.name} was not run: {file.refusal}" for file in self.files if file.refusal]
        found += [f"{name} was left out: {why}" for name, why in self.unreadable.items()]
        if self.max_wer is not None and not any(
            each.words.expected for each in self.upstream.scores("upstream")
        ):
            found.append(
                "upstream hears no word in this audio, so --max-wer holds nothing. Pass some speech."
            )
        return found

    @property
    def verdict(self) -> str:
        return "fail" if self.failures else "inconclusive" if self.gaps else "pass"
