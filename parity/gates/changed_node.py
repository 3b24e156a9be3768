"""Where a graph departs from the one that was frozen."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from dumps.format import Array
from parity.departures.facts import weight_name
from parity.departures.places import name_of, place_of
from parity.gates.golden import Proof
from parity.graph.marks import Change, Later, summary_of
from parity.graph.values import Node, Value
from parity.match.in_graphs import InGraphs
from parity.match.interpreted import Interpreter
from parity.verdict.result import Case, Row


class Summarising(Interpreter):
    @cached_property
    def summaries(self) -> dict[Value, Sequence[float]]:
        return {}

    def compute(self, value: Value, sources: Sequence[Any]) -> Array:
        self.summaries[value] = summary_of(value, array := super().compute(value, sources))
        return array


def described(value: Value) -> str:
    return f"{name_of(value)} {[size for size in value.shape if size != 1]}"


def _at(value: Value) -> str:
    return f"{described(value)}, at {', '.join(filter(None, place_of(value)))}"


def blame(case: Case, proof: Proof, found: InGraphs, summaries: Mapping[Value, Sequence[float]]) -> None:
    """A tap is found by its values, so one that is far off is not, and one that is changed later looks right."""
    right = {
        value: (row, proof.marks[place].id)
        for row in case.rows
        if row.status == "pass" and row.name in found.taps and row.name in proof.taps
        for value, place in zip(found.taps[row.name].values, proof.taps[row.name], strict=False)
        if value in summaries
    }
    later = Later(proof.marks, summaries, {value: id for value, (_, id) in right.items()})
    limits: dict[Value, float] = {
        value: row.limit.tensor for value, (row, _) in right.items() if row.limit and isinstance(value, Node)
    }
    if put_in := next(later.put_in_after(limits), None):
        _fail_first(case, right[put_in[0]][0], "the next step does not read it as it is")
        case.narrowed = f"the frozen graph did not have {_at(put_in[1])}"
    elif (
        (row := case.first_bad)
        and row is not case.rows[0]
        and (change := _first_change(row, case, later, proof, found))
    ):
        case.narrowed = _told(change, proof)
        onward = [
            name
            for name, places in proof.taps.items()
            if change.was is not None and max(places) >= change.was
        ]
        name = min(onward, key=lambda name: max(proof.taps[name]), default=None)
        for lost in (
            each
            for each in case.rows[: case.rows.index(row)]
            if each.name == name and each.status == "skipped"
        ):
            _fail_first(case, lost, "no tensor of the graph is near it")


def _fail_first(case: Case, row: Row, description: str) -> None:
    for later in (each for each in case.rows[case.rows.index(row) + 1 :] if each.status == "fail"):
        later.follows = True
    row.status, row.description, row.error = "fail", description, None


def _first_change(row: Row, case: Case, later: Later, proof: Proof, found: InGraphs) -> Change | None:
    """What was taken for the tap may be a right value that is only near it, so the graph's own results come next."""
    first, *others = found.flow.graphs[
        max(value.graph for each in found.taps.values() for value in each.values) :
    ]
    graphs = [first, *(each for each in others if each.number < len(proof.known.digests))]
    limit = next((each.limit.tensor for each in reversed(case.rows) if each.limit), 0)
    tolerance = min(row.error.tensor / 10, row.limit.tensor) if row.error and row.limit else limit
    own = later.first_change(found.taps[row.name].values, tolerance) if row.name in found.taps else None
    return own or later.first_change([each for graph in graphs for each in graph.results], tolerance)


def _told(change: Change, proof: Proof) -> str:
    said = f"the graph first differs from the frozen one in {_at(change.value)}"
    if change.reads:
        what = weight_name(change.reads, ()) if change.reads.tensor.lasting else "an input"
        return f"{said}, which reads {what} with other values"
    was = change.was is not None and proof.marks[change.was].name
    return f"{said}, where that had {was}" if was and was != described(change.value) else said
