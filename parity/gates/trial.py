"""One engine, run on the inputs of its golden."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from parity.causes.budget import Budget
from parity.faults.ids import is_of_a_graph
from parity.gates.against_golden import AgainstGolden
from parity.gates.frozen_graph import AgainstFrozenGraph, FrozenWindow
from parity.gates.golden import FrozenInput, Golden, Proof
from parity.gates.prepared import PreparedCase
from parity.gates.proving import Proving
from parity.gates.staleness import Pair
from parity.graph.store import Store
from parity.runs.against_graph import AgainstGraph
from parity.runs.against_replay import AgainstReplay
from parity.runs.explain import explain
from parity.runs.run import Session, engine_facts, shows_its_graph, task_of
from parity.verdict.precision import Precision, allowed
from parity.verdict.result import Case


@dataclass
class Trial:
    prepared: PreparedCase
    golden: Golden
    pairs: Sequence[Pair]
    proves: bool = False  # a graph that the golden does not know is held against upstream itself
    _proofs: dict[str, tuple[Case, Proof]] = field(default_factory=dict)

    def cases(self, facts: dict[str, str], provenance: dict[str, str]) -> list[Case]:
        """What the engine says of itself goes into the two mappings."""
        prepared, golden, job = self.prepared, self.golden, self.prepared.entry.job
        windows = {
            digest: (each.taps or job.architecture.taps, each.windows[n])
            for digest, each, n in self._windows()
        }
        f16_sums = all(frozen.has_f16_sums for _, frozen in self.pairs)
        with (
            tempfile.TemporaryDirectory(prefix="parity-") as scratch,
            prepared.engine.started(task_of(prepared.reference, prepared.file, f16_sums)) as engine,
        ):
            precision, why = allowed(
                golden.origin["precision"], engine.info.declared, golden.allowed, frozen=True
            )
            facts |= engine_facts(engine, precision, why)
            provenance |= engine.info.versions
            against = AgainstGolden(windows, precision, job.left_out, golden.own_precision, golden.version)
            by_graph = shows_its_graph(engine) and not prepared.entry.accept
            graph = self._graph(Store(Path(scratch)), precision) if by_graph else None
            cases = Session(engine, against, job.command_line, graph).check([clip for clip, _ in self.pairs])
            engine.require_its_device({each for case in cases for each in case.devices})
            if isinstance(graph, Proving):
                explain(graph.upstream.real.failures, Budget(job["cause_budget"]))
        return cases

    def proved(self) -> list[FrozenInput]:
        """The golden's inputs, with the proofs of the graphs that have passed."""
        new = {id(each): dict(each.proofs) for each in self.golden.inputs}
        for digest, frozen, number in self._windows():
            if digest in self._proofs and self._proofs[digest][0].passed:
                new[id(frozen)][number] = self._proofs[digest][1]
        return [replace(each, proofs=new[id(each)]) for each in self.golden.inputs]

    def _windows(self) -> Iterator[tuple[str, FrozenInput, int]]:
        for clip, frozen in self.pairs:
            for number, window in enumerate(clip.windows(self.prepared.entry.job.architecture)):
                yield window.digest, frozen, number

    def _graph(self, store: Store, precision: Precision) -> AgainstFrozenGraph:
        prepared, job = self.prepared, self.prepared.entry.job
        scope = [prepared.engine.name, *job.left_out]
        windows = {
            digest: FrozenWindow(
                each.taps or job.architecture.taps,
                (each.unrounded or each.windows)[n],
                each.proofs[n] if n in each.proofs and each.proofs[n].scope == scope else None,
            )
            for digest, each, n in self._windows()
        }
        if not self.proves:
            return AgainstFrozenGraph(self.golden, windows, store, job.left_out)
        allow = [each for each in job.allow if not is_of_a_graph(each)]
        real = AgainstReplay(
            prepared.reference, prepared.file, precision, None, allow, job.left_out, False, False
        )
        upstream = AgainstGraph(real, store, job.allow, job["precision"] and precision.name)
        return Proving(
            self.golden, windows, store, job.left_out, upstream=upstream, scope=scope, made=self._proofs
        )
