"""What was found: the one object that every report reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from dumps.format import Array
from parity.verdict.account import RESULTS, Account
from parity.verdict.limits import Distance

F16_MAX = 65504.0
MATCHED = " matched"  # ends the name of a fact that says where a tap was found
DEEP = "--deep"  # starts the note on which faults that search could have seen
_ENGINE = "engine"  # the name of a crash

# "skipped" is a tap that a sparse dump does not hold; the next tap that it does hold covers its step.
# An "inconclusive" one is over its limit, where honest runs may be too.
Status = Literal["pass", "fail", "skipped", "inconclusive"]
Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass
class Cause:
    """Only what a replay confirmed."""

    text: str
    evidence: str  # how the error fell when it was replayed so
    faults: list[str]  # the catalogue's names
    ids: list[str] = field(default_factory=list)  # as --allow takes them

    def __str__(self) -> str:
        return f"{self.text} ({self.evidence})"


@dataclass
class Row:
    """One tap. Its distances are None where nothing could be measured: absent, misshapen or not finite."""

    name: str
    status: Status
    aliases: list[str] = field(default_factory=list)
    shape: tuple[int, ...] | None = None
    error: Distance | None = None
    floor: Distance | None = None
    limit: Distance | None = None
    accumulated: float | None = None  # relative L2 from the truth, with no replay
    peak: float | None = None  # the expected tensor's largest magnitude
    covers: list[str] = field(default_factory=list)  # absent taps whose steps are judged in this row
    follows: bool = False  # it fails because an earlier tap did, and is no finding of its own
    # For the tap of a block: the error of what the block adds to the stream, and its limit.
    work_error: float | None = None
    work_limit: float | None = None
    catches: float | None = None  # a fault of this share of the block's own work would have been caught
    widened: float = 1.0  # how many times wider its limit is for a rounding that --allow names
    cause: Cause | None = None
    no_cause: str | None = None  # why a search gave none
    closest: str | None = None  # a fault that explains most of the error, and not all of it
    unfinished: bool = False  # the search was cut short
    description: str | None = None

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Row":
        """From `asdict`, by way of JSON."""
        kinds = {"error": Distance, "floor": Distance, "limit": Distance, "cause": Cause}
        fields = stored | {name: kind(**stored[name]) for name, kind in kinds.items() if stored[name]}
        fields["shape"] = None if stored["shape"] is None else tuple(stored["shape"])
        return cls(**fields)

    @property
    def share(self) -> float | None:
        """The error as a multiple of its limit, in whichever of tensor, frame, channel and work is worst."""
        if not (self.error and self.limit):
            return None
        work = self.work_error / self.work_limit if self.work_error and self.work_limit else 0.0
        return max(self.error.share_of(self.limit), work)

    @property
    def headroom(self) -> float | None:
        """How many times larger the tap could be before it overflows f16."""
        return F16_MAX / self.peak if self.peak else None


@dataclass
class Operation:
    """A node of a graph, or a call of upstream's, as a report shows it."""

    name: str  # with its parameters
    shape: tuple[int, ...]
    place: str  # FILE:LINE, or a function and a node
    within: str = ""  # the calls that led there
    differs: bool = True  # else both sides agree here

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"{self.name} {list(self.shape)}", self.place, self.within]))


@dataclass
class Departure:
    """One way in which a graph differs from upstream, with all its repeats. The operations are of the first."""

    title: str
    yours: list[Operation]  # in order, from one that agrees to the one where the two sides meet again
    upstream: list[Operation]
    blamed: Operation
    counterpart: Operation | None  # upstream's
    ids: list[str] = field(default_factory=list)  # as --allow takes them
    taps: list[str] = field(default_factory=list)  # one for each place
    moves: float | None = None  # the output, as relative L2
    beside: list[Operation] = field(default_factory=list)  # like `blamed`, and wrong without reading it
    since: str | None = None  # the first of the absent taps whose steps its first place spans


@dataclass
class Problem:
    """A failure that belongs to no tap: a wrong weight, a crash, a result that depends on something else."""

    name: str
    message: str

    def __str__(self) -> str:
        return f"{self.name}: {self.message}"


