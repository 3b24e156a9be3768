"""Times the runtimes in interleaved rounds."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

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

_PAUSE = 0.25  # seconds, since a peer's idle workers spin for a while


@dataclass
class Timing:
    name: str
    version: str
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    error: float | None = None  # of the output, against float64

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
    fma_peak: float | None = None  # GFLOP/s


def benchmark(
    reference: Reference, file: ModelFile, work: Work, peers: Sequence[type[Peer]], repeats: int, store: Cache
) -> Benchmark:
    from parity.replay.passes import Passes

    facts = {"input": f"{work.clip.name}, batch {work.batch}", "threads": str(work.threads)}
    result = Benchmark(model_facts(reference, file) | facts, model_notes(reference, file))
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(Child(Ours, work))
        children: dict[type[Peer], Child] = {Ours: ours}
        result.facts |= ours.call("facts")
        log("running upstream in float64")
        passes = Passes(reference.hooked(file), work.clip.source, reference.options)
        truth = passes.truth[reference.architecture.taps.output]
        timings: dict[type[Peer], Timing] = {}

        @contextlib.contextmanager
        def optional(peer: type[Peer]) -> Iterator[None]:
            """A peer that fails, however late, becomes a note and loses no other result."""
            try:
                yield
            except (ParityError, ConvertError, EngineCrash) as error:
                if peer is Ours:
                    raise
                result.notes.append(f"{peer.name} did not run: {' '.join(str(error).split())}")
                timings.pop(peer, None)
                if peer in children:
                    children.pop(peer).close()

        for peer in peers:
            log(f"preparing {peer.name}")
            with optional(peer):
                children[peer] = stack.enter_context(Child(peer, work, *peer.prepare(work, store)))
        for peer, child in list(children.items()):  # this also warms each one up
            with optional(peer):
                timings[peer] = Timing(peer.name, child.call("version"))
                if (output := peer.result(work, child)) is not None:
                    value = conform(output, truth.shape)[0]
                    timings[peer].error = (
                        distance(value, truth).tensor if value.shape == truth.shape else None
                    )
        for turn in range(repeats):
            log(f"round {turn + 1} of {repeats}")
            for peer, child in list(children.items()):
                time.sleep(_PAUSE)
                with optional(peer):
                    timings[peer].seconds.append(child.call("time"))
            time.sleep(_PAUSE)
            result.fma_peak = max(result.fma_peak or 0, ours.call("fma_peak")) or None
        for peer, child in list(children.items()):
            with optional(peer):
                timings[peer].peak_bytes = child.call("peak_bytes")
        result.profile = ours.call("profile")
    result.timings, result.flops = list(timings.values()), work.batch * sum(row[2] for row in result.profile)
    return result
