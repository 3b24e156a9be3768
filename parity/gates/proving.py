"""Holds a graph that a golden does not know against upstream, and keeps what a gate needs to know it again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dumps import Dump
from dumps.format import Array
from parity.capture.program import Captured
from parity.gates.changed_node import described
from parity.gates.frozen_graph import GRAPH, AgainstFrozenGraph, unchanged
from parity.gates.golden import Proof, Window
from parity.graph.marks import marks_of, summary_of
from parity.graph.store import parked
from parity.graph.values import Leaf, Value, evaluate
from parity.inputs.clip import Clip
from parity.match.in_graphs import InGraphs
from parity.match.known_graphs import KnownGraphs
from parity.match.outputs import Matched
from parity.progress import waiting
from parity.runs.against_graph import AgainstGraph
from parity.verdict.align import TapNames
from parity.verdict.result import Case
from parity.verdict.stored_taps import as_its_own

_UPSTREAMS = 0.2  # a graph that is within this share of each limit needs no values of its own in the golden


@dataclass(eq=False, kw_only=True)
class Proving(AgainstFrozenGraph):
    upstream: AgainstGraph
    scope: list[str]
    made: dict[str, tuple[Case, Proof]] = field(default_factory=dict)  # by the digest of their input

    def changed(self, clip: Clip, captured: Captured) -> tuple[Case, Matched]:
        case, matched, replay = self.upstream.by_the_graph(clip, captured, minor=False)
        found, table = matched.in_graphs, self.windows[clip.digest].table
        if case.failed or not (found and replay):
            return case, matched
        wanted = {each for tap in found.taps.values() for each in tap.values}
        summaries, arrays = dict[Value, list[float]](), dict[Value, Array]()
        with waiting("running the engine's graph on its own weights"):
            for value, array in evaluate(wanted, found.flow.taken_as_real):
                summaries[value] = summary_of(value, array)
                arrays |= {value: parked(array)} if value in wanted else {}
        binder, marks = replay.interpreter.binder, marks_of(summaries, described)
        proof = Proof(
            self.scope,
            KnownGraphs.of(found, [table.first]),
            list(case.rows),
            {name: case.facts[name] for name in (GRAPH, "its weights")},
            list(marks.values()),
            {name: list(map(list(marks).index, each.values)) for name, each in found.taps.items()},
            sorted({each.stored.digest() for each in replay.interpreter.strangers}),
            sorted(
                {
                    each.stored.digest()
                    for each in summaries
                    if isinstance(each, Leaf) and each in binder.tables
                }
            ),
            bool(replay.fell_back),
            self._own(clip, found, arrays),
        )
        # As a gate will judge it, which has only the golden for the front end.
        inputs = {name: found.taps[name] for name in proof.known.inputs}
        case.rows = unchanged(self.windows[clip.digest], proof, replace(found, taps=inputs)).rows
        self.made[clip.digest] = case, proof
        return case, matched

    def _own(self, clip: Clip, found: InGraphs, arrays: Mapping[Value, Array]) -> Window | None:
        frozen, tensors = (
            self.windows[clip.digest],
            {name: each.tensor(arrays) for name, each in found.taps.items()},
        )
        case = self.against(clip, frozen.taps).judge(clip, Matched(Dump(tensors)), TapNames(), None)
        own = [
            row
            for row in case.rows
            if row.name in tensors and row.name not in (frozen.table.first, *frozen.table.exact)
        ]
        if all(row.status == "pass" and (row.share or 0) <= _UPSTREAMS for row in own):
            return None
        return frozen.taps | {row.name: as_its_own(frozen.taps[row.name], row.name, tensors) for row in own}
