"""A traced graph, cut into steps at a choice of taps."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from dumps.reference.ops import Op
from dumps.traced import nested
from dumps.traced.chains import links
from dumps.traced.graph import WEIGHT, Graph, Value, Visit
from dumps.traced.patterns import Pattern
from dumps.traced.recognition import chosen
from dumps.traced.watch import RETURN, Key, Scope

PICKS = {
    "topk": 2,
    "sort": 1,
    "max": 1,
    "min": 1,
    "argmax": 1,
    "argmin": 1,
    "argsort": 1,
}  # the place of `dim`
_TO_WHOLE_NUMBERS = ("round", "floor", "ceil", "trunc", "sign")


@dataclass(frozen=True)
class Reach:
    """What goes into one tap."""

    values: set[Value]  # back to the given taps, and without them
    given: set[Value]


@dataclass(frozen=True)
class Needs:
    """What a pass for one tap must do."""

    values: set[Value]  # that go into it
    used: set[str]  # of the given taps
    idle: set[Scope | Key]  # the module calls, and the costly calls between them, that need not run


class StepPlan:
    def __init__(
        self, graph: Graph, taps: dict[str, Value], patterns: list[Pattern], blocks: Mapping[str, str]
    ) -> None:
        """`blocks` names the input of each tap that ends one."""
        self.graph, self.taps, self._blocks = graph, taps, blocks
        self.names = {value: name for name, value in taps.items()}
        self.sites: dict[Key, dict[int, str]] = {}
        self.owners: dict[Value, str] = {}  # the first tap that each goes into
        self.reads: dict[str, list[str]] = {}
        self._needs: dict[tuple[str, frozenset[str]], Needs] = {}
        for name, value in taps.items():
            self.sites.setdefault(value.key, {})[value.leaf] = name
            reach = self.reach([value], taps)
            self.owners.update((each, name) for each in reach.values - self.owners.keys())
            self.reads[name] = [
                self.names[each] for each in sorted(reach.given, key=lambda each: each.number)
            ]
        self.places: dict[Pattern, tuple[str, int]] = {}  # the step, and which one of its kind it is there
        counts: Counter[tuple[str, type[Op]]] = Counter()
        for pattern in chosen(patterns, taps.values()):
            if owner := self.owners.get(pattern.end):
                self.places[pattern] = owner, counts[owner, pattern.kind]
                counts[owner, pattern.kind] += 1
        self.links = links(graph, self.places, taps.values())

    def input_of(self, tap: str) -> str | None:
        """The tap that a step starts from."""
        stream = [name for name in self.reads[tap] if self.taps[name].dynamic]
        return self._blocks.get(tap) or (stream[0] if len(stream) == 1 else None)

    def reach(self, ends: Iterable[Value], given: Collection[str]) -> Reach:
        found = Reach(set(ends), set())
        waiting = list(found.values)
        while waiting:
            for parent in waiting.pop().parents:
                if parent in self.names and self.names[parent] in given:
                    found.given.add(parent)
                elif parent not in found.values:
                    found.values.add(parent)
                    waiting.append(parent)
        return found

    def span(self, tap: str, given: Collection[str]) -> list[str]:
        values = self.needs(tap, given).values
        owners = {self.owners[value] for value in values if value.name != WEIGHT}
        return [name for name in self.taps if name in owners]

    def needs(self, tap: str, given: Collection[str]) -> Needs:
        if (key := (tap, frozenset(given))) not in self._needs:
            self._needs[key] = self._needed(self.taps[tap], key[1])
        return self._needs[key]

    def _needed(self, end: Value, given: Collection[str]) -> Needs:
        """What decides which way a needed module goes must run too."""
        visits = self.graph.visits
        ends = [end]
        while True:
            reach = self.reach(ends, given)
            running = set(self._unskippable)
            for value in reach.values | reach.given:
                if value.name != RETURN:
                    running.add(visits[value.key[0]])
                elif value in self.names and (parent := visits[value.key[0]].parent):
                    running.add(parent)
            running = {each for visit in running for each in visit.chain()}
            earlier = (
                each for each in self._escapes if each.number < end.number and each not in reach.values
            )
            deciding = [each for each in earlier if visits[each.key[0]] in running]
            if not deciding:
                idle = {scope for scope, visit in visits.items() if visit not in running}
                passed = (
                    each for each in self.graph.values if each.name == "gelu" and each not in reach.values
                )
                used = {self.names[each] for each in reach.given}
                return Needs(self.reach([end], given).values, used, idle | {each.key for each in passed})
            ends += deciding

    @cached_property
    def deciding(self) -> set[Key]:
        """The calls that may make an integer of a float."""
        return {value.key for value in self.graph.values if not value.real or value.name in _TO_WHOLE_NUMBERS}

    @cached_property
    def choosing(self) -> set[Key]:
        """The calls that pick by size, such as among experts, for floats to be made of that."""
        picks = (
            each for each in self.graph.values if each.name in PICKS and each.chosen and each.parents[0].real
        )
        later = [each for each in self.taps.values() if each.real]
        return {pick.key for pick in picks if any(tap.descends_from(pick) for tap in later)}

    @cached_property
    def _escapes(self) -> list[Value]:
        return [value for value in self.graph.values if value.escapes]

    @cached_property
    def _unskippable(self) -> list[Visit]:
        """Those that return more than their own results, their arguments and plain numbers."""

        def can_be_imitated(visit: Visit, leaf: object) -> bool:
            if isinstance(leaf, Value):
                return (visit.holds(leaf.source) and leaf.source.name != WEIGHT) or passed_on(
                    visit, leaf
                ) is not None
            return isinstance(leaf, int | float | str | None)

        return [
            visit
            for visit in self.graph.visits.values()
            if not all(can_be_imitated(visit, leaf) for _, leaf in nested.leaves(visit.returned))
        ]


def passed_on(visit: Visit, result: Value) -> int | None:
    """Which of a module's tensor arguments a result is, unchanged."""
    return next((n for n, argument in enumerate(visit.arguments) if argument.source is result.source), None)
