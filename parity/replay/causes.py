"""Find the hypothesis, or the pair of them, that brings a step's error down to the floor."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity.replay.catalogue import CATALOGUE
from parity.replay.fault import Change, Clues, Fault, Hypothesis, plain_exponents
from parity.replay.replay import Replay
from parity.replay.step import Memo, Step, finite_part
from parity.verdict.limits import Distance, limit_of
from parity.verdict.result import Cause, Row

_FAR = Distance(math.inf, math.inf, math.inf)
_SMALL_ERROR = 5e-3
_CLEARLY_BETTER = 0.9  # a later hypothesis must beat an earlier one by this, or noise would choose
_AT_THE_FLOOR = 0.2  # share of the limit at which nothing better is looked for
_LEADS = 2  # partial explanations that a second cause is sought for
_MOST_IN_VAIN = 3  # steps searched without result before the rest are only described


@dataclass(frozen=True)
class Trial:
    hypotheses: tuple[Hypothesis, ...]
    error: Distance
    share: float  # of the step's limit
    equals: tuple[Hypothesis, ...] = ()  # the same fault in other places, which no replay tells from it


class Search:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._limit = limit_of(step.floor)
        self.before = self._trial(())

    def find(self, hints: Sequence[Trial] = ()) -> Trial | None:
        for hint in hints:  # ports repeat a mistake in every layer
            moved = [self._moved(hypothesis) for hypothesis in hint.hypotheses]
            if all(moved):
                trial = self._trial([hypothesis for hypothesis in moved if hypothesis])
                if len(moved) > 1 and any(self._confirms(self._trial([one])) for one in trial.hypotheses):
                    continue
                rounds = any(hypothesis.fault.rounds for hypothesis in trial.hypotheses)
                if (rounds or trial.share <= _AT_THE_FLOOR) and self._confirms(trial):
                    return self._with_equals(trial)
        singles = self._improvements(self.before)
        if confirmed := self._first_confirmed(singles):
            return self._with_equals(confirmed)
        for lead in sorted(singles, key=lambda trial: trial.error.tensor)[:_LEADS]:
            pairs = [self._refitted(pair) for pair in self._improvements(lead)[:1]]
            if confirmed := self._first_confirmed(pairs):
                return confirmed
        return None

    def _with_equals(self, found: Trial) -> Trial:
        """Scaling a norm's gain can compute the same as scaling a later matrix, so every place is tried."""
        first = found.hypotheses[0]
        if len(found.hypotheses) > 1 or not first.label:
            return found
        rivals = list(self._trials(first.fault, self.before))
        for rival in rivals:
            found = rival if _better(rival, found) and self._confirms(rival) else found
        places = found.hypotheses[0].places.keys()
        equals = [
            rival.hypotheses[0]
            for rival in rivals
            if not rival.hypotheses[0].places.keys() & places
            and not _better(found, rival)
            and self._confirms(rival)
        ]
        return replace(found, equals=tuple(equals))

    def _moved(self, hypothesis: Hypothesis) -> Hypothesis | None:
        """A cause that was found in another step, as it would be in this one."""
        places = dict(hypothesis.fault.groups(self._step.ops)).get(hypothesis.label)
        return replace(hypothesis, places=places) if places and not hypothesis.fault.guess else None

    def _trial(self, hypotheses: Sequence[Hypothesis]) -> Trial:
        actual, output = self._step.actual, self._step.output(hypotheses)
        alike = actual.shape == output.shape and np.array_equal(np.isfinite(actual), np.isfinite(output))
        # A result that is all NaN, or all zeros, looks the same whatever made it.
        error = (
            self._step.floor.measure(finite_part(actual), finite_part(output))
            if alike and finite_part(actual).any()
            else _FAR
        )
        return Trial(tuple(hypotheses), error, error.share_of(self._limit))

    def _first_confirmed(self, trials: Sequence[Trial]) -> Trial | None:
        return next((trial for trial in trials[:3] if self._confirms(trial)), None)

    def _confirms(self, trial: Trial) -> bool:
        """The engine is an honest implementation of the faulty step, and far closer to it than to the truth."""
        gain = self.before.share / max(trial.share, 1e-12)
        if not gain > 1.2:
            return False
        share = trial.error.share_of(limit_of(self._step.floor_under(trial.hypotheses)))
        if any(hypothesis.fault.rounds for hypothesis in trial.hypotheses):
            # Rounding noise that the engine does not share would add to the error, never take from it.
            without = self._trial(
                [hypothesis for hypothesis in trial.hypotheses if not hypothesis.fault.rounds]
            )
            return share <= 0.25 and trial.error.tensor <= 0.8 * without.error.tensor
        return (share <= 0.4 and gain >= 3) or (share <= 1 and gain >= 10)

    def _improvements(self, start: Trial) -> list[Trial]:
        """Every further hypothesis that lowers the error, best first."""
        found: list[Trial] = []
        for fault in self._faults(start):
            for trial in self._trials(fault, start):
                if min(
                    trial.share / start.share, trial.error.tensor / start.error.tensor
                ) < _CLEARLY_BETTER or (start.share == math.inf > trial.share):
                    place = next((i for i, t in enumerate(found) if _better(trial, t)), len(found))
                    found.insert(place, trial)
                    if trial.share <= _AT_THE_FLOOR:
                        return found
        return found

    def _faults(self, start: Trial) -> list[Fault]:
        faults = [fault for fault in CATALOGUE if fault.provable]
        if self._step.actual.shape != self._step.output(start.hypotheses).shape:
            return [fault for fault in faults if fault.reshapes]
        if start.share == math.inf:
            return [fault for fault in faults if fault.rounds]
        small = start.error.tensor < _SMALL_ERROR
        return sorted(faults, key=lambda fault: fault.subtle != small)

    def _trials(self, fault: Fault, start: Trial) -> Iterator[Trial]:
        """For each place where the fault could be, the trial of its best value."""
        known = start.hypotheses
        for label, places in fault.groups(self._step.ops):
            blank = Hypothesis(fault, None, label, places)
            if any((other.fault, other.label) == (fault, label) and not fault.guess for other in known):
                continue
            values = (
                fault.guess(blank.op, self._clues(known, blank)) if fault.guess else fault.usual(blank.op)
            )
            best = None
            for value in values:
                trial = self._trial([*known, replace(blank, value=value)])
                best = trial if best is None or _better(trial, best) else best
            if best and fault.neutral and best.share > _AT_THE_FLOOR:
                best = self._fitted(best, len(known))
            if best:
                yield best

    def _clues(self, known: Sequence[Hypothesis], blank: Hypothesis) -> Clues:
        probes = iter(range(1 << 20))

        def probe(change: Change) -> np.ndarray:
            hypothesis = replace(
                blank, fault=replace(blank.fault, change=change), value=("probe", next(probes))
            )
            return self._step.output([*known, hypothesis])

        return Clues(self._step.actual, self._step.output(known), probe)

    def _refitted(self, pair: Trial) -> Trial:
        """Each value was fitted while the other fault was still in the error."""
        for index in (0, 1, 0, 1):
            if pair.hypotheses[index].fault.neutral and pair.share > _AT_THE_FLOOR / 2:
                pair = self._fitted(pair, index)
        # The two fits lean on each other in their last digits.
        for tolerance in (1e-2, 1e-3, 1e-4):
            tidy = self._trial([_tidied(hypothesis, tolerance) for hypothesis in pair.hypotheses])
            if not _better(pair, tidy):
                return tidy
        return pair

    def _fitted(self, trial: Trial, index: int) -> Trial:
        """Least squares on one hypothesis's value, by secant steps from the value that changes nothing."""
        hypothesis, others = trial.hypotheses[index], list(trial.hypotheses)
        assert hypothesis.fault.neutral

        def at(value: float) -> list[Hypothesis]:
            return [*others[:index], replace(hypothesis, value=value), *others[index + 1 :]]

        target = self._step.actual.astype(np.float64).ravel()
        last = (
            hypothesis.fault.neutral(hypothesis.op),
            self._step.output(others[:index] + others[index + 1 :]).ravel(),
        )
        value, best, unexplained = hypothesis.value, trial, float(np.linalg.norm(target - last[1]))
        for _ in range(6):
            output = self._step.output(at(value)).ravel()
            if value == last[0] or output.shape != target.shape:
                break
            slope, residual = (output - last[1]) / (value - last[0]), target - output
            if not 0 < (size := float(np.linalg.norm(slope))) < math.inf:
                break
            move = float(residual @ slope) / size**2
            left = float(np.linalg.norm(residual - move * slope))
            if left > _CLEARLY_BETTER * unexplained:
                break
            last, value = (value, output), _fewest_digits(value + move, 0.1 * left / size)
            candidate = self._trial(at(value))
            best = candidate if _better(candidate, best) else best
        return best


