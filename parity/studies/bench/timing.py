"""Times the runtimes in interleaved rounds."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from convert.errors import ConvertError
from dumps.taps import conform
from parity.cache import Cache
from parity.engines.child import Child
from parity.errors import EngineCrash, ParityError
from parity.progress import log
from parity.studies.bench.peer import Peer
from parity.studies.bench.peers import Ours
from parity.studies.bench.work import Work
from parity.subjects.facts import model_facts, model_notes
from parity.subjects.file import ModelFile
from parity.subjects.reference import Reference
from parity.verdict.limits import distance

LIKE = 3  # times our error
_PAUSE = 0.25  # seconds, since a peer's idle workers spin for a while

Entrant = tuple[type[Peer], str]  # a runtime at one of its settings


@dataclass
class Timing:
    name: str
    version: str
    setting: str
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    error: float | None = None  # of the output, against the checkpoint in float64

    @property
    def best(self) -> float:
        return min(self.seconds, default=math.inf)


@dataclass
class Benchmark:
    facts: dict[str, str]
    notes: list[str]
    timings: list[Timing] = field(default_factory=list)  # ours first
    profile: list[tuple[str, float, float]] = field(default_factory=list)  # operation, seconds, flops
    flops: float = 0.0
    fma_peak: float | None = None  # GFLOP/s, by the instruction that our products use

    @property
    def rival(self) -> Timing | None:
        """The fastest peer whose error is like ours, or less."""
        ours, *peers = self.timings
        alike = (each for each in peers if each.error is not None and each.error <= LIKE * (ours.error or 0))
        return min(alike, key=lambda each: each.best, default=None)


def benchmark(
    reference: Reference, file: ModelFile, work: Work, peers: Sequence[type[Peer]], repeats: int, store: Cache
) -> Benchmark:
    from parity.replay.passes import Passes

    facts = {"input": f"{work.clip.name}, batch {work.batch}", "threads": str(work.threads)}
    result = Benchmark(model_facts(reference, file) | facts, model_notes(reference, file))
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(Child(Ours, work, timeout=work.timeout))
        children: dict[Entrant, Child] = {(Ours, work.type): ours}
        result.facts |= ours.call("facts")
        log("running upstream in float64")
        passes = Passes(reference.hooked(), work.clip.source, reference.options)
        truth = passes.truth[reference.architecture.taps.output]
        timings: dict[Entrant, Timing] = {}

        @contextlib.contextmanager
        def optional(peer: type[Peer], setting: str) -> Iterator[None]:
            """A peer that fails, however late, becomes a note and loses no other result."""
            try:
                yield
            except (ParityError, ConvertError, EngineCrash) as error:
                if peer is Ours:
                    raise
                result.notes.append(f"{peer.name} did not run at {setting}: {' '.join(str(error).split())}")
                timings.pop((peer, setting), None)
                if (peer, setting) in children:
                    children.pop((peer, setting)).close()

        for peer, setting in [(kind, each) for kind in peers for each in kind.settings(work)]:
            log(f"preparing {peer.name} at {setting}")
            with optional(peer, setting):
                its = replace(work, setting=setting)
                child = Child(peer, its, *peer.prepare(its, store), timeout=work.timeout)
                children[peer, setting] = stack.enter_context(child)
        for (peer, setting), child in list(children.items()):  # this also warms each one up
            with optional(peer, setting):
                timing = Timing(peer.name, child.call("version"), child.call("setting") or setting)
                timings[peer, setting] = timing
                if (output := peer.result(work, child)) is not None:
                    value = conform(output, truth.shape)[0]
                    timing.error = distance(value, truth).tensor if value.shape == truth.shape else None
        for turn in range(repeats):
            log(f"round {turn + 1} of {repeats}")
            for entrant, child in list(children.items()):
                time.sleep(_PAUSE)
                with optional(*entrant):
                    timings[entrant].seconds.append(child.call("time"))
            time.sleep(_PAUSE)
            result.fma_peak = max(result.fma_peak or 0, ours.call("fma_peak")) or None
        for entrant, child in list(children.items()):
            with optional(*entrant):
                timings[entrant].peak_bytes = child.call("peak_bytes")
        result.profile = ours.call("profile")
    result.timings, result.flops = list(timings.values()), work.batch * sum(row[2] for row in result.profile)
    return result
