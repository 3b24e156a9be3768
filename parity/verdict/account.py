"""What a pass must show, and what was shown. Every claim starts out owed, so a path that forgets one gives no pass."""

from dataclasses import dataclass, field

RESULTS, LIMITS, BLOCKS, WEIGHTS, UNTAPPED = "results", "limits", "blocks", "weights", "untapped"
CLAIMS = {
    RESULTS: "every result of the model was judged",
    LIMITS: "the limits tell a fault from rounding",
    BLOCKS: "a skipped block would have been seen",
    WEIGHTS: "every weight is the checkpoint's",
    UNTAPPED: "the engine computes the same with no taps",
}


@dataclass
class Account:
    shown: dict[str, str] = field(default_factory=dict)  # each claim, and its evidence
    lacking: dict[str, str] = field(default_factory=dict)  # why a claim cannot be shown, and what to do

    def enter(self, claim: str, evidence: str, unless: str | None = None) -> None:
        """Once a claim is found lacking, no later evidence makes up for that."""
        if unless:
            self.lacking.setdefault(claim, unless)
        else:
            self.shown[claim] = evidence

    @property
    def owed(self) -> dict[str, str]:
        """Each claim that is not shown, and why."""
        forgotten = (claim for claim in CLAIMS if claim not in self.shown and claim not in self.lacking)
        return self.lacking | {claim: f"nothing shows that {CLAIMS[claim]}." for claim in forgotten}
