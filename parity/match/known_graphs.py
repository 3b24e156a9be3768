"""Knows a program's graphs again by their hash, and finds its results in them with no reference."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from parity.capture.candidates import Candidate, View
from parity.capture.program import Captured
from parity.graph.digest import Digest
from parity.graph.flow import Flow
from parity.graph.store import Store
from parity.graph.values import Value
from parity.graph.watching import watch
from parity.match.in_graphs import InGraphs, Located


@dataclass(frozen=True)
class KnownGraphs:
    """Its fields are plain JSON. A value goes by its graph and its place there."""

    digests: list[str]  # after each graph
    results: dict[str, dict[str, Any]]
    taken_as_real: list[list[int]]

    @classmethod
    def of(cls, found: InGraphs) -> "KnownGraphs":
        graphs, digest = found.flow.graphs, Digest()

        def place(value: Value) -> list[int]:
            return [value.graph, graphs[value.graph].values.index(value)]

        def stored(located: Located) -> dict[str, Any]:
            view = located.view
            how = {"shape": view.shape, "transposed": view.transposed, "cropped": located.cropped}
            return how | {"values": list(map(place, located.values)), "axis": view.candidate.axis}

        results = {name: stored(each) for name, each in found.results.items()}
        handed_over = [place(each) for each in found.flow.taken_as_real if each in graphs[each.graph].results]
        return cls([digest.add(each) for each in graphs], results, handed_over)

    def found_in(self, captured: Captured, store: Store) -> InGraphs | None:
        """None unless the program builds these very graphs. It need not compute the last."""
        flow, digest = Flow(store), Digest()
        with captured.running() as program:
            for known, live in zip(self.digests, program.graphs(), strict=False):
                if digest.add(graph := flow.add(live)) != known:
                    return None
                live.before_going_on = partial(watch, flow, graph, live)
        if len(flow.graphs) < len(self.digests):
            return None

        def located(stored: dict[str, Any]) -> Located:
            values = tuple(flow.graphs[graph].values[place] for graph, place in stored["values"])
            candidate = Candidate("", np.zeros(0), values, axis=stored["axis"])
            return Located(View(candidate, tuple(stored["shape"]), stored["transposed"]), stored["cropped"])

        handed_over = (flow.graphs[graph].values[place] for graph, place in self.taken_as_real)
        flow.taken_as_real = {
            each: flow.results.real[each] for each in handed_over if each in flow.results.real
        }
        return InGraphs(flow, {}, {name: located(each) for name, each in self.results.items()})