def _better(trial: Trial, other: Trial) -> bool:
    """The whole error decides, unless it is the same: then the worst frame or channel does."""
    if trial.error.tensor < _CLEARLY_BETTER * other.error.tensor:
        return True
    return trial.error.tensor <= other.error.tensor and trial.share < 0.5 * other.share


def _tidied(hypothesis: Hypothesis, tolerance: float) -> Hypothesis:
    if not hypothesis.fault.neutral:
        return hypothesis
    departure = abs(hypothesis.value - hypothesis.fault.neutral(hypothesis.op))
    scale = min(departure, abs(hypothesis.value))
    return replace(hypothesis, value=_fewest_digits(hypothesis.value, tolerance * scale))


def _fewest_digits(value: float, tolerance: float) -> float:
    roundings = [0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 10))]
    return next((rounded for rounded in roundings if abs(rounded - value) <= tolerance), value)


def explain(replay: Replay, memo: Memo | None = None, rows: Sequence[Row] | None = None) -> dict[str, Trial]:
    """Give each independent failing row its cause, or say that none was found."""
    memo, causes, in_vain = memo or Memo(), dict[str, Trial](), 0
    for row in replay.rows if rows is None else rows:
        if row.status != "fail" or row.follows or row.name not in replay.engine.tensors:
            continue
        if in_vain >= _MOST_IN_VAIN:
            row.description = (
                f"{row.description}; no cause was sought, after {in_vain} earlier steps had none"
            )
            continue
        step, row.searched = Step(replay, row.name, memo), True
        search = Search(step)
        hints = {tuple(h.key for h in trial.hypotheses): trial for trial in causes.values()}
        if trial := search.find(list(hints.values())):
            causes[row.name] = trial
            said = "; or, equally, ".join(
                [", and ".join(map(str, trial.hypotheses)), *map(str, trial.equals)]
            )
            faults = [hypothesis.fault.name for hypothesis in trial.hypotheses]
            row.cause = Cause(said, _change(search.before, trial), faults)
        else:
            in_vain += 1
            row.description = "; ".join([row.description or "", *step.remarks()])
    return causes


def _change(before: Trial, after: Trial) -> str:
    if before.share == math.inf:
        return plain_exponents(f"error {after.error.tensor:.2g} once replayed so")
    part = max(range(3), key=lambda i: before.error.parts[i] / max(after.error.parts[i], 1e-300))
    part = 0 if before.error.tensor > 3 * after.error.tensor else part
    name = ("error", "worst frame's error", "worst channel's error")[part]
    return plain_exponents(f"{name} {before.error.parts[part]:.2g} -> {after.error.parts[part]:.2g}")