@dataclass
class Case:
    """One input through one engine."""

    name: str
    rows: list[Row] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    weight_faults: list[Problem] = field(default_factory=list)  # those of them that are of a graph's weights
    notes: list[str] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    command: str | None = None  # repeats this case alone
    minor: bool = False  # one of many checks, which a summary may give one line
    account: Account = field(default_factory=Account)
    remedies: list[str] = field(default_factory=list)
    if_no_cause: list[str] = field(default_factory=list)  # those that would only hide a confirmed fault
    departures: list[Departure] = field(default_factory=list)  # of a graph
    devices: list[str] = field(default_factory=list)  # those that computed its nodes
    kernel_room: float | None = None  # the widest limit of any of those
    rounds: bool = False  # some of those are coarser than float32
    lead: str | None = None  # what is said of it first, in place of its taps
    narrowed: str | None = None  # where inside the first bad tap's step the fault is
    against_single: str | None = None  # for a run in a batch, say: how it compares with the run alone
    shortest: str | None = None  # the shortest input that was found to show the same failure
    seconds: float = field(default=0.0, compare=False)  # spent on running and judging it
    # Tap -> (expected, actual), kept only for reports that draw them.
    tensors: Mapping[str, tuple[Array, Array]] = field(default_factory=dict, repr=False)
    # Tap -> the relative error of each frame and of each channel.
    profiles: dict[str, tuple[Array, Array]] = field(default_factory=dict, repr=False)

    @property
    def failures(self) -> list[Row]:
        """Each independent failing step."""
        return [row for row in self.rows if row.status == "fail" and not row.follows]

    @property
    def first_bad(self) -> Row | None:
        return next((row for row in self.rows if row.status == "fail"), None)

    @property
    def advice(self) -> list[str]:
        return self.remedies + ([] if any(row.cause for row in self.rows) else self.if_no_cause)

    @property
    def doubt(self) -> str | None:
        """Why it is no pass although nothing failed, and what to do."""
        return None if self.failed else next(iter(self.account.owed.values()), None)

    @property
    def unjudged(self) -> bool:
        """It could not even be run, and `doubt` says why."""
        return not (self.rows or self.problems or self.passed)

    @property
    def crashed(self) -> bool:
        return not self.rows and any(each.name == _ENGINE for each in self.problems)

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.failed else "inconclusive" if self.account.owed else "pass"

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def failed(self) -> bool:
        return bool(self.problems or self.first_bad)

    @property
    def cause(self) -> str | None:
        return str(self.first_bad.cause) if self.first_bad and self.first_bad.cause else None

    @property
    def description(self) -> str | None:
        if self.first_bad:
            return self.first_bad.description
        return "; ".join(map(str, self.problems[:5])) or self.doubt


@dataclass
class Judgement:
    cases: list[Case]
    facts: dict[str, str] = field(default_factory=dict)  # what was run: model, engine, precision
    notes: list[str] = field(default_factory=list)
    provenance: dict[str, str] = field(default_factory=dict)  # versions and hashes
    command: str = ""
    allowed: list[str] = field(default_factory=list)  # the ids of known departures
    left_out: list[str] = field(default_factory=list)  # what the user has taken out of the check
    accepted: list[str] = field(default_factory=list)  # a gate's cases that hold the engine to its own output
    detailed: bool = False  # --details was asked for
    from_goldens: bool = False  # so no cause was sought, and each case's command seeks it

    @property
    def verdict(self) -> Verdict:
        verdicts = {case.verdict for case in self.cases} or {"fail"}
        return "fail" if "fail" in verdicts else "inconclusive" if "inconclusive" in verdicts else "pass"

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"


def crashed(name: str, why: Exception) -> Case:
    return Case(name, problems=[Problem(_ENGINE, " ".join(str(why).split()))])


def unjudged(name: str, why: object) -> Case:
    return Case(name, account=Account(lacking={RESULTS: " ".join(str(why).split())}))


def depends_on(tap: str, factor: str) -> Problem:
    return Problem(tap, f"the result depends on {factor}")
