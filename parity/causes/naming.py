"""Give each failing step its cause. Nothing here changes a verdict, not even by failing."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.causes.budget import Budget, BudgetSpent
from parity.causes.search import Search, Trial
from parity.causes.step import Memo, Step, new_memo
from parity.faults import allowances
from parity.faults.fault import Hypothesis, plain_exponents
from parity.progress import log, waiting
from parity.replay.replay import Replay
from parity.verdict.align import some
from parity.verdict.limits import limit_of
from parity.verdict.result import Cause, Row

_MOST_IN_VAIN = 3  # steps searched without result before the rest are only described
_USUAL_NOISE = 2.0  # floors, for an engine that has no passing step to show its own


def name_causes(
    replay: Replay,
    budget: Budget,
    memo: Memo | None = None,
    rows: Sequence[Row] | None = None,
    most_in_vain: int = _MOST_IN_VAIN,
) -> dict[str, Trial]:
    """Search the independent failing rows, or those of `rows`, and write into each what was found."""
    memo, causes, in_vain = new_memo() if memo is None else memo, dict[str, Trial](), 0
    rows = [
        row
        for row in (replay.rows if rows is None else rows)
        if row.status == "fail" and not (row.follows or row.cause)
    ]
    rows = [row for row in rows if row.name in replay.engine.tensors and row.name in replay.floors]
    for row in rows:
        if in_vain >= most_in_vain:
            row.no_cause = f"none was sought, after {in_vain} earlier steps had none"
            continue
        step = Step(replay, row.name, memo, budget)
        search = Search(step, _noise(replay))
        try:
            hints = {tuple(h.key for h in trial.hypotheses): trial for trial in causes.values()}
            with waiting(f"seeking the cause in {row.name}", len(search.untried)) as advance:
                trial = search.find(list(hints.values()), advance)
            if trial:
                causes[row.name] = trial
                row.cause = _cause(trial, search.before, row.name)
            else:
                in_vain += 1
                row.no_cause = "none found; no fault that was measured or tried reproduces this error"
                row.description = "; ".join([row.description or "", *step.remarks()])
        except BudgetSpent:
            left = [fault.name for fault in search.untried]
            untried = f"{len(left)} faults: {some(left)}" if left else "pairs of faults"
            row.no_cause = f"none found within --cause-budget; left untried were {untried}"
            row.unfinished = True
        except Exception as error:  # the verdict stands, whatever went wrong here
            in_vain += 1
            row.no_cause, row.unfinished = f"none found; the search broke off ({error!r})", True
        if not row.cause and (closest := search.closest):
            row.closest = str(_cause(closest, search.before, row.name))
    return causes


def _noise(replay: Replay) -> float:
    """How many floors the engine is from the reference in its passing steps."""
    passing = (row for row in replay.rows if row.status == "pass" and row.name != replay.model.taps[0])
    ratios = [row.error.tensor / row.floor.tensor for row in passing if row.error and row.floor]
    return max([1.0, *ratios]) if len(ratios) > 1 else _USUAL_NOISE


def _cause(trial: Trial, before: Trial, tap: str) -> Cause:
    said = "; or, equally, ".join([", and ".join(map(str, trial.hypotheses)), *map(str, trial.equals)])
    faults = [hypothesis.fault.name for hypothesis in trial.hypotheses]
    return Cause(
        said, _evidence(before, trial), faults, [allowances.id_of(each, tap) for each in trial.hypotheses]
    )


def _evidence(before: Trial, after: Trial) -> str:
    if before.share == math.inf:
        return plain_exponents(f"error {after.error.tensor:.2g} once replayed so")
    part = max(range(3), key=lambda i: before.error.parts[i] / max(after.error.parts[i], 1e-300))
    part = 0 if before.error.tensor > 3 * after.error.tensor else part
    name = ("error", "worst frame's error", "worst channel's error")[part]
    return plain_exponents(f"{name} {before.error.parts[part]:.2g} -> {after.error.parts[part]:.2g}")


def widen_ids(replay: Replay, causes: dict[str, Trial]) -> None:
    """An id names its tap, unless the engine has that fault wherever it fits."""
    found: dict[str, tuple[Hypothesis, set[str]]] = {}
    for tap, trial in causes.items():
        for hypothesis in (each for each in trial.hypotheses if not each.tap):
            found.setdefault(allowances.id_of(hypothesis), (hypothesis, set()))[1].add(tap)
    for wide, (hypothesis, taps) in found.items():
        others = [row for row in replay.rows if row.floor and row.error and row.name not in taps]
        others = [row for row in others if row.cause or row.status == "pass"]
        if others and not hypothesis.fault.reshapes:
            log(f"checking where else {wide} holds")
            changed = replay.model.run(
                replace(replay.request, edits=[hypothesis.edit, *replay.request.edits])
            )
            if not all(_unharmed(replay, row, changed[row.name]) for row in others):
                continue
        for row in (row for row in replay.rows if row.name in taps and row.cause):
            assert row.cause
            row.cause.ids = [
                wide if each == allowances.id_of(hypothesis, row.name) else each for each in row.cause.ids
            ]


def _unharmed(replay: Replay, row: Row, changed: np.ndarray) -> bool:
    floor = replay.floors[row.name]
    against = replay.expected[row.name] if row.cause else replay.engine.tensors[row.name]
    return floor.measure(against, changed).within(limit_of(floor))
