"""Finds taps among tensors by their values, a step at a time.

A match says only what a tensor is meant to be, and the judge says whether it is right. A wrong match on the way
cannot make a pass, since every step is judged from one match to the next. Only the output must be the true one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile

import numpy as np

from dumps.format import Array
from dumps.masks import blanked, mask_of
from parity.capture.candidates import Candidate, View, views
from parity.match.targets import Target, Targets, lengths

SURE, FURTHEST = 0.05, 0.25  # distances; an unrelated tensor is at 0.5 or more
MARGIN = 2.0  # how many times further the next tensor must be
_COPY = 2.0**-8  # two tensors this close are one, stored twice
_ALIKE = 0.9  # a cosine
_PATIENCE = 3  # such trials in a row that may come to nothing


@dataclass(frozen=True)
class Match:
    view: View
    distance: float


class Matcher:
    """With `ordered`, candidates come in the order in which they were computed. `named` taps are not sought."""

    most_tried = 4  # for a tap, when the step after it does not fit

    def __init__(self, targets: Targets, ordered: bool, named: Mapping[str, Array] | None = None) -> None:
        self.targets, self.ordered, self.named = targets, ordered, dict(named or {})
        self.taps = list(targets.shapes)
        self.output = self.taps[-1]
        self.candidates: list[Candidate] = []
        self.found: dict[str, Match] = {}
        self.doubts: dict[str, list[Match]] = {}  # taps that several tensors fit
        # Beside a named output, other tensors are more often something else than a faulty tap.
        self._furthest = SURE if self.output in self.named else FURTHEST
        self._values = {name: value for name, value in self.named.items() if self._usable(name, value)}
        self._patience = _PATIENCE

    def add(self, candidates: Sequence[Candidate]) -> None:
        """Seek the taps after the last sure one again, with these candidates too."""
        shapes = set(self.targets.shapes.values())
        fitting = [each for each in candidates if any(any(views(each, shape)) for shape in shapes)]
        if not fitting:
            return
        self.candidates += fitting
        sure = [tap for tap in self._stream if tap in self.found and self.found[tap].distance <= SURE]
        rest = self.taps[self.taps.index(sure[-1]) + 1 :] if sure else self.taps
        for tap in rest:
            if tap not in self.named:
                self._take(tap, None)
        previous: tuple[str, Target] | None = None
        for tap in rest:
            if tap in self.named or not self._worth_seeking(tap):
                previous = previous if tap in self.targets.constants else None
                continue
            expected = self.targets.expect(tap, self._given(previous))
            if tap in self.targets.constants:
                match = self._clear(self._ranked(tap, expected))
                self._take(tap, match if match and match.distance <= SURE else None)
                continue
            if previous and self.targets.replays:
                expected = self._reconsidered(*previous, tap, expected)
            self._take(tap, self._chosen(tap, expected))
            previous = tap, expected

    def finish(self) -> None:
        """No more candidates will come."""

    def cropped(self, tap: str) -> bool:
        """Padding rows are cut off, unless they reach the output: then they are the engine's result."""
        last, view = self.found.get(self.output), self.found[tap].view
        return not (
            last
            and last.view.extra
            and (view.shape[:-1], view.extra) == (last.view.shape[:-1], last.view.extra)
        )

    def tensors(self) -> dict[str, Array]:
        """The taps found."""
        return {
            tap: self._values[tap]
            if tap in self._values and self.cropped(tap)
            else self.found[tap].view.tensor(self.cropped(tap))
            for tap in self.taps
            if tap in self.found
        }

    # What has been found

    @property
    def _stream(self) -> list[str]:
        return [tap for tap in self.taps if tap not in self.targets.constants]

    def _usable(self, tap: str, value: Array) -> bool:
        fits = value.shape == self.targets.shapes[tap]
        return fits and bool(np.isfinite(blanked(value, mask_of(value))).all())

    def _take(self, tap: str, match: Match | None) -> None:
        self.found.pop(tap, None)
        self._values.pop(tap, None)
        if match:
            self.found[tap] = match
            if self._usable(tap, value := match.view.tensor()):
                self._values[tap] = value

    def _given(self, previous: tuple[str, Target] | None) -> dict[str, Array]:
        """The reference's own value stands in for a tap that was not found, so that no step is run twice."""
        if previous and previous[1].value is not None:
            return {previous[0]: previous[1].value} | self._values
        return self._values

    def _last_before(self, tap: str) -> Candidate | None:
        earlier = [name for name in self._stream[: self._stream.index(tap)] if name in self.found]
        return self.found[earlier[-1]].view.candidate if earlier else None

    # One tap

    def _views(self, tap: str) -> list[View]:
        """The tap before is among them, for a step may change nothing, by design or by a fault."""
        open_ = self.candidates
        if tap not in self.targets.constants and (last := self._last_before(tap)):
            taken = {match.view.candidate for name, match in self.found.items() if name != tap} - {last}
            open_ = [each for each in open_[open_.index(last) if self.ordered else 0 :] if each not in taken]
        return [view for each in open_ for view in views(each, self.targets.shapes[tap])]

    def _worth_seeking(self, tap: str) -> bool:
        fitting = {view.candidate for view in self._views(tap)}
        if tap in self.targets.constants or fitting != {self._last_before(tap)}:
            return bool(fitting)
        return self._stream[self._stream.index(tap) - 1] in self.found

    def _ranked(self, tap: str, expected: Target) -> list[Match]:
        matches = [Match(view, expected.distance(view)) for view in self._views(tap)]
        return sorted(matches, key=lambda match: (match.distance, abs(match.view.extra)))

    def _clear(self, ranked: Sequence[Match]) -> Match | None:
        """The nearest, if it is near and nothing else is about as near."""
        if not ranked or ranked[0].distance > self._furthest:
            return None
        return None if _rivals(ranked, MARGIN * ranked[0].distance) else ranked[0]

    def _chosen(self, tap: str, expected: Target) -> Match | None:
        self.doubts.pop(tap, None)
        ranked = list(dropwhile(partial(self._fits_another, tap, expected), self._ranked(tap, expected)))
        if not ranked or ranked[0].distance > self._furthest:
            return None
        if tap == self.output and self.ordered and not self.targets.cut_short:
            return self._last_form_of(ranked)
        is_output = tap == self.output and not self.ordered
        # With no order, nothing tells a right output from a slightly wrong one that was made of it.
        reach = max(MARGIN * ranked[0].distance, SURE * is_output)
        if rivals := _rivals(ranked, reach, 0.0 if is_output else _COPY):
            self.doubts[tap] = [ranked[0], *rivals]
            return None
        return ranked[0]

    def _fits_another(self, tap: str, expected: Target, match: Match) -> bool:
        """Where a tap is absent, a neighbour on the residual stream may be near enough to pass for it."""
        view, shapes = match.view, self.targets.shapes
        if match.distance > FURTHEST or (self.targets.replays and match.distance <= SURE):
            return False
        if not self.targets.replays:
            others = (name for name, shape in shapes.items() if shape == view.shape and name != tap)
            return any(
                MARGIN * self.targets.expect(name, {}).distance(view) < match.distance for name in others
            )
        for later in self._stream[self._stream.index(tap) + 1 :]:  # for as long as the steps lead towards it
            if shapes[later] != view.shape:
                break
            then = self.targets.expect(later, self._given((tap, expected)))
            if MARGIN * then.distance(view) < match.distance:
                return True
            if not _gap(then, view) < _gap(expected, view):
                break
            tap, expected = later, then
        return False

    def _last_form_of(self, ranked: Sequence[Match]) -> Match:
        """A program that has the right output and then scales it has the wrong one."""
        best = ranked[0].view.sample()[1]

        def alike(match: Match) -> bool:
            rows = match.view.sample()[1]
            with np.errstate(all="ignore"):
                cosines = np.abs((rows * best).sum(axis=-1)) / lengths(rows) / lengths(best)
            return match.distance <= FURTHEST or (
                match.view.extra >= 0 and np.nan_to_num(cosines).mean() > _ALIKE
            )

        same_graph = (
            each for each in ranked if each.view.candidate.graphs == ranked[0].view.candidate.graphs
        )
        return max(filter(alike, same_graph), key=lambda match: self.candidates.index(match.view.candidate))

    # After a fault

    def _reconsidered(self, before: str, its: Target, tap: str, expected: Target) -> Target:
        """A faulty step's result is far from what was expected, but the next step from it fits.

        So when `tap` does not fit, other tensors are tried for the tap `before` it. Returns what to expect then.
        """
        own, ranked = self.found.get(before), self._ranked(before, its)
        present = self._ranked(tap, expected)[0].distance
        if (own and own.distance <= SURE and present <= SURE) or (self._patience <= 0 and tap != self.output):
            return expected
        if self.ordered:
            ranked.sort(key=lambda match: self.candidates.index(match.view.candidate))
        others = [each for each in ranked if not own or each.view.candidate != own.view.candidate]
        trials = [(present, own, expected)]
        for other in [*others[: self.most_tried], *([None] if own else [])]:
            self._take(before, other)
            if (other is None or before in self._values) and self._views(tap):
                then = self.targets.expect(tap, self._given((before, its)))
                # One tensor that is far from both taps fits them both, if the step changes it little.
                apart = (
                    each
                    for each in self._ranked(tap, then)
                    if not (
                        other and other.distance > FURTHEST and each.view.candidate is other.view.candidate
                    )
                )
                trials.append((next((each.distance for each in apart), 1.0), other, then))
        best = min(trials, key=lambda trial: trial[0])
        better = best[0] <= self._in_place_of(own) and MARGIN * best[0] < present
        self._patience = _PATIENCE if better else self._patience - 1
        _, match, expected = best if better else trials[0]
        self._take(before, match)
        if match:
            self.doubts.pop(before, None)
        return expected

    def _in_place_of(self, own: Match | None) -> float:
        """How near another tensor must bring the next tap, to take the place of this one."""
        return self._furthest


def _rivals(ranked: Sequence[Match], reach: float, copy: float = _COPY) -> list[Match]:
    """Those within `reach` that are not copies of the nearest."""
    best = ranked[0].view

    @np.errstate(all="ignore")
    def differs(view: View) -> bool:
        if not copy:
            return not np.array_equal(view.tensor(), best.tensor(), equal_nan=True)
        ours, theirs = best.sample()[1], view.sample()[1]
        return not (np.linalg.norm(ours - theirs, axis=-1) / lengths(ours)).mean() <= copy

    return [match for match in ranked[1:] if match.distance <= reach and differs(match.view)]


def _gap(expected: Target, view: View) -> float:
    assert expected.value is not None
    at, rows = view.sample()
    return float(np.linalg.norm(expected.value.reshape(-1, view.shape[-1])[at] - rows))
