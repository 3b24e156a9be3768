"""Finds taps among values that nothing has rounded. The step after a tap then tells whether that is the right one."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from parity.capture.candidates import Candidate, View, views
from parity.graph.values import Leaf, ancestry
from parity.match.matching import FURTHEST, SURE, Match, Matcher
from parity.match.targets import ReplayedTargets, Target
from parity.verdict.limits import distance

_MOST_TRIED, _LOOK_AHEAD, _MOST_AHEAD = 8, 3, 32
_EXACT = 1e-4  # a distance, by steps in float32
_BETTER = 3  # how many times nearer the next tap must come


class ExactMatcher(Matcher):
    targets: ReplayedTargets
    most_tried = _MOST_TRIED

    _all: Sequence[Candidate] = ()  # with those that have too few rows for any tap

    def add(self, candidates: Sequence[Candidate]) -> None:
        self._all = [*self._all, *candidates]
        super().add(candidates)

    def end_at(self, view: View) -> None:
        """Where the output is, if that is known beforehand."""
        self._take(self.output, Match(view, 1.0))

    def finish(self) -> None:
        self._take_any_output()
        lost = [tap not in (*self.found, *self.named) for tap in self._stream]
        if any(map(all, pairwise(lost))):
            self._take_by_weights()
        for tap, then in zip(self._stream, self._stream[1:], strict=False):
            if tap in self.found and self.found[tap].view.candidate.role.kind != "Leaf":
                self._take_last_form(tap, then)
        for number, tap in reversed(list(enumerate(self.taps))):
            later = (
                each
                for each in self.taps[number + 1 :]
                if each in self.found and each not in self.targets.constants
            )
            if (
                tap not in (*self.found, *self.named)
                and (then := next(later, ""))
                and self.found[then].distance > _EXACT
            ):
                self._take_what_leads_to(tap, then)

    def _in_place_of(self, own: Match | None) -> float:
        """An input that is right stays the tap: what the graph does to it belongs to the next step."""
        if own and own.distance <= _EXACT:
            return -1 if own.view.candidate.role.kind == "Leaf" else _EXACT
        return super()._in_place_of(own)

    def _take_any_output(self) -> None:
        """A result that resembles nothing is still the output, unless it is an earlier tap."""
        own = self.found.get(self.output)
        if (
            not self.found
            or self.output in self.named
            or self.targets.cut_short
            or (own and own.distance <= _EXACT)
        ):
            return
        last = self._all[-1]
        if any(match.view.candidate is last and match.distance <= SURE for match in self.found.values()):
            return
        if not own or (
            _reads(last, own.view.candidate) and last.value.shape == own.view.candidate.value.shape
        ):
            self._take(self.output, next(self._however_far(last, self.output), own))

    def _however_far(self, candidate: Candidate, tap: str) -> Iterator[Match]:
        shape = self.targets.shapes[tap]
        of_its_width = [View(candidate, shape)] * (candidate.value.shape[-1] == shape[-1])
        return (Match(view, 1.0) for view in list(views(candidate, shape)) or of_its_width)

    def _take_by_weights(self) -> None:
        """Where step after step is far off, a block ends at the first tensor that all its weights have gone into."""
        for tap in self._stream[1:-1]:
            start, own = self._last_before(tap), self.found.get(tap)
            if not (start and self.targets.table.ends_block(tap)) or (own and own.distance <= _EXACT):
                continue
            wanted, most = set(self.targets.modules(tap)), 0
            for each in (
                self.candidates[self.candidates.index(start) + 1 :][:_MOST_AHEAD]
                if start in self.candidates and wanted
                else ()
            ):
                leaves = (value for value in ancestry(each.of, start.of) if isinstance(value, Leaf))
                names = {name for leaf in leaves for name in self.targets.names_of(leaf)}
                own_names = [name for name in names if name.rpartition(".")[0] in wanted]
                if most and len(own_names) == most:  # else it has added a bias that was still to come
                    break
                whole = wanted <= {name.rpartition(".")[0] for name in names}
                if whole and (match := next(self._however_far(each, tap), None)):
                    self._take(tap, match)
                    most = len(own_names)

    def _take_last_form(self, tap: str, then: str) -> None:
        """The program may have done something more to a right value, before the next step reads it."""
        own, later = self.found[tap], self.found.get(then)
        best, least = own, None
        for other in self._further_forms(tap):
            if not np.isfinite(other.view.rows).all() and tap in self._values:
                best = other
                break
            if (
                later
                and other.view.extra == later.view.extra != own.view.extra
                and other.distance <= FURTHEST
            ):
                best = other
            elif later and not np.array_equal(other.view.tensor(), own.view.tensor()):
                least = self._misfit(tap, own, then) if least is None else least
                misfit = self._misfit(tap, other, then)
                # A norm's result gives the next norm nearly the same, so a far value must mend a gross error wholly.
                mends = other.distance <= FURTHEST or (later.distance > SURE and misfit <= _EXACT)
                best, least = (other, misfit) if mends and _BETTER * misfit < least else (best, least)
        self._take(tap, best)

    def _further_forms(self, tap: str) -> Iterator[Match]:
        """Those that are computed from it with no weight, and through which alone it goes on."""
        own, taken = self.found[tap].view.candidate, {match.view.candidate for match in self.found.values()}
        first = self.candidates.index(own) if own in self.candidates else len(self.candidates)
        for place, other in enumerate(self.candidates[first + 1 : first + 1 + _MOST_TRIED], first + 1):
            onward = self.candidates[place + 1 : place + 1 + _LOOK_AHEAD]
            if (
                other not in taken
                and other.role.weight is own.role.weight
                and _reads(other, own)
                and onward
                and not any(_reads(each, own, other) for each in onward)
            ):
                for view in views(other, self.targets.shapes[tap]):
                    yield Match(view, self._expected(tap).distance(view))

    def _take_what_leads_to(self, tap: str, then: str) -> None:
        """A tap that is far off is still the tensor from which the next one follows."""
        if (without := self._misfit(tap, None, then)) <= _EXACT:
            return
        end, taken = self.found[then].view.candidate, {match.view.candidate for match in self.found.values()}
        starts = [value for each in taken - {end} for value in each.of]
        behind = set(ancestry(end.of, starts))
        open_ = [each for each in self._all if each not in taken and each.of[0] in behind]
        tried = [match for each in open_ for match in self._however_far(each, tap)]
        likeliest = sorted(tried, key=lambda match: match.view.extra == 0)[: -1 - _MOST_TRIED : -1]
        misfits = [self._misfit(tap, each, then) for each in likeliest]
        if misfits and _BETTER * min(misfits) < min(without, _EXACT):
            self._take(tap, likeliest[misfits.index(min(misfits))])
        elif tried and tap not in self.targets.constants and not self._has_weights(tap, then):
            # Then it is where the last weight before the next tap was used.
            self._take(
                tap,
                next((each for each in tried if each.view.candidate.role.weight is end.role.weight), None),
            )

    def _has_weights(self, after: str, until: str) -> bool:
        return any(
            map(self.targets.modules, self.taps[self.taps.index(after) + 1 : self.taps.index(until) + 1])
        )

    def _expected(self, tap: str) -> Target:
        return self.targets.expect(tap, {name: value for name, value in self._values.items() if name != tap})

    def _misfit(self, tap: str, match: Match | None, then: str) -> float:
        """The error of the next tap's worst frame, if this were the tap."""
        given = {name: value for name, value in self._values.items() if name not in (tap, then)}
        expected = self.targets.exact_step(then, given | ({tap: match.view.tensor()} if match else {}))
        actual = self.found[then].view.tensor()
        return (
            float(np.nan_to_num(distance(actual, expected).frame, nan=math.inf))
            if actual.shape == expected.shape
            else math.inf
        )


def _reads(later: Candidate, earlier: Candidate, but_through: Candidate | None = None) -> bool:
    return earlier.of[0] in ancestry(later.of[:1], [*earlier.of, *(but_through.of if but_through else ())])
