"""What was found: the one object that the reports read."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Literal

from parity.studies.transcripts import rates
from parity.studies.transcripts.rates import Alignment, Rate

Against = Literal["upstream", "reference"]


@dataclass(frozen=True)
class Text:
    raw: str
    normalised: str
    finished: bool = True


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

    @cached_property
    def scores(self) -> dict[Against, Score]:
        expected: dict[Against, Text | None] = {
            "upstream": self.clip.upstream,
            "reference": self.clip.reference,
        }
        return {against: Score.of(text, self.text) for against, text in expected.items() if text}

    @property
    def empty(self) -> bool:
        return not self.text.normalised.strip() and any(each.words.expected for each in self.scores.values())

    @cached_property
    def loop(self) -> str | None:
        found, true = rates.loop_in(self.text.raw), self.clip.reference
        return None if found and true and rates.loop_in(true.raw) else found

    @property
    def troubles(self) -> list[str]:
        if self.crash:
            return [f"the runtime {self.crash}"]
        found = ["empty output"] if self.empty else [f"loops on {self.loop!r:.60}"] if self.loop else []
        return found if found or self.text.finished else ["ran out of tokens before the end"]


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

    @property
    def speed(self) -> float | None:
        """Seconds of audio in each second."""
        heard = sum(each.clip.seconds for each in self.transcripts if not each.crash)
        return heard / self.seconds if heard and self.seconds > 0 else None

    def worst(self, against: Against = "upstream") -> list[Transcript]:
        wrong = [
            each for each in self.transcripts if against in each.scores and each.scores[against].words.errors
        ]
        return sorted(wrong, key=lambda each: -each.scores[against].words.errors)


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
        found = []
        for file in self.files:
            if (wer := file.wer()) and self.max_wer is not None and wer.value > self.max_wer:
                found.append(
                    f"{file.name} has a word error rate of {wer.value:.2%} against upstream, over {self.max_wer:.2%}"
                )
            if crashed := [each.clip.name for each in file.transcripts if each.crash]:
                found.append(
                    f"{file.engine} failed with {file.name} on {len(crashed)} of {len(file.transcripts)} clips"
                )
        return found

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
