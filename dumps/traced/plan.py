"""A traced graph, cut into steps at a choice of taps."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from dumps.reference.ops import Op, Place
from dumps.traced import nested
from dumps.traced.graph import WEIGHT, Graph, Value, Visit
from dumps.traced.outline import Outline
from dumps.traced.patterns import Pattern
from dumps.traced.recognition import chosen
from dumps.traced.table import OUTPUT, TracedTable, tap_shape
from dumps.traced.watch import RETURN, Key, Scope

_TO_WHOLE_NUMBERS = ("round", "floor", "ceil", "trunc", "sign")


@dataclass(frozen=True)
class Reach:
    """What goes into one tap."""

    values: set[Value]  # back to the given taps, and without them
    given: set[Value]


class StepPlan:
    def __init__(
        self,
        graph: Graph,
        outline: Outline,
        patterns: list[Pattern],
        more: list[str],
        aliases: dict[str, str],
    ) -> None:
        """`more` are taps beside the ends of the steps."""
        self.graph, output = graph, outline.values[OUTPUT]
        values = {*outline.steps, *(outline.values[name] for name in more)}
        order = sorted(values, key=lambda value: (value is output, value.number))
        self.names = {value: outline.name_of(value) for value in order}
        self.taps = {name: value for value, name in self.names.items()}
        aliases |= {name: self.names[outline.values[name]] for name in more if name not in self.taps}
        self.shapes = {name: tap_shape(value.shape) for name, value in self.taps.items()}
        self.sites: dict[Key, dict[int, str]] = {}
        self._owners: dict[Value, str] = {}  # the first tap that each goes into
        self._idle: dict[tuple[str, frozenset[str]], set[Scope]] = {}
        reads = {}
        for value, name in self.names.items():
            self.sites.setdefault(value.key, {})[value.leaf] = name
            reach = self.reach([value], self.taps)
            self._owners = dict.fromkeys(reach.values, name) | self._owners
            reads[name] = [self.names[each] for each in sorted(reach.given, key=lambda each: each.number)]
        constants = [
            name for name, value in self.taps.items() if not value.dynamic and name not in outline.results
        ]
        latest_first = sorted(outline.values.items(), key=lambda item: -item[1].number)
        results = {
            result: [name for name, value in latest_first if value.source is self.taps[result].source]
            for result in outline.results
        }
        results = {result: [name for name in same if name not in results] for result, same in results.items()}
        aliases, prefix = outline.aliases | aliases, graph.subject.prefix
        self.table = TracedTable(
            reads, outline.blocks, constants, aliases, (), prefix, results, outline.exact
        )
        self.places: dict[Pattern, Place] = {}
        counts: Counter[tuple[str, type[Op]]] = Counter()
        for pattern in chosen(patterns, values):
            if owner := self._owners.get(pattern.end):
                self.places[pattern] = (owner, pattern.kind, counts[owner, pattern.kind])
                counts[owner, pattern.kind] += 1

    def input_of(self, tap: str) -> str | None:
        """The tap that a step starts from."""
        stream = [name for name in self.table.reads[tap] if name not in self.table.constants]
        return self.table.blocks.get(tap) or (stream[0] if len(stream) == 1 else None)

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
        values = self.reach([self.taps[tap]], given).values
        owners = {self._owners[value] for value in values if value.name != WEIGHT}
        return [name for name in self.taps if name in owners]

    def idle(self, tap: str, given: Collection[str]) -> set[Scope]:
        """The module calls that `tap` does not need. Those that decide which way a needed one goes must run too."""
        if (key := (tap, frozenset(given))) not in self._idle:
            self._idle[key] = self._not_needed(self.taps[tap], given)
        return self._idle[key]

    def _not_needed(self, end: Value, given: Collection[str]) -> set[Scope]:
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
                return {scope for scope, visit in visits.items() if visit not in running}
            ends += deciding

    @cached_property
    def deciding(self) -> set[Key]:
        """The calls that may make an integer of a float."""
        return {value.key for value in self.graph.values if not value.real or value.name in _TO_WHOLE_NUMBERS}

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
