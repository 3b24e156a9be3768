"""The names of a graph's tensors, and which of them end its steps and its blocks."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from torch import nn

from dumps.errors import DumpError
from dumps.traced.graph import Graph, Value, Visit
from dumps.traced.patterns import Pattern
from dumps.traced.plan import StepPlan
from dumps.traced.recognition import weighted_calls
from dumps.traced.spelled import residual_of
from dumps.traced.table import OUTPUT, TracedTable, key_of, tap_shape
from dumps.traced.watch import INPUT, RETURN, ROOT

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
MAIN_INPUTS = {"input_values", "input_features", "input_ids", "pixel_values"}
_MOST_RESIDUALS = 4  # in one block, as in a Conformer's


class Outline:
    def __init__(self, graph: Graph, patterns: Collection[Pattern]) -> None:
        self._graph, self._weighted = graph, weighted_calls(graph)
        self.values: dict[str, Value] = {}  # everything that can be a tap
        self.aliases: dict[str, str] = {}
        self.repeated: dict[str, list[str]] = {}  # a module that is called several times, and its calls' taps
        self.results: list[str] = []
        self.exact: list[str] = []  # those of them that are no finite floats
        self._names: dict[Value, str] = {}
        self._called = {path for first, _ in graph.visits for path in graph.subject.paths[first]}
        self._name_results()
        self._name_uncalled(patterns)
        for name in sorted(
            graph.inputs.keys() & (MAIN_INPUTS - self._called)
        ):  # an engine may make these itself
            self._add(name, graph.inputs[name])
            self.exact += [] if graph.inputs[name].real else [name]
        pairs = (
            (value, residual_of(value, self._weighted))
            for value in graph.values
            if value.measurable and not value.ragged
        )
        self._residuals = {value: pair for value, pair in pairs if pair}
        self.steps: list[Value] = []
        self.blocks: dict[str, str] = {}  # with the tap that each reads
        self._find_steps()

    def name_of(self, value: Value) -> str:
        return self._names[value]

    def meant_by(self, name: str) -> list[str]:
        """The taps that a dump may mean by this name."""
        prefix = self._graph.subject.prefix
        for each in (name, f"{prefix}.{name}"):
            if (known := self.aliases.get(each, each)) in self.values:
                return [known]
            if each in self.repeated:
                return self.repeated[each]
        return []

    def why_absent(self, name: str) -> str | None:
        """A tensor that is named for a module and cannot be judged is a mistake, and no stranger."""
        if name in self._called or self.meant_by(name):
            return None
        if any(name in paths for paths in self._graph.subject.paths.values()):
            return "which the model never calls on this input"
        if _unnumbered(name) in map(_unnumbered, self._called):
            return "and the model has no such module"
        return None

    def planned(
        self, patterns: list[Pattern], more: list[str], aliases: dict[str, str]
    ) -> tuple[StepPlan, TracedTable]:
        """`more` are taps beside the ends of the steps."""
        output, values = self.values[OUTPUT], {*self.steps, *(self.values[name] for name in more)}
        taps = {
            self.name_of(value): value
            for value in sorted(values, key=lambda each: (each is output, each.number))
        }
        plan = StepPlan(self._graph, taps, patterns, self.blocks)
        aliases |= {name: self.name_of(self.values[name]) for name in more if name not in taps}
        constants = [name for name, value in taps.items() if not value.dynamic and name not in self.results]
        latest_first = sorted(self.values.items(), key=lambda item: -item[1].number)
        results = {
            result: [
                name
                for name, value in latest_first
                if value.source is taps[result].source and name not in self.results
            ]
            for result in self.results
        }
        exact, prefix = [name for name in self.exact if name in taps], self._graph.subject.prefix
        turned = [
            name for name, value in taps.items() if value.time_last and len(tap_shape(value.shape)) == 2
        ]
        return plan, TracedTable(
            plan.reads, self.blocks, constants, self.aliases | aliases, (), prefix, results, exact, turned
        )

    # Names

    def _add(self, name: str, value: Value) -> None:
        if value not in self._names:
            while name in self.values:
                name += "+"
            self.values[name], self._names[value] = value, name

    def _name_results(self) -> None:
        graph = self._graph
        root, *visits = graph.visits.values()
        self._name_own_results(root)
        calls = Counter(visit.scope[0] for visit in visits)
        for visit in visits:
            path, nth = visit.scope
            paths = graph.subject.paths[path]
            name = (
                paths[nth] if len(paths) == calls[path] else f"{path}#{nth + 1}" if calls[path] > 1 else path
            )
            name += "#1" if name == OUTPUT else ""
            if self._name_visit(name, visit) and len(paths) != calls[path]:
                for each in paths:
                    self.repeated.setdefault(each, []).append(name)

    def _name_own_results(self, root: Visit) -> None:
        first = next((value for value in root.results.values() if value.real), None)
        if first is None or 0 in first.shape:
            what = "an empty tensor, so there is nothing to judge" if first else "no tensor of floats"
            raise DumpError(
                f"{self._graph.subject.label('')} returns {what}.\nPass an input that is not empty, and have it "
                "return its scores or features: alone, or in a tuple, a mapping or a dataclass."
            )
        for (key,), value in root.results.items():
            full = f"{OUTPUT}.{key}".removesuffix(".")
            full += "+" if key and full in self._called else ""  # a submodule keeps its name
            name = OUTPUT if value is first else full
            self._add(name, value)
            self.results.append(name)
            own = key if key_of(full) and key not in self._called else full
            self.aliases |= {alias: name for alias in (full, own) if alias not in (name, OUTPUT)}
            if value is not first and not (value.real and key in self._graph.finite):
                self.exact.append(name)

    def _name_visit(self, name: str, visit: Visit) -> bool:
        results = [
            (".".join((name, *path)), value)
            for path, value in visit.results.items()
            if value.real and not value.ragged
        ]
        for number, (full, value) in enumerate(results):
            full += "+" if full != name and full in self._called else ""  # a submodule keeps its name
            self._add(full if number else name, value)
            if not number and full != name:
                self.aliases[full] = name
        return bool(results)

    def _name_uncalled(self, patterns: Collection[Pattern]) -> None:
        """nn.MultiheadAttention uses the weights of its `out_proj` and never calls it."""
        for pattern in patterns:
            if pattern.module in self._graph.subject.modules.keys() - self._called - self.values.keys():
                self._add(pattern.module, pattern.end)

    # Steps

    def _find_steps(self) -> None:
        root = self._graph.visits[ROOT]
        visits = list(self._whole(root))
        for visit in visits:
            results = [value for value in visit.results.values() if value in self._names and value.measurable]
            results = [
                value for value in results if not value.ragged
            ]  # an expert gets other rows at a near tie
            results[1:] = [each for each in results[1:] if each.dynamic and each.readers]
            own = (v for v in results if visit.holds(v.source) or (v is results[0] and not self._step_at(v)))
            self.steps += [each for each in own if each.dynamic or each.weights]
        loose = [value for value in self._residuals if not any(visit.holds(value) for visit in visits)]
        branches = set()
        for number, value in enumerate(loose, 1):
            stream, branch = self._residuals[value]
            in_branch = {v for v in self.steps if branch.descends_from(v) and not stream.descends_from(v)}
            inside = [visit for visit in visits if in_branch.intersection(visit.results.values())]
            branches |= set(inside[-1:])
            last = (
                next(each for each in inside[-1].results.values() if each in self.steps) if inside else None
            )
            name = f"{self.name_of(last)}.added" if last else f"{value.key[0][0]}.sum{number}".lstrip(".")
            self._block(self._step(value, name), stream)
        for visit in visits:
            if visit not in branches and (pair := self._through(visit)) and pair[0] in self.steps:
                self._block(self.name_of(pair[0]), pair[1])
        self.steps = [*sorted(self.steps, key=lambda value: value.number), *root.results.values()]

    def _whole(self, visit: Visit) -> Iterator[Visit]:
        """The module calls that are each one step."""
        for child in visit.children:
            yield from self._whole(child) if self._holds_blocks(child) else [child]

    def _holds_blocks(self, visit: Visit) -> bool:
        residuals = self._residuals_in(visit)
        if residuals > _MOST_RESIDUALS or (residuals and not self._through(visit)):
            return True
        inner = list(visit.inside())
        alike = Counter((each.parent, type(self._module(each))) for each in inner if self._residuals_in(each))
        if self._listed(visit):
            plain_stack = not residuals and isinstance(self._module(visit), _LISTS)
            alike.update(
                (visit, type(self._module(each))) for each in visit.children if plain_stack and each.children
            )
            return max(alike.values(), default=0) > 1
        stacked = any(self._listed(each) and (each.children or not residuals) for each in inner)
        return stacked or max(alike.values(), default=0) > 1

    def _module(self, visit: Visit) -> nn.Module:
        return self._graph.subject.modules[visit.scope[0]]

    def _listed(self, visit: Visit) -> bool:
        return isinstance(self._graph.subject.modules[visit.scope[0].rpartition(".")[0]], _LISTS)

    def _residuals_in(self, visit: Visit) -> int:
        return sum(map(visit.holds, self._residuals))

    def _through(self, visit: Visit) -> tuple[Value, Value] | None:
        """A module's result and its argument, if it works with weights and could be left out."""
        result = next((each for each in visit.results.values() if each.real), None)
        for argument in visit.arguments if result else ():
            assert result
            fits = argument.real and argument.shape == result.shape and result.descends_from(argument)
            if fits and result.ancestors >> visit.first & self._weighted >> visit.first:
                return result, argument
        return None

    def _step_at(self, value: Value) -> Value | None:
        """The last step before it that ends in the same tensor."""
        while value not in self.steps:
            if value.source is value:
                return None
            value = value.parents[0]
        return value

    def _step(self, value: Value, name: str) -> str:
        self._add(name, value)
        self.steps += [] if value in self.steps else [value]
        return self.name_of(value)

    def _block(self, name: str, argument: Value) -> None:
        before = self._step_at(argument) or argument
        if before.measurable and (before.func or before.name in (INPUT, RETURN)):
            self.blocks[name] = self._step(before, f"{name.removesuffix('.added')}.input")


def _unnumbered(path: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "N", path)
