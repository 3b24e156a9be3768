"""Find the hypothesis, or the pair of them, that brings a step's error down to the floor."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations, groupby

import numpy as np

from dumps.reference.ops import Activation, Attention, FrontEnd, Input, Result
from parity.causes.front_end import Solver
from parity.causes.step import Step, finite_part
from parity.faults.catalogue import SOUGHT
from parity.faults.fault import Change, Clues, Fault, Hypothesis
from parity.verdict.limits import FLOAT32_ROUNDING, Distance, distance, limit_of

_FAR = Distance(math.inf, math.inf, math.inf)
_SMALL_ERROR = 5e-3
_CLEARLY_BETTER = 0.9  # a later hypothesis must beat an earlier one by this, or noise would choose
_AT_THE_FLOOR = 0.2  # share of the limit at which nothing better is looked for
_MOST_TOGETHER = 3
_LEADS = 2  # partial explanations that a second cause is sought for
_ALL_BUT_NOISE = 30  # an error that falls this many times leaves no room for an imitation
_MATTERS = 1e-5  # beside a rounding to f16, which is 50 times that
_NOISE_MARGIN = 1.5
_PROMISING = 0.02  # share of the error on a few frames that a hypothesis must point along


@dataclass(frozen=True)
class Trial:
    hypotheses: tuple[Hypothesis, ...]
    error: Distance
    share: float  # of the step's limit
    equals: tuple[Hypothesis, ...] = ()  # the same fault in other places, which no replay tells from it


class Search:
    def __init__(self, step: Step, noise: float) -> None:
        """`noise` is how many floors the engine is from the reference where it has no fault."""
        self._step, self._noise = step, noise
        self._limit = limit_of(step.floor)
        self.before = self._trial(())
        self.untried = self._faults(self.before)
        self.closest: Trial | None = None  # it explains most of the error, and may only imitate the cause

    def find(self, hints: Sequence[Trial] = (), advance: Callable[[], None] = lambda: None) -> Trial | None:
        for hint in hints:  # ports repeat a mistake in every layer
            moved = [self._moved(hypothesis) for hypothesis in hint.hypotheses]
            if all(moved):
                trial = self._trial([hypothesis for hypothesis in moved if hypothesis])
                if len(moved) > 1 and any(self._confirms(self._trial([one])) for one in trial.hypotheses):
                    continue
                rounds = any(hypothesis.fault.rounds for hypothesis in trial.hypotheses)
                if (rounds or trial.share <= _AT_THE_FLOOR) and self._confirms(trial):
                    return self._with_equals(trial)
        if together := self._common_together([each.fault for hint in hints for each in hint.hypotheses]):
            return together
        singles = self._improvements(self.before, advance)
        if confirmed := self._first_confirmed(singles):
            return self._with_equals(confirmed)
        if solved := self._front_end():
            return solved
        for lead in sorted(singles, key=lambda trial: trial.error.tensor)[:_LEADS]:
            pairs = [self._refitted(pair) for pair in self._improvements(lead)[:1]]
            if confirmed := self._first_confirmed(pairs):
                return confirmed
        return None

    def _front_end(self) -> Trial | None:
        op = next((each for each in self._step.ops.values() if isinstance(each, FrontEnd)), None)
        if op and len(self._step.span) == 1 and np.isfinite(self._step.actual).all():
            with _overlooking_errors():
                return self._first_confirmed(
                    [self._trial(Solver(op, self._step.actual, self._step.budget).solve())]
                )
        return None

    def _common_together(self, likely: Sequence[Fault]) -> Trial | None:
        """Shipping runtimes have several common faults in one step. Each is taken at a usual value, with no fitting."""
        if self.before.share == math.inf:
            return None
        with _overlooking_errors():
            found = self.before
            common = [
                replace(blank, value=value)
                for fault in sorted(self._faults(found), key=lambda fault: fault not in likely)
                if fault.common and not fault.guess
                for blank in list(fault.places(self._step.ops))[:1]
                for value in fault.usual(blank.op)[:1]
            ]
            for _ in range(_MOST_TOGETHER):
                taken = {each.fault.on for each in found.hypotheses if each.fault.on is Activation}
                open_ = (
                    each for each in common if each not in found.hypotheses and each.fault.on not in taken
                )
                more = ([*found.hypotheses, each] for each in open_)
                trials = [self._trial(each) for each in more if self._promising(each, found)]
                best = reduce(lambda best, trial: trial if _better(trial, best) else best, trials, found)
                if not best.error.tensor < _CLEARLY_BETTER * found.error.tensor:
                    break
                found = best
            if len(found.hypotheses) > 1 and self._confirms(found):
                return found
        return None

    def _with_equals(self, found: Trial) -> Trial:
        """Scaling a norm's gain can compute the same as scaling a later matrix, so every place is tried."""
        first = found.hypotheses[0]
        if len(found.hypotheses) > 1 or not first.role:
            return found
        blanks = first.fault.places(self._step.ops)
        rivals = [trial for blank in blanks for trial in self._trials(blank, self.before)]
        for rival in rivals:
            found = rival if _better(rival, found) and self._confirms(rival) else found
        role, tap = found.hypotheses[0].where
        as_good = (each.hypotheses[0] for each in rivals if not _better(found, each) and self._confirms(each))
        equals = [each for each in as_good if each.role not in ("", role) and each.tap == tap]
        return replace(found, equals=tuple(equals))

    def _moved(self, hypothesis: Hypothesis) -> Hypothesis | None:
        """A cause that was found in another step, as it would be in this one."""
        fault = hypothesis.fault
        tap = self._step.tap if fault.on is Result else ""
        blank = next(
            (each for each in fault.places(self._step.ops) if each.where == (hypothesis.role, tap)), None
        )
        return (
            replace(blank, value=hypothesis.value)
            if blank and (fault.on is Attention or not fault.guess)
            else None
        )

    def _trial(self, hypotheses: Sequence[Hypothesis]) -> Trial:
        actual, output = self._step.actual, self._step.output(hypotheses)
        alike = actual.shape == output.shape and np.array_equal(np.isfinite(actual), np.isfinite(output))
        # A result that is all NaN, or all zeros, looks the same whatever made it.
        telling = alike and finite_part(actual).any()
        error = self._step.floor.measure(finite_part(actual), finite_part(output)) if telling else _FAR
        return Trial(tuple(hypotheses), error, error.share_of(self._limit))

    def _first_confirmed(self, trials: Sequence[Trial]) -> Trial | None:
        return next((trial for trial in trials[:3] if self._confirms(trial)), None)

    def _confirms(self, trial: Trial) -> bool:
        """The engine is an honest implementation of the faulty step, and far closer to it than to the truth."""
        gain = self.before.share / max(trial.share, 1e-12)
        if not gain > 1.2:
            return False
        floor = self._step.floor_under(trial.hypotheses)
        share = trial.error.share_of(limit_of(floor))
        if any(hypothesis.fault.rounds for hypothesis in trial.hypotheses):
            # Rounding noise that the engine does not share would add to the error, never take from it.
            without = self._trial(
                [hypothesis for hypothesis in trial.hypotheses if not hypothesis.fault.rounds]
            )
            # A fault too small to matter can still tip a few values to the engine's side of a rounding step.
            sizes = (distance(self._step.output([each]), self._step.expected) for each in without.hypotheses)
            reshapes = any(each.fault.reshapes for each in without.hypotheses)
            lowers = share <= 0.25 and trial.error.tensor <= 0.8 * without.error.tensor
            return lowers and (reshapes or all(size.tensor > _MATTERS for size in sizes))
        # A fitted value can imitate another fault, but then more than the engine's own noise remains.
        only_noise = trial.error.tensor <= _NOISE_MARGIN * self._noise * floor.tensor
        if share <= 0.4 and gain >= 3 and only_noise:
            return True
        # Each of several faults must earn that fall itself, or one could ride on another's.
        others = combinations(trial.hypotheses, len(trial.hypotheses) - 1)
        falls = (self._trial(rest).share >= _ALL_BUT_NOISE * trial.share for rest in others)
        return share <= 1 and gain >= _ALL_BUT_NOISE and all(falls)

    def _improvements(self, start: Trial, advance: Callable[[], None] = lambda: None) -> list[Trial]:
        """Every further hypothesis that lowers the error, best first."""
        found: list[Trial] = []
        for blank in self._likeliest_first(start, advance):
            for trial in self._trials(blank, start):
                gain = min(trial.share / start.share, trial.error.tensor / start.error.tensor)
                if gain < _CLEARLY_BETTER or (start.share == math.inf > trial.share):
                    place = next((i for i, t in enumerate(found) if _better(trial, t)), len(found))
                    found.insert(place, trial)
                    if (
                        found[0].error.tensor < min(self.before.error.tensor / 3, 0.3)
                        and not start.hypotheses
                    ):
                        self.closest = found[0]
                    if trial.share <= _AT_THE_FLOOR and self._confirms(trial):
                        return found
        return found

    def _likeliest_first(self, start: Trial, advance: Callable[[], None]) -> Iterator[Hypothesis]:
        """Each fault in its widest places, and only then the faults of single steps of a span."""
        narrow = []
        for fault in self._faults(start):
            with _overlooking_errors():
                places = list(fault.places(self._step.ops))
                narrow += [blank for blank in places if blank.in_span]
                yield from (blank for blank in places if not blank.in_span)
            if not start.hypotheses and not any(blank.fault is fault for blank in narrow):
                self.untried.remove(fault)
                advance()
        for fault, blanks in groupby(narrow, lambda blank: blank.fault):
            yield from blanks
            if not start.hypotheses:
                self.untried.remove(fault)
                advance()

    def _faults(self, start: Trial) -> list[Fault]:
        faults = SOUGHT
        if self._step.actual.shape != self._step.output(start.hypotheses).shape:
            return [fault for fault in faults if fault.reshapes]
        if start.share == math.inf:
            return [fault for fault in faults if fault.rounds]
        small, costly = start.error.tensor < _SMALL_ERROR, len(self._step.span) > 2
        return sorted(
            faults,
            key=lambda fault: (fault.on is not Input, costly and not fault.common, fault.subtle != small),
        )

    def _trials(self, blank: Hypothesis, start: Trial) -> Iterator[Trial]:
        """The trial of a fault's best value in one place, if it could be there."""
        known, fault = start.hypotheses, blank.fault
        if any((other.fault, other.where) == (fault, blank.where) and not fault.guess for other in known):
            return
        with _overlooking_errors():
            values = (
                fault.guess(blank.op, self._clues(known, blank)) if fault.guess else fault.usual(blank.op)
            )
            tried = [[*known, replace(blank, value=value).plainest] for value in values]
            best = None
            for hypotheses in tried:
                if self._promising(hypotheses, start):
                    trial = self._trial(hypotheses)
                    best = trial if best is None or _better(trial, best) else best
            if best and best.hypotheses[-1].fault.neutral and best.share > _AT_THE_FLOOR / 2:
                best = self._fitted(best, len(known))
            if best:
                yield best

    def _promising(self, hypotheses: Sequence[Hypothesis], start: Trial) -> bool:
        """Whether, on a few frames, the last hypothesis points along the error that the others leave."""
        step, fault = self._step, hypotheses[-1].fault
        if not step.few or fault.on is Result or start.error.tensor < 3 * step.floor.tensor:
            return True
        so_far = step.output(start.hypotheses)[step.few.frames]
        if (previewed := step.preview(hypotheses)).shape != so_far.shape:
            return False
        error, direction = (step.actual[step.few.frames] - so_far).ravel(), (previewed - so_far).ravel()
        return bool((error @ direction) ** 2 > _PROMISING * (error @ error) * (direction @ direction))

    def _clues(self, known: Sequence[Hypothesis], blank: Hypothesis) -> Clues:
        probes = iter(range(1 << 20))

        def probe(change: Change) -> np.ndarray:
            hypothesis = replace(
                blank, fault=replace(blank.fault, change=change), value=("probe", next(probes))
            )
            return self._step.output([*known, hypothesis])

        def output(value: object) -> np.ndarray:
            return self._step.output([*known, replace(blank, value=value)])

        return Clues(
            self._step.actual, self._step.output(known), probe, output, list(self._step.ops.values())
        )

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
        if (
            best is not trial
            and (tidy := _tidied(best.hypotheses[index], 1e-5).value) != best.hypotheses[index].value
        ):
            candidate = self._trial(at(tidy))
            return best if _better(best, candidate) else candidate
        return best


@contextlib.contextmanager
def _overlooking_errors() -> Iterator[None]:
    """A fault that cannot be computed on this input is not its cause."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (LookupError, ValueError, RuntimeError, ArithmeticError, StopIteration):
        pass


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
    tolerance = max(tolerance, FLOAT32_ROUNDING * abs(value))  # the engine holds it in float32
    roundings = [0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 10))]
    return next((rounded for rounded in roundings if abs(rounded - value) <= tolerance), value)
