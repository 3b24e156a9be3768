"""Ways of running an engine that must not change its result."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from dumps import Dump
from parity.capture.program import Captured
from parity.errors import EngineCrash
from parity.inputs.clip import Clip
from parity.progress import log, waiting
from parity.verdict.judge import Untapped
from parity.verdict.result import Case, depends_on

if TYPE_CHECKING:
    from parity.runs.run import Session

BATCH = "the batch's other members"
PREVIOUS_CALL = "the previous call"
THREADS = "the thread count"
# Many inputs are run in several batches, each of at most so many inputs or so many bytes of taps.
_BATCH_INPUTS, _BATCH_BYTES = 8, 256 << 20


@dataclass(frozen=True)
class Single:
    """One window, run alone and judged."""

    clip: Clip
    case: Case
    results: Dump  # as the engine really gives them
    taps: Callable[[], Dump]  # its real ones, for which it may have to run again

    @cached_property
    def dump(self) -> Dump:
        return self.taps()


def variant(session: Session, single: Single, output: Dump | Captured, factor: str) -> Case:
    """The same input, run in another way. An engine that promises no equal bits need only pass again."""
    info, matched = session.engine.info, session.match(single.clip, output)
    ours, theirs = matched.dump.tensors, single.dump.tensors
    shared = ours.keys() & theirs.keys()
    same = {name for name in shared if np.array_equal(ours[name], theirs[name], equal_nan=True)}
    if changed := next((name for name in {**theirs, **ours} if name not in same), None):
        case = session.against.judge(single.clip, matched, info.names, Untapped(), minor=True)
        if (info.exact_batches if factor == BATCH else info.exact) or (
            case.failed and not single.case.failed
        ):
            case.problems.append(depends_on(changed, factor))
    else:
        case = Case("", single.case.rows, account=copy.deepcopy(single.case.account))
    case.name, case.minor = f"{single.clip.name}, whatever {factor}", True
    case.against_single = f"differs from {changed} on" if changed else "bit-identical"
    return case


def invariance_cases(session: Session, clip: Clip, other: Clip) -> Iterator[Case]:
    """Whether the result for `clip` depends on how the engine is run. `other` is another, longer input."""
    engine, info = session.engine, session.engine.info
    with engine.twin().started(engine.task) as fresh:
        single = replace(session, engine=fresh).single(clip, minor=True)
        _ = single.dump
    engine.begin(other)
    engine.run([other.source])
    engine.begin(clip)
    yield variant(session, single, engine.run([clip.source])[0], PREVIOUS_CALL)
    if info.batches:
        yield variant(session, single, engine.run([other.source, clip.source])[1], BATCH)
    if info.threads:
        with engine.twin(threads=1 if info.threads > 1 else 2).started(engine.task) as again:
            yield variant(session, single, again.run([clip.source])[0], THREADS)


class Batches:
    """Runs inputs together that have been judged alone."""

    def __init__(self, session: Session) -> None:
        self._session, self._members, self._cases = session, list[Single](), list[Case]()

    def add(self, single: Single) -> None:
        self._members.append(single)
        size = sum(value.nbytes for each in self._members for value in each.dump.tensors.values())
        if len(self._members) == _BATCH_INPUTS or size > _BATCH_BYTES:
            self.finish()

    def finish(self) -> list[Case]:
        members, session, started = self._members, self._session, time.monotonic()
        if len(members) < 2:
            return self._cases
        log(f"judging a batch of {len(members)}")
        self._members = []
        try:
            with waiting("running the engine"):
                outputs = session.engine.run([each.clip.source for each in members])
        except EngineCrash as crash:
            self._cases.append(session.crashed("the batch", crash))
            return self._cases
        cases = [variant(session, *each, BATCH) for each in zip(members, outputs, strict=True)]
        for single, case in zip(members, cases, strict=True):
            case.name = f"{single.clip.name}, in a batch of {len(members)}"
            case.seconds = (time.monotonic() - started) / len(cases)
        self._cases += cases
        return self._cases
