"""The last step of a run: why each case failed. The verdict stands, whatever happens here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from parity.cache import Cache
from parity.capture.candidates import Candidate
from parity.causes.budget import Budget
from parity.progress import log, waiting
from parity.verdict.result import Case, Row

if TYPE_CHECKING:
    from parity.replay.replay import Replay

_OF_A_PRECISION = {"tap rounded", "activations rounded"}  # the faults that a coarser one consists of


@dataclass(frozen=True)
class Failure:
    """A case whose cause is still to be sought."""

    case: Case
    replay: Callable[[], Replay]
    store: Cache | None = None
    key: str = ""
    explain: Callable[[Budget], None] | None = None  # of a graph, which shows more than its taps


def explain(failures: list[Failure], budget: Budget) -> None:
    """Each is taken off the list, which frees its tensors. Ctrl-C only ends the search."""
    unexplained = [each for each in failures if not all(row.cause for row in each.case.failures)]
    failures[:] = unexplained if budget.left else []
    if failures:
        log("seeking the causes; Ctrl-C skips this")
    while failures:
        try:
            if failures[0].explain:
                failures[0].explain(budget)
            elif budget.left > 0:
                _explain(failures[0], budget)
            else:
                _give_up(failures[:1], "none was sought, as --cause-budget was spent")
        except KeyboardInterrupt:
            _give_up(failures, "none found; the search was interrupted")
            del failures[1:]
        except Exception as error:
            _give_up(failures[:1], f"none found; the search broke off ({error!r})")
        del failures[0]


def _explain(failure: Failure, budget: Budget) -> None:
    case, store, before = failure.case, failure.store, budget.left
    if store and (kept := store.recall(failure.key)) and kept["spent"] <= budget.left:
        case.rows[:], case.narrowed = map(Row.restored, kept["rows"]), kept["narrowed"]
        coarser = kept["coarser"]
        budget.left -= kept["spent"]
    else:
        from parity.causes.naming import name_causes, widen_ids

        replay = failure.replay()
        replay.rows = case.rows[: len(replay.taps)]
        _narrow(failure, replay)
        causes = name_causes(replay, budget)
        if budget.left >= 0:
            widen_ids(replay, causes)
        faults = {fault for row in case.rows if row.cause for fault in row.cause.faults}
        coarser = replay.coarser_precision() if faults <= _OF_A_PRECISION else None
        for row in case.failures if coarser else ():
            row.cause = row.no_cause = None  # they are only pieces of that one finding
        if store and not any(row.unfinished for row in case.rows):
            rows, spent = list(map(asdict, case.rows)), before - budget.left
            store.keep(
                failure.key, {"rows": rows, "narrowed": case.narrowed, "coarser": coarser, "spent": spent}
            )
    if coarser:
        case.if_no_cause.append(
            f"the errors are of the size of rounding to {coarser}; "
            f"if the engine is meant to round so, it passes with --precision {coarser}"
        )


def _narrow(failure: Failure, replay: Replay) -> None:
    from parity.causes.narrowing import narrowed

    case, others = failure.case, [Candidate(*each) for each in replay.engine.unknown.items()]
    name = case.first_bad.name if case.first_bad else ""
    if name in replay.engine.tensors and name in replay.floors and others:
        with waiting(f"seeking the first wrong operation in {name}"):
            case.narrowed = narrowed(replay, name, others)


def _give_up(failures: Sequence[Failure], why: str) -> None:
    for row in (row for each in failures for row in each.case.failures if row.shape is not None):
        row.no_cause = None if row.cause else row.no_cause or why
