"""A program's graphs, run again in float64 on upstream's weights, and the taps among their values."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from dumps.format import Array
from parity.capture.candidates import Candidate
from parity.capture.live import Live
from parity.capture.stream import Fits, candidates, possible_taps
from parity.graph.binding import Binder
from parity.graph.flow import Flow, Graph, matrices_of
from parity.graph.store import Store, parked
from parity.graph.values import Leaf, Node, Value, ancestry, evaluate, exactly
from parity.graph.watching import watch

_READ_IN_PART = ("GET_ROWS", "MUL_MAT_ID")


class Interpreter:
    def __init__(self, store: Store, binder: Binder, fits: Fits, branches_too: bool = False) -> None:
        self.flow, self.binder, self._fits, self._branches_too = Flow(store), binder, fits, branches_too
        self.strangers = list[Leaf]()  # the matrices of graphs that have none of upstream's
        self._exact: dict[Value, Array] = {}  # what later graphs may read

    def compute(self, value: Value, sources: Sequence[Any]) -> Array:
        return self.binder(value).read(value) if isinstance(value, Leaf) else exactly(value, sources)

    def read(self, live: Live) -> list[Candidate]:
        graph = self.meet(live)
        return self.interpret(graph, possible_taps(graph, self._fits, self._branches_too)) if graph else []

    def meet(self, live: Live, handed_over: bool = False) -> Graph | None:
        """Take a graph in. None if it is no part of this model.

        With `handed_over`, what it computes from other weights alone is taken as it really is, as a decoder takes
        its encoder's output.
        """
        graph = self.flow.add(live)
        matrices = {leaf: self.binder.recognises(leaf) for leaf in _matrices(graph)}
        self.binder.tables |= _matrices(graph, _READ_IN_PART)
        foreign = bool(matrices) and not any(matrices.values())
        given = graph.results if foreign else _handed_over(graph, matrices) if handed_over else []
        if foreign or given or any(node.is_opaque for node in graph.nodes):
            real = watch(self.flow, graph, live, given)
            taken = {each: real[each] for each in given}
            taken |= {
                each.node: each.node.real for each in graph.patches if foreign and each.node.real is not None
            }
            self.flow.taken_as_real |= taken
            self._exact |= taken
        else:  # the program need not compute it unless it is to go on
            live.before_going_on = partial(watch, self.flow, graph, live)
        self.strangers += matrices if foreign else ()
        return None if foreign else graph

    def interpret(self, graph: Graph, wanted: Iterable[Value]) -> list[Candidate]:
        lasting, arrays = {*graph.results, *(each.node for each in graph.patches)}, dict.fromkeys(wanted)
        found = {}
        for value, array in evaluate([*arrays, *lasting], self._exact, self.compute):
            if value in arrays or value in lasting:
                found[value] = parked(array)
        self._exact |= {each: found[each] for each in lasting}
        return candidates(graph, {each: found[each] for each in arrays})

    def leaves(self, results: Iterable[Value]) -> list[Leaf]:
        """Those that the results are computed from."""
        values = ancestry(results, self.flow.taken_as_real)
        return [each for each in values if isinstance(each, Leaf) and each not in self.flow.taken_as_real]


def _matrices(graph: Graph, operations: tuple[str, ...] = ("",)) -> list[Leaf]:
    products = (
        each.tensor
        for each in graph.values
        if isinstance(each, Node) and each.tensor.op.startswith(operations)
    )
    roots = {each.root for node in products for each in matrices_of(node)}
    held = {leaf.tensor.lasting for leaf in graph.inputs if leaf.tensor in roots} | {
        each.lasting for each in roots
    }
    return [
        each
        for each in graph.values
        if isinstance(each, Leaf) and not each.of_state and each.tensor.lasting in held - {None}
    ]


def _handed_over(graph: Graph, recognised: dict[Leaf, bool]) -> list[Value]:
    """The last values that are computed from other matrices, and from none of upstream's."""
    ours: set[Value] = {leaf for leaf in recognised if recognised[leaf]}
    others, found = set[Value](recognised) - ours, dict[Value, None]()
    for value in graph.values:
        if not ours.isdisjoint(value.reads):
            ours.add(value)
            found |= {
                each: None
                for each in value.reads
                if each in others and any(isinstance(source, Node) for source in ancestry([each]))
            }
        elif not others.isdisjoint(value.reads):
            others.add(value)
    return list(found)
