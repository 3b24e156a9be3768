"""From what an engine gave to a dump whose taps have our names."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from dumps import Dump
from dumps.taps import TapTable, conform
from parity.capture.candidates import Candidate, Shape, View
from parity.capture.pieces import by_node, joined
from parity.capture.program import WITH_BRANCHES, Captured, Program
from parity.errors import EngineCrash, ParityError
from parity.match.matching import Matcher
from parity.match.notes import matching_notes, sources_of
from parity.match.targets import Targets
from parity.verdict.align import TapNames, our_names

_MOST_FINER_BYTES = 1 << 30


@dataclass(frozen=True)
class Matched:
    dump: Dump
    # Each tap that was sought, and where it was found.
    sources: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    # Of a captured program: the tensor of each result, the result after which its graph goes on, and a way to get
    # more of its tensors.
    results: Mapping[str, View] = field(default_factory=dict)
    goes_on_after: str | None = None
    finer: Callable[[Collection[Shape]], Sequence[Candidate]] | None = None


def match(
    output: Dump | Captured, table: TapTable, names: TapNames, targets: Callable[[], Targets]
) -> Matched:
    """`targets` may load the reference, so it is called only if some tensor has to be told by its values."""
    if isinstance(output, Captured):
        return _captured(output, targets())
    ours = zip(output.tensors, our_names(output, table, names.renames), strict=True)
    unknown = [theirs for theirs, (name, _) in ours if name == theirs and not table.ordered([name])]
    return _by_value(output, unknown, names, targets()) if unknown and names.by_value else Matched(output)


def match_results(output: Dump | Captured, tapped: Matched) -> Dump:
    """Of a run with no taps. Of a captured program, each result's node is read in a run that nothing else interrupts."""
    if isinstance(output, Dump):
        return output
    return Dump({name: _read_alone(output, at).tensor(cropped=False) for name, at in tapped.results.items()})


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


def _captured(captured: Captured, targets: Targets) -> Matched:
    # Where a value passes around several steps, they all look like one branch.
    with captured.running(
        targets.shapes.values(), WITH_BRANCHES if targets.table.passes_around else None
    ) as program:
        matcher = _as_it_runs(program, targets, captured.in_pieces)
        if not matcher.found:
            raise ParityError(
                f"{program.name} ran {program.trace.graphs} ggml graphs, and none holds a tap of this model on "
                "this input.\nCheck that the command loads {file} and encodes the whole input."
            )
        dump, notes = Dump(matcher.tensors()), matching_notes(matcher)
        if program.trace.stopped:
            notes.append("the program was stopped, as it had given many times the bytes of all taps")
    results = dict[str, View]()
    for result, same in targets.table.results.items():
        found = [matcher.found[name].view for name in (result, *same) if name in matcher.found]
        results |= {result: found[0]} if found else {}
    last = max(results, key=lambda name: matcher.candidates.index(results[name].candidate), default=None)
    graphs = max(max(match.view.candidate.graphs) for match in matcher.found.values())
    finer = partial(_finer, captured, len(targets.shapes), graphs + (matcher.output not in matcher.found))
    goes_on_after = last if last and results[last].candidate.read_later else None
    return Matched(dump, sources_of(matcher), notes, results, goes_on_after, finer)


def _as_it_runs(program: Program, targets: Targets, to_the_end: bool) -> Matcher:
    """The program is left waiting once it has given the output, and so never reaches its decoder."""
    matcher, seen = Matcher(targets, ordered=True), list[Candidate]()
    size = math.prod(targets.shapes[matcher.output])

    def in_pieces() -> Matcher:
        whole = Matcher(targets, ordered=True)
        whole.add([each for pieces in by_node(seen) for each in joined(pieces)])
        return whole

    for candidates in program.graphs():
        seen += candidates
        if to_the_end:
            continue
        matcher.add(candidates)
        if matcher.output in matcher.found:
            return matcher
        sizes = ([each.value.size for each in pieces] for pieces in by_node(seen) if pieces[-1] in candidates)
        completed = any(sum(each[:-1]) < size <= sum(each) for each in sizes if len(each) > 1)
        if completed and (whole := in_pieces()).output in whole.found:
            return whole
    program.require_an_orderly_end()
    return in_pieces() if to_the_end else matcher


def _read_alone(captured: Captured, view: View) -> View:
    first, pieces = view.candidate, list[Candidate]()
    with captured.running([view.shape], first.node) as program:
        for candidates in program.graphs():
            pieces += [
                each for each in candidates if each.node == first.node and each.graphs[0] in first.graphs
            ]
            for again in joined(pieces) if len(pieces) == len(first.graphs) else ():
                if again.value.shape == first.value.shape:
                    return replace(view, candidate=again)
        program.require_an_orderly_end()
    raise EngineCrash(f"did not compute {first.name} again when only that was read")


def _finer(captured: Captured, steps: int, last_graph: int, shapes: Collection[Shape]) -> list[Candidate]:
    """The program runs once more. Every block gives tensors of these shapes, so there may be too many."""
    found = list[Candidate]()
    if 4 * steps * sum(map(math.prod, shapes)) <= _MOST_FINER_BYTES:
        with captured.running([*shapes] * steps, WITH_BRANCHES) as program:
            for candidates in program.graphs():
                found += candidates
                if candidates[0].graphs[0] >= last_graph:
                    break
    return found
