"""Which file to ship: the smallest that cannot be told from upstream, or how much more audio would tell."""

import math
from dataclasses import dataclass

from parity.transcripts import rates
from parity.transcripts.result import Against, Outcome, TranscriptSet

USUAL_MARGIN = 0.01


@dataclass(frozen=True)
class Loss:
    """What a file adds to upstream's word error rate, with its 95% interval."""

    file: TranscriptSet
    value: float
    low: float
    high: float

    def more_audio(self, margin: float) -> float:
        """By what factor the audio must grow until the interval lies on one side of `margin`."""
        if not any(each.words.errors for each in self.file.scores("upstream")):
            return self.high / margin
        reach = self.high - self.value if self.value < margin else self.value - self.low
        return (reach / max(abs(margin - self.value), margin / 4)) ** 2


@dataclass(frozen=True)
class Decision:
    against: Against
    margin: float
    losses: list[Loss]  # from the smallest file up
    usable: list[Loss]  # those that neither fail nor break down
    minutes: float  # of audio

    @property
    def ship(self) -> Loss | None:
        return next((each for each in self.usable if each.high <= self.margin), None)

    @property
    def open(self) -> Loss | None:
        """The smallest file that more audio could still choose."""
        first = next((each for each in self.usable if each.low <= self.margin), None)
        return None if first is self.ship else first

    @property
    def more_minutes(self) -> float | None:
        if not self.open:
            return None
        more = max(1.0, self.minutes * (self.open.more_audio(self.margin) - 1))
        step = 10 ** max(0, math.floor(math.log10(more)) - 1)
        return float(math.ceil(more / step) * step)

    def lines(self) -> list[str]:
        def named(loss: Loss) -> str:
            return f"{loss.file.name} ({(loss.file.size or 0) / 1e6:.1f} MB)"

        def points(rate: float) -> str:
            return f"{100 * max(rate, 0):.1f}"

        measure = "WER against the true text" if self.against == "reference" else "WER"
        found, aim = [], f"{points(self.margin)} points"
        if ship := self.ship:
            found.append(
                f"Ship {named(ship)}: it is the smallest file that cannot be told from upstream, "
                f"within {points(ship.high)} points of {measure}."
            )
        if doubt := self.open:
            lead = (
                f"{named(doubt)} is smaller, and" if ship else f"Too little audio to choose. {named(doubt)}"
            )
            found.append(
                f"{lead} is {points(doubt.low)} to {points(doubt.high)} points of {measure} from upstream. "
                f"About {self.more_minutes:g} more minute{'' if self.more_minutes == 1 else 's'} of such audio "
                f"would tell whether it is within {aim}."
            )
        if found:
            return found
        if not (nearest := min(self.usable or self.losses, key=lambda each: each.value, default=None)):
            return []
        why = "" if nearest in self.usable else ", but it fails or breaks down on this audio"
        return [
            f"Ship none of these, if it must be within {aim} of {measure} from upstream. "
            f"The nearest is {named(nearest)}, at {points(nearest.value)}{why}."
        ]


def decide(outcome: Outcome) -> Decision:
    against: Against = "reference" if outcome.has_references else "upstream"
    own, losses = [each.words for each in outcome.upstream.scores(against)], []
    for file in sorted(outcome.files, key=lambda each: each.size or 0):
        if not ((wer := file.wer(against)) and wer.total):
            continue
        more, reach = rates.difference(own, [each.words for each in file.scores(against)])
        figures = (
            (more, more - reach, more + reach) if outcome.has_references else (wer.value, wer.low, wer.high)
        )
        losses.append(Loss(file, *figures))
    usable = [
        each
        for each in losses
        if not each.file.failures(outcome.max_wer) and not any(one.breakdown for one in each.file.transcripts)
    ]
    seconds = sum(each.clip.seconds for each in outcome.upstream.transcripts if against in each.scores)
    return Decision(against, outcome.max_wer or USUAL_MARGIN, losses, usable, seconds / 60)
