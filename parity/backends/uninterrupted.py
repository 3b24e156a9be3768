"""A run that nothing interrupts is what ships. It must give the bits that were checked, or be checked itself."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from dumps.format import Array
from parity.backends.fused import FUSED, Fused
from parity.backends.runs import Met, Outputs, Runs, Through
from parity.graph.kernels import Finding, Kernels
from parity.graph.rounding import as_a_kernel
from parity.graph.store import mark
from parity.graph.tensor import Tensor, is_unknown
from parity.graph.values import Compute, Node, Value, evaluate, exactly
from parity.graph.watching import Real, Running, behind
from parity.progress import waiting
from parity.verdict.limits import floors_of
from parity.verdict.result import Row
from parity.verdict.rows import measured

Marks = Mapping[int, tuple[int, ...]]  # of each graph's outputs, by its number
_TRIES = 3  # runs in which to see a result vary


@dataclass
class Uninterrupted:
    """It adds what it finds to `kernels`."""

    runs: Runs
    kernels: Kernels
    said: list[str] = field(default_factory=list)
    lacking: str = ""

    def check(self, numbers: Collection[int], checked: Marks) -> None:
        """`checked` is what the graphs gave when every node was read."""
        with waiting("running it uninterrupted"):
            whole, inputs = self._marks(numbers)
        if not (left := [each for each in numbers if whole[each] != checked.get(each)]):
            self.said.append("it gives the same bits as when every node is read")
            return
        if not self.runs.can_choose_stops:
            self._within_rounding(left, ())
            return
        with waiting("checking fused kernels"):
            fused = self._chains(left)
        if self.kernels.findings or not (left := [each for each in left if whole[each] != fused[each]]):
            return
        with waiting("checking the uninterrupted run"):
            again, given = self._marks(left)
            varying = [each for each in left if given[each] == inputs[each] and again[each] != whole[each]]
            self._within_rounding(left, varying)
        if self.lacking and (changing := [each for each in left if given[each] != inputs[each]]):
            self.lacking = (
                f"graph {changing[0]} gets other inputs in each run, so its uninterrupted run cannot be judged.\n"
                "Make the program do the same each time, as with a fixed seed."
            )

    def _marks(self, numbers: Collection[int]) -> tuple[Marks, Mapping[int, object]]:
        """And what each graph was given."""
        met = self.runs.again(numbers, matrices=False)
        found = {each.graph.number: (each.mark(each.run()), each.inputs) for each in met}
        return {n: marks for n, (marks, _) in found.items()}, {n: given for n, (_, given) in found.items()}

    def _chains(self, numbers: Collection[int]) -> Marks:
        kernels, found = Kernels(self.kernels.least, self.kernels.machine), {}

        def listener(node: Node, real: Real, actual: Array) -> None:
            assert isinstance(met.live, Fused)
            node.index = met.live.places[node.tensor]
            if node.tensor.op == FUSED:
                kernels(node, real, actual)

        for met in self.runs.again(numbers, through=Fused):
            found[met.graph.number] = met.mark(met.run(listener))
        for each in kernels.findings:
            said = f"each of these nodes is right alone, but when they run together {each.description}"
            self.kernels.findings.append(replace(each, kind="fused", description=said))
        wrong = len(kernels.findings) or "none"
        self.said.append(f"it gives other bits; of {kernels.count:,} chains that may be fused, {wrong} wrong")
        return found

    def _within_rounding(self, numbers: Collection[int], varying: Collection[int]) -> None:
        """Far blunter than a node's limit, as the rounding of a whole graph enters."""
        for met in self.runs.again(numbers):
            outputs = met.run()
            judge = self._judge(met, outputs)
            if found := judge(outputs):
                break
        else:
            self.said.append("its outputs are within the whole graph's rounding")
            self.said += [self._first_to_vary(min(varying))] if varying else []
            return
        value, row = found
        if row.status == "inconclusive":
            self.lacking = (
                f"uninterrupted, graph {met.graph.number} gives other bits, and its outputs cannot tell a fault "
                "from rounding.\nUse a finer weight type."
            )
            return
        node = max(behind([value]), key=lambda each: each.index)
        error, limit = (row.error.tensor, row.limit.tensor) if row.error and row.limit else (np.inf, 0)
        what = f"the graph's output is off ({row.description})"
        if met.graph.number in varying:
            kind, said = "varies", f"uninterrupted, {what} and differs from run to run, as in a race"
        else:
            whole = 0, len(met.graph.nodes) - 1
            first, last = self._narrowed(met, judge) if self.runs.can_choose_stops else whole
            nodes, kind = met.graph.nodes[first : last + 1], "fused"
            names = " + ".join(
                each.tensor.op for each in (nodes if len(nodes) < 9 else nodes[:: len(nodes) - 1])
            )
            node, span = nodes[-1], f"nodes {nodes[0].index} to {nodes[-1].index} ({names})"
            said = f"each node is right alone, but when {span} run together {what}"
        self.kernels.findings.append(Finding(node, error, limit, said, kind=kind))

    def _judge(self, met: Met, outputs: Outputs) -> Callable[[Outputs], tuple[Value, Row] | None]:
        """What gives the worst output that is off, in any run of this graph on these inputs."""

        def computed(compute: Compute) -> dict[str, Array]:
            arrays = {value: array for value, array in evaluate(outputs, {}, compute) if value in outputs}
            return {str(place): arrays[each] for place, each in enumerate(outputs)}

        exact, honest = computed(exactly), computed(partial(as_a_kernel, least=self.kernels.precision))

        def judge(found: Outputs) -> tuple[Value, Row] | None:
            rows = []
            for name, value, actual in zip(exact, outputs, found.values(), strict=False):
                usable = np.isfinite(exact[name]) & np.isfinite(honest[name])
                usable &= self.runs.can_choose_stops or ~is_unknown(actual)
                # An integer is a choice, which may fall the other way on a near tie.
                if actual.dtype.kind == "f" and actual.shape == usable.shape and usable.any():
                    own, truth, other = (np.where(usable, x, 0) for x in (actual, exact[name], honest[name]))
                    floor = floors_of([{name: other}], {name: truth})[name]
                    rows.append((value, measured(name, own, truth, floor)))
            if not rows:
                return next(iter(outputs)), Row("", "inconclusive")
            off = [each for each in rows if each[1].status != "pass"]
            return min(off, key=lambda each: each[1].status != "fail", default=None)

        return judge

    def _narrowed(self, met: Met, judge: Callable[[Outputs], object]) -> tuple[int, int]:
        """The fewest neighbours that give the fault when all other nodes run alone, by halving from each end."""
        indices = [each.index for each in met.graph.nodes]

        def is_off(first: int, last: int) -> bool:
            stops = [*indices[:first], *indices[last:]]
            runs = self.runs.again([met.graph.number], False, lambda live: _Stopping(live, stops))
            return any([judge(each.run()) for each in runs])  # noqa: C419, so that the run ends

        first, last = 0, len(indices) - 1
        with waiting("narrowing it down"):
            for step in (1 << bit for bit in reversed(range(last.bit_length()))):
                first += step if first + step < last and is_off(first + step, last) else 0
            for step in (1 << bit for bit in reversed(range(last.bit_length()))):
                last -= step if last - step > first and is_off(first, last - step) else 0
        return first, last

    def _first_to_vary(self, number: int) -> str:
        """A race may be mild in one run and not in the next, so these runs are checked too."""
        kernels = Kernels(self.kernels.least, self.kernels.machine)
        seen, found = dict[tuple[int, tuple[int, ...]], tuple[int, ...]](), list[Node]()

        def listener(node: Node, real: Real, actual: Array) -> None:
            kernels(node, real, actual)
            given = node.index, mark(*map(real, node.reads))
            found.extend([node] if seen.setdefault(given, mark(actual)) != mark(actual) else [])

        for _ in range(_TRIES):
            for met in () if found else self.runs.again([number]):
                met.run(listener)
        for each in kernels.findings[:1]:
            said = f"it was right in an earlier run, as in a race, but now {each.description}"
            self.kernels.findings.append(replace(each, kind="varies", description=said))
        where = f", first at node {found[0].index} ({found[0].tensor.op})" if found else ""
        return f"graph {number} differs from run to run{where}"


class _Stopping(Through):
    def __init__(self, live: Running, stops: Sequence[int]) -> None:
        super().__init__(live)
        self._stops = [each for each in reversed(stops) if each < len(live.nodes)]

    def run_to(self, node: Tensor | None) -> None:
        place = self.nodes.index(node) if node else len(self.nodes)
        while self._stops and self._stops[-1] <= place:
            if (stop := self._stops.pop()) < place:
                self.live.run_to(self.nodes[stop])
        self.live.run_to(node)
