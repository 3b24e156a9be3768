"""From what an engine gave to a dump whose taps have our names."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dumps import Dump
from dumps.taps import TapTable, conform
from parity.capture.again import run_again
from parity.capture.candidates import Candidate
from parity.capture.live import Live
from parity.capture.program import Captured
from parity.capture.stream import candidates, fitting, possible_taps
from parity.graph.flow import Flow
from parity.graph.store import Store
from parity.graph.watching import watch
from parity.match.in_graphs import InGraphs, find_in
from parity.match.matching import Matcher
from parity.match.notes import matching_notes, sources_of
from parity.match.targets import Targets
from parity.verdict.align import TapNames, our_names


@dataclass(frozen=True)
class Matched:
    dump: Dump
    sources: Mapping[str, str] = field(
        default_factory=dict
    )  # each tap that was sought, and where it was found
    notes: Sequence[str] = ()
    in_graphs: InGraphs | None = None  # of a captured program

    @classmethod
    def of(cls, matcher: Matcher, in_graphs: InGraphs) -> "Matched":
        return cls(
            Dump(matcher.tensors()),
            sources_of(matcher),
            [*matching_notes(matcher), *in_graphs.notes],
            in_graphs,
        )


def match(
    output: Dump | Captured, table: TapTable, names: TapNames, targets: Callable[[], Targets]
) -> Matched:
    """`targets` may load the reference, so it is called only if some tensor has to be told by its values."""
    if isinstance(output, Captured):
        return _real_taps(output, targets())
    ours = zip(output.tensors, our_names(output, table, names.renames), strict=True)
    unknown = [theirs for theirs, (name, _) in ours if name == theirs and not table.ordered([name])]
    return _by_value(output, unknown, names, targets()) if unknown and names.by_value else Matched(output)


def match_results(output: Dump | Captured, tapped: Matched) -> Dump:
    """Of a run with no taps."""
    if isinstance(output, Dump):
        return output
    found = tapped.in_graphs
    assert found
    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        return found.results_of(run_again(output, found.flow, Store(Path(folder)), found.result_values))


def _by_value(dump: Dump, unknown: Sequence[str], names: TapNames, targets: Targets) -> Matched:
    table = targets.table
    if not (unknown := [name for name in unknown if not targets.knows(name)]):
        return Matched(dump)
    aliases = table.aliases(targets.shapes)
    named = {aliases.get(name, name): value for name, value in our_names(dump, table, names.renames)}
    table.supply_results(named, {})
    named = {tap: conform(named[tap], shape)[0] for tap, shape in targets.shapes.items() if tap in named}
    matcher = Matcher(targets, ordered=False, named=named)
    matcher.add([Candidate(name, dump.tensors[name]) for name in unknown])
    if not (matcher.found or matcher.doubts):
        return Matched(dump)
    taken = {match.view.candidate.name for match in matcher.found.values()}
    others = {name: value for name, value in dump.tensors.items() if name not in taken}
    whole = Dump(matcher.tensors() | others, dump.manifest)
    return Matched(whole, sources_of(matcher), matching_notes(matcher))


def _real_taps(captured: Captured, targets: Targets) -> Matched:
    """What the program itself computes for each tap."""
    fits, matcher = fitting(targets.shapes.values()), Matcher(targets, ordered=True)

    def read(live: Live) -> list[Candidate]:
        graph = flow.add(live)
        # Where a value passes around several steps, they all look like one branch.
        wanted = possible_taps(graph, fits, targets.table.passes_around)
        real = watch(flow, graph, live, wanted)
        return candidates(graph, {each: real[each] for each in wanted})

    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        flow = Flow(Store(Path(folder)), matrices=False)
        return Matched.of(*find_in(captured, matcher, flow, read))
