"""A ggml program, judged by its graph in float64, by its weights and by its kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

from dumps import Dump
from dumps.format import Array
from dumps.upstream import Options
from parity.capture.program import Captured
from parity.capture.stream import fitting, label
from parity.departures.facts import of_the_graph, of_the_weights, weight_name
from parity.faults import ids
from parity.graph.store import Store
from parity.graph.values import Node, ancestry
from parity.inputs.clip import Clip
from parity.match.exact import ExactMatcher
from parity.match.in_graphs import InGraphs, NoTap, find_in
from parity.match.interpreted import Interpreter
from parity.match.known_graphs import KnownGraphs
from parity.match.outputs import Matched, match
from parity.progress import waiting
from parity.runs.against_replay import AgainstReplay
from parity.runs.explain import Failure
from parity.runs.real_run import Shipping, judge_real_run, rounds_more_than_asked
from parity.subjects.file import weight_types
from parity.verdict.account import WEIGHTS
from parity.verdict.align import TapNames, some
from parity.verdict.judge import Untapped
from parity.verdict.precision import OF_A_GRAPH, Precision, coarsest, precision_for
from parity.verdict.result import Case, Problem, Row
from parity.verdict.scope import TOKENS

if TYPE_CHECKING:
    from dumps.reference import HookedModel
    from parity.departures.replay import GraphReplay

_MOST_FAULTS = 200


@dataclass(eq=False)
class AgainstGraph:
    real: AgainstReplay  # for the program's real taps, where its graph does not tell
    store: Store
    allow: Sequence[str] = ()
    asked: str | None = None  # the user's precision

    def __post_init__(self) -> None:
        self._edits = {each: id for id in self.allow for each in ids.in_a_graph(id)}
        self.exact = replace(self.real, file=None, precision=OF_A_GRAPH, allow=list(self._edits), unneeded=[])

    @property
    def least(self) -> str:
        """The rounding that any product is allowed, whatever its types."""
        return self.asked or "f32"

    def needs_taps(self, case: Case) -> bool:
        return rounds_more_than_asked(case, self.asked, precision_for(weight_types(self.real.file)))

    def judge(self, clip: Clip, program: Shipping, minor: bool) -> tuple[Case, Matched, Dump]:
        """Also what was matched, and the results as the program really gives them.

        A graph that has passed is known again by its hash. Its kernels and its real output are judged each time.
        """
        real, key = self.real, self.real.key(clip, minor, [self.allow, program.identity])
        store = real.store if real.reference.cacheable and (minor or not real.draws) else None
        # Remarks set the real output beside upstream's, which is not kept.
        store = (
            None if real.reference.architecture.remarks and not minor and real.details is not False else store
        )
        kept = store and store.recall(key)
        if kept and (found := KnownGraphs(**kept["graphs"]).found_in(program.captured, self.store)):
            case, replay = real.recalled(kept), None
            matched = Matched(Dump({}), kept["sources"], kept["matching"], found)
        else:
            case, matched, replay = self.by_the_graph(clip, program.captured, minor)
            if store and replay and matched.in_graphs and not (case.failed or replay.fell_back):
                graphs = asdict(KnownGraphs.of(matched.in_graphs))
                store.keep(
                    key,
                    real.to_keep(case)
                    | {"graphs": graphs, "sources": matched.sources, "matching": matched.notes},
                )
        if not (case.failed or real.reference.architecture.remarks):  # so a large model's taps go now
            replay, matched = (
                None,
                replace(
                    matched,
                    dump=Dump({}),
                    in_graphs=matched.in_graphs and replace(matched.in_graphs, taps={}),
                ),
            )
        if not matched.in_graphs:
            return case, matched, Dump({})
        results = judge_real_run(case, program, self.store, matched.in_graphs, self.least)
        if (
            replay
            and real.wants_details(replay, minor)
            and (output := replay.table.output) in results.tensors
        ):
            real.add_remarks(case, replay, results.tensors[output])
        return case, matched, results

    def by_the_graph(
        self, clip: Clip, captured: Captured, minor: bool
    ) -> tuple[Case, Matched, GraphReplay | None]:
        reference, targets = self.real.reference, self.exact.targets(clip)
        binder = reference.binder(reference.hooked(), lambda: clip.source)
        targets = replace(targets, names_of=lambda leaf: binder(leaf).names)
        interpreter = Interpreter(
            self.store, binder, fitting(targets.shapes.values()), targets.table.passes_around
        )
        try:
            with waiting("running the engine's graph in float64"):
                matched = Matched.of(
                    *find_in(
                        captured, ExactMatcher(targets, ordered=True), interpreter.flow, interpreter.read
                    )
                )
        except NoTap:
            if not interpreter.strangers:
                raise
            count = len(set(interpreter.strangers))
            said = f"none of the {count} matrices in the program's graphs is the checkpoint's; check --model"
            return Case("", problems=[Problem(WEIGHTS, said)]), Matched(Dump({})), None
        found = matched.in_graphs
        assert found

        def real_taps(against: AgainstReplay) -> Case:
            real = match(captured, targets.table, TapNames(), lambda: against.targets(clip))
            return against.judge(clip, real, TapNames(), Untapped(), minor=True)

        model = reference.hooked().on(clip.source, matched.dump.tensors)
        case, replay = self.judge_taps(
            model, clip.source, reference.options, matched.dump, interpreter, found, real_taps
        )
        self.exact.finish(case, replay, minor)
        self.real.library = self.exact.library
        if self.real.wants_details(replay, minor):
            self.real.add_weight_rounding(case, replay)
        return case, matched, replay

    def judge_taps(
        self,
        model: HookedModel,
        source: Array,
        options: Options,
        dump: Dump,
        interpreter: Interpreter,
        found: InGraphs,
        real_taps: Callable[[AgainstReplay], Case],
        exact: AgainstReplay | None = None,
    ) -> tuple[Case, GraphReplay]:
        """The graph and the weights. `real_taps` judges the program's own values, for steps that need them."""
        from parity.departures.listing import list_departures
        from parity.departures.replay import GraphReplay

        exact, names = exact or self.exact, TapNames()
        values = [value for each in found.taps.values() for value in each.values]
        bounds = {leaf: interpreter.binder(leaf) for leaf in interpreter.leaves(values)}
        weights = {
            leaf: bound
            for leaf, bound in bounds.items()
            if bound.names or bound.fault or leaf.tensor.is_weight
        }
        rounding = coarsest(
            [self.real.precision.name, precision_for(bound.type for bound in weights.values())]
        )

        @cache
        def real_case() -> Case:
            precision = self.real.precision if rounding == self.real.precision.name else Precision(rounding)
            return real_taps(
                replace(self.real, precision=precision, store=None, deep=None, unneeded=[], failures=fallen)
            )

        def real_row(name: str) -> Row:
            rows = [
                each
                for each in real_case().rows
                if name in (each.name, *each.covers) and each.status != "skipped"
            ]
            if rows and (rows[0].name == name or rows[0].status == "fail"):
                return rows[0] if rows[0].name == name else Row(name, "fail", description=rows[0].description)
            return Row(name, "inconclusive", description="the program's real values for it cannot be found")

        fallen, pinned = (
            list[Failure](),
            [each for each in self.allow if ids.is_of_a_graph(each) and not each.startswith(f"{TOKENS}-")],
        )
        passes = exact.needed_passes(model, source, options, dump, names)
        replay = GraphReplay(passes, interpreter, found.taps, pinned, real_row)
        case = replay.judged(dump, names, None, exact.leave_out)

        unneeded = {self._edits[id]: why for id, why in exact.unneeded[-1].items()}
        # A departure that has changed or grown no longer has its id, so only a pass shows that one has gone.
        gone = [] if case.first_bad else [id for id in pinned if id not in replay.used]
        self.real.unneeded.append(unneeded | dict.fromkeys(gone, "the graph has no such departure"))
        faults = [
            Problem(weight_name(leaf, bound.names), bound.fault)
            for leaf, bound in weights.items()
            if bound.fault
        ]
        case.weight_faults = [] if WEIGHTS in exact.leave_out else faults[:_MOST_FAULTS]
        case.problems += case.weight_faults
        nodes = [
            each
            for each in ancestry(values, interpreter.flow.taken_as_real)
            if isinstance(each, Node) and not each.is_part
        ]
        binder = interpreter.binder
        loose = [
            leaf
            for leaf, bound in bounds.items()
            if not bound.names and leaf in binder.tables and binder.recognises(leaf)
        ]
        if loose and WEIGHTS not in exact.leave_out:
            case.account.lacking[WEIGHTS] = (
                f"{weight_name(loose[0], ())} is like one of the checkpoint's tensors and is none of them, and this "
                "input reads only a part of it. To judge it by that part alone, pass --leave-out weights."
            )
        case.facts["graph"] = of_the_graph(case, len(nodes), replay.fell_back)
        case.facts["its weights"] = of_the_weights([*weights.values()])
        case.notes += [
            f"{name} is judged by the program's real values at {rounding}, as {why}"
            for name, why in replay.fell_back.items()
        ]
        if opaque := [label(each) for each in nodes if each.is_opaque]:
            case.notes.append(
                f"these cannot be computed here, so their real results stand in: {some(opaque, 3)}"
            )
        if case.first_bad:
            own = [row for row in case.failures if row.name not in replay.fell_back]
            self.real.failures += fallen if len(own) < len(case.failures) else []
            self.real.failures += (
                [Failure(case, lambda: replay, explain=lambda budget: list_departures(case, replay, budget))]
                if own
                else []
            )
        return case, replay
