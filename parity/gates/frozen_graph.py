"""A ggml program against a golden. A graph that was proved needs no more than its input and its kernels judged.

Any other is run in float64 on its own weights, and held to the golden's limits for f32.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dumps import Dump
from dumps.taps import TapTable
from parity.capture.program import Captured
from parity.capture.stream import fitting
from parity.departures.facts import weight_name
from parity.gates.against_golden import AgainstGolden
from parity.gates.changed_node import Summarising, blame
from parity.gates.golden import Golden, Proof, Window
from parity.graph.binding import AsLoaded
from parity.graph.store import Store
from parity.graph.values import Node, ancestry
from parity.inputs.clip import Clip
from parity.match.in_graphs import InGraphs, NoTap, find_in
from parity.match.known_graphs import held_by
from parity.match.matching import Matcher
from parity.match.outputs import Matched
from parity.progress import waiting
from parity.runs.real_run import Shipping, judge_real_run, rounds_more_than_asked
from parity.verdict.account import BLOCKS, LIMITS, RESULTS, WEIGHTS
from parity.verdict.align import Aligned, TapNames
from parity.verdict.precision import OF_A_GRAPH
from parity.verdict.result import Case
from parity.verdict.stored_taps import StoredTaps

GRAPH = "graph"  # a fact, and a claim
_FREEZE = "Run parity freeze, which holds the graph against upstream itself."
_FIRST_WITH_GRAPHS = 3  # a version of goldens


@dataclass(frozen=True)
class FrozenWindow:
    table: TapTable
    taps: Window  # upstream's, with no allowed rounding
    proof: Proof | None

    @property
    def expected(self) -> Window:
        return (self.proof and self.proof.own) or self.taps


@dataclass(eq=False)
class AgainstFrozenGraph:
    golden: Golden
    windows: Mapping[str, FrozenWindow]  # by the digest of their input
    store: Store
    leave_out: Sequence[str]

    def judge(self, clip: Clip, program: Shipping, minor: bool) -> tuple[Case, Matched, Dump]:
        frozen = self.windows[clip.digest]
        if frozen.proof and (found := frozen.proof.known.found_in(program.captured, self.store)):
            case, matched = unchanged(frozen, frozen.proof, found), Matched(Dump({}), in_graphs=found)
        else:
            case, matched = self.changed(clip, program.captured)
        if not matched.in_graphs:
            return case, matched, Dump({})
        least = self.golden.origin["precision"] or "f32"
        return case, matched, judge_real_run(case, program, self.store, matched.in_graphs, least)

    def needs_taps(self, case: Case) -> bool:
        return RESULTS not in case.account.shown or rounds_more_than_asked(
            case, self.golden.origin["precision"], self.golden.allowed
        )

    def against(self, clip: Clip, taps: Window) -> AgainstGolden:
        windows = {clip.digest: (self.windows[clip.digest].table, taps)}
        return AgainstGolden(windows, OF_A_GRAPH, self.leave_out, version=self.golden.version)

    def changed(self, clip: Clip, captured: Captured) -> tuple[Case, Matched]:
        frozen = self.windows[clip.digest]
        proof, against = frozen.proof, self.against(clip, frozen.expected)
        targets, binder = against.targets(clip), AsLoaded(proof.foreign if proof else ())
        interpreter = Summarising(
            self.store, binder, fitting(targets.shapes.values()), frozen.table.passes_around
        )
        try:
            with waiting("running the engine's graph in float64"):
                matcher = Matcher(targets, ordered=True)
                matched = Matched.of(*find_in(captured, matcher, interpreter.flow, interpreter.read))
        except NoTap:
            return self._undecided("no tap was found in its graphs"), Matched(Dump({}))
        found, tensors = matched.in_graphs, matched.dump.tensors
        assert found
        if proof and proof.own:  # it holds upstream's values for taps that the proved graph did not have
            tensors = {
                name: each
                for name, each in tensors.items()
                if proof.own[name].own or name == frozen.table.first
            }
        case = against.judge(clip, Matched(Dump(dict(tensors))), TapNames(), None)
        values = [value for each in found.taps.values() for value in each.values]
        nodes = [each for each in ancestry(values, found.flow.taken_as_real) if isinstance(each, Node)]
        if case.failed or case.account.lacking:
            if not proof:
                return self._undecided(
                    "its graph was not frozen, and does not give upstream's values"
                ), matched
            if proof.inexact:
                return _by_taps("some steps of its graph cannot be run again in float64"), matched
            if any(each.is_opaque for each in nodes):
                return self._undecided(
                    "its graph has changed, and has a node that cannot be computed here"
                ), matched
        state = "it has changed since it was frozen" if proof else "it was not frozen"
        count = sum(not each.is_part for each in nodes)
        case.facts[GRAPH] = f"{state}, so its {count:,} nodes were run in float64 and held to f32's limits"
        if proof:
            blame(case, proof, found, interpreter.summaries)
        tables = (each for each in interpreter.leaves(values) if each in binder.tables)
        other = next((each for each in tables if proof and each.stored.digest() not in proof.tables), None)
        if other and WEIGHTS not in self.leave_out:
            case.account.lacking[WEIGHTS] = (
                f"{weight_name(other, ())} is not the table that was frozen, and this input reads only a part of it. {_FREEZE}"
            )
        return case, matched

    def _undecided(self, why: str) -> Case:
        """The real taps are judged then. They can fail it, and are too blunt to pass it."""
        case = _by_taps(why)
        if self.golden.version >= _FIRST_WITH_GRAPHS:
            case.account.lacking[GRAPH] = f"the engine's taps are within their rounding, but {why}. {_FREEZE}"
        return case


def _by_taps(why: str) -> Case:
    return Case("", notes=[f"the engine is judged by its real taps, since {why}"])


def unchanged(frozen: FrozenWindow, proof: Proof, found: InGraphs) -> Case:
    """The rows are those of the proof, but for what the program computes outside its graph."""
    expected = StoredTaps(frozen.table, frozen.taps, OF_A_GRAPH)
    engine = expected.meet(
        Aligned({name: each.tensor(held_by(each)) for name, each in found.taps.items()}, set())
    )
    rows = [
        replace(expected.row(row.name, engine.tensors[row.name]), aliases=row.aliases)
        if row.name in engine.tensors
        else replace(row)
        for row in proof.rows
    ]
    case = Case("", rows, facts=proof.facts | {GRAPH: f"unchanged since it was frozen: {proof.facts[GRAPH]}"})
    case.profiles = expected.profiles
    for claim in (RESULTS, LIMITS, BLOCKS):
        case.account.enter(claim, "the graph has the hash that was frozen")
    return case
