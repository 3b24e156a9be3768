"""Every departure of a failing graph: grouped, named where the catalogue knows it, and weighed by the output."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from dumps.reference.ops import Edit, Proceed, Result
from parity.causes.budget import Budget
from parity.causes.naming import name_causes, widen_ids
from parity.departures.replay import Found, GraphReplay
from parity.faults import allowances
from parity.faults.ids import in_a_graph, is_of_a_graph
from parity.progress import waiting
from parity.verdict.limits import distance
from parity.verdict.result import Case, Cause, Departure, Row
from parity.verdict.rows import measured

_MOST_WEIGHED = 4


Group = tuple[Departure, list[tuple[str, Found]]]  # with each of its places


def list_departures(case: Case, replay: GraphReplay, budget: Budget) -> None:
    rows = [
        row
        for row in replay.rows
        if row.status == "fail" and not row.follows and row.name not in replay.fell_back
    ]
    found = {row.name: own for row in rows if (own := replay.departures(row.name, row))}
    known = _confirmed(replay, found)
    # The catalogue gives the words for the rest. With no place in the graph, as in a front end, it is all there is.
    unplaced = [row for row in rows if row.name not in found]
    unnamed = [row for row in rows if any(each.worded.known not in known for each in found.get(row.name, ()))]
    causes = name_causes(replay, budget, rows=unplaced) | name_causes(
        replay, budget, rows=unnamed, most_in_vain=1
    )
    if budget.left >= 0:
        widen_ids(replay, causes)
    groups: dict[str, Group] = {}
    for row in (each for each in rows if each.name in found):
        _enter(row, found[row.name], known, groups)
    case.departures = [departure for departure, _ in groups.values()]
    _weigh(replay, [*groups.values()][:_MOST_WEIGHED])


def _enter(row: Row, own: Sequence[Found], known: Collection[str], groups: dict[str, Group]) -> None:
    """A step's departures go into their groups, and are the cause of its row unless the catalogue has named that."""
    kinds, all_ids = [each.worded.kind for each in own], list[str]()
    # One confirmed fault may part the two sides several times in a step.
    whole = row.cause.text if row.cause and len(set(kinds)) > 1 and len(row.cause.ids) == 1 else None
    for each in own:
        departure, places = groups.setdefault(whole or each.worded.kind, (each.worded.departure, []))
        id = each.worded.known if each.worded.known and each.worded.known in known else each.worded.id
        ids = row.cause.ids if row.cause else [id] if each.moves else []
        if row.cause and (whole or len(set(kinds)) == 1) and not places:
            departure.title = row.cause.text
        if not places:
            departure.since = next(iter(row.covers), None)
        places.append((row.name, each))
        departure.taps += [row.name] * (not whole or each is own[0])
        departure.ids, all_ids = _widest([*departure.ids, *ids]), [*all_ids, *ids]
    text = ", and ".join(dict.fromkeys(each.worded.departure.title for each in own))
    row.cause = row.cause or Cause(
        text, f"at {own[0].worded.departure.blamed.place}", kinds, _widest(all_ids)
    )
    row.no_cause = row.closest = None


def _widest(ids: Sequence[str]) -> list[str]:
    """Of the sizes that one departure has in several places, the largest serves them all."""
    found: dict[str, str] = {}
    for id in ids:
        name = id.partition("=")[0] if is_of_a_graph(id) else id
        found[name] = max(
            id,
            found.get(name, id),
            key=lambda each: float(each.partition("=")[2] or 0) if name != each else 0,
        )
    return list(found.values())


def _confirmed(replay: GraphReplay, found: dict[str, list[Found]]) -> set[str]:
    """The catalogue's ids change upstream wherever they fit, so they are given only if that mends all and harms none."""
    ids = {each.worded.known for own in found.values() for each in own if each.worded.known}
    if not ids:
        return set()
    edits = [allowances.edit(each) for id in ids for each in in_a_graph(id)]
    with waiting("confirming known departures"):
        changed = replay.model.run(replace(replay.request, edits=[*edits, *replay.request.edits]))

    def must_pass(row: Row) -> bool:
        return (
            all(each.worded.known for each in found[row.name])
            if row.name in found
            else row.status == "pass" and not replay.is_excused(row.name)
        )

    rows = [row for row in replay.rows if row.error and row.name in replay.floors and must_pass(row)]
    holds = all(
        measured(row.name, replay.engine.tensors[row.name], changed[row.name], replay.floors[row.name]).status
        == "pass"
        for row in rows
    )
    return ids if holds else set()


def _weigh(replay: GraphReplay, groups: Sequence[Group]) -> None:
    """Upstream runs free, with what each departure adds to the taps of its steps."""
    output = next(
        (tap for tap in reversed(replay.taps) if tap in replay.floors and tap in replay.request.given), None
    )
    weighable = [(departure, places) for departure, places in groups if all(each.moves for _, each in places)]
    if not (output and weighable):
        return
    free = replace(replay.passes.request, float64=False)
    plain = vars(replay.passes).get("truth") or replay.passes.run(free, "weighing the departures")
    for departure, places in weighable:

        def add(op: Result, proceed: Proceed, places: list[tuple[str, Found]] = places) -> Any:
            moves = [replay.moves[each.moves] for tap, each in places if tap == op.name and each.moves]
            turned = (each.T if op.turned else each for each in moves)
            return proceed(op) + sum(torch.from_numpy(each).reshape(op.value.shape) for each in turned)

        moved = replay.passes.run(
            replace(free, edits=[Edit(Result, add, piecewise=True), *free.edits]), "weighing the departures"
        )
        departure.moves = distance(moved[output], plain[output]).tensor
