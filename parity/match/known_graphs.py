"""Knows a program's graphs again by their hash, and finds its results in them with no reference."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dumps.format import Array
from parity.capture.candidates import Candidate, View
from parity.capture.program import Captured
from parity.graph.digest import Digest
from parity.graph.flow import Flow
from parity.graph.store import Store
from parity.graph.values import Leaf, Value
from parity.graph.watching import watch
from parity.match.in_graphs import InGraphs, Located


@dataclass(frozen=True)
class KnownGraphs:
    """Its fields are plain JSON. A value goes by its graph and its place there."""

    digests: list[str]  # after each graph
    results: dict[str, dict[str, Any]]
    taken_as_real: list[list[int]]
    # Taps that the program's own code computes. The hash leaves their values out, so they are yet to be judged.
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, found: InGraphs, inputs: Iterable[str] = ()) -> "KnownGraphs":
        graphs, digest = found.flow.graphs, Digest()

        def place(value: Value) -> list[int]:
            return [value.graph, graphs[value.graph].values.index(value)]

        def stored(located: Located) -> dict[str, Any]:
            view = located.view
            how = {"shape": list(view.shape), "transposed": view.transposed, "cropped": located.cropped}
            return how | {"values": list(map(place, located.values)), "axis": view.candidate.axis}

        given = {name: found.taps[name] for name in inputs if name in found.taps}
        given = {
            name: tap for name, tap in given.items() if all(isinstance(each, Leaf) for each in tap.values)
        }
        judged = {value for each in given.values() for value in each.values}
        return cls(
            [digest.add(each, judged) for each in graphs],
            {name: stored(each) for name, each in found.results.items()},
            [place(each) for each in found.flow.taken_as_real if each in graphs[each.graph].results],
            {name: stored(each) | {"padding": _padding(each)} for name, each in given.items()},
        )

    def found_in(self, captured: Captured, store: Store) -> InGraphs | None:
        """None unless the program builds these very graphs. It need not compute the last. The taps are the inputs."""
        flow, digest = Flow(store), Digest()
        places = {tuple(place) for each in self.inputs.values() for place in each["values"]}
        with captured.running() as program:
            for known, live in zip(self.digests, program.graphs(), strict=False):
                graph = flow.add(live)
                judged = [each for place, each in enumerate(graph.values) if (graph.number, place) in places]
                if digest.add(graph, judged) != known:
                    return None
                live.before_going_on = partial(watch, flow, graph, live)
        if len(flow.graphs) < len(self.digests):
            return None

        def located(stored: dict[str, Any]) -> Located:
            values = tuple(flow.graphs[graph].values[place] for graph, place in stored["values"])
            candidate = Candidate("", np.zeros(0), values, axis=stored["axis"])
            return Located(View(candidate, tuple(stored["shape"]), stored["transposed"]), stored["cropped"])

        inputs = {name: located(each) for name, each in self.inputs.items()}
        if any(_padding(each) != self.inputs[name]["padding"] for name, each in inputs.items()):
            return None
        handed_over = (flow.graphs[graph].values[place] for graph, place in self.taken_as_real)
        flow.taken_as_real = {
            each: flow.results.real[each] for each in handed_over if each in flow.results.real
        }
        return InGraphs(flow, inputs, {name: located(each) for name, each in self.results.items()})


def held_by(leaves: Located) -> dict[Value, Array]:
    return {each: each.compute((), np.float32) for each in leaves.values}


def _padding(leaves: Located) -> str:
    return hashlib.sha256(leaves.padding(held_by(leaves)).tobytes()).hexdigest()
