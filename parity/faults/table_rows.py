"""Which row of a table each frame got: of the token embedding, or of the positions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dumps.reference.ops import Lookup, Positions, Proceed
from parity.faults import positions
from parity.faults.fault import Clues, Fault
from parity.verdict.limits import as_rows

_BEFORE, _BEYOND = 64, 1100  # sinusoids that are tried, before position 0 and after the last
_MOST_LISTED, _MOST_SHOWN = 64, 3


def _ids(op: Lookup | Positions) -> Tensor:
    return op.ids.reshape(-1).long() if isinstance(op, Lookup) else torch.arange(len(op.table)) + op.first


def _table(op: Lookup | Positions) -> tuple[Tensor, int]:
    """With the number of its first row."""
    if isinstance(op, Lookup):
        return op.context.parameters[op.table], 0
    if not positions.is_sinusoids(op):
        return op.table, op.first
    longer = replace(op, table=op.table[:1].expand(_BEFORE + len(op.table) + _BEYOND, -1))
    return positions.sinusoids(longer, -_BEFORE), -_BEFORE


def _rows(op: Lookup | Positions, ids: Tensor) -> Tensor:
    if isinstance(op, Lookup):
        return replace(op, ids=ids.reshape(op.ids.shape)).run()
    table, first = _table(op)
    return table[ids - first]


def _under(rule: str, ids: Tensor) -> Tensor:
    """A rule is its kind, and then its numbers."""
    kind, *rest = rule.split(":")
    numbers = list(map(int, rest))
    if kind == "at":
        return ids.index_put((torch.tensor(numbers[::2]),), torch.tensor(numbers[1::2]))
    (n,), start = numbers, int(ids[0])
    if kind == "late":
        return torch.cat([ids.new_tensor([n]), ids[:-1]])
    return {"plus": ids + n, "stuck": ids.clamp(max=n), "restarts": start + (ids - start) % max(n, 1)}[kind]


def _rule_for(own: Tensor, got: Tensor) -> str | None:
    """The simplest that fits. A few rows may be misread, where neighbours are much alike."""
    wrong = (own != got).nonzero().ravel().tolist()
    if not wrong:
        return None
    rules = [
        f"plus:{int((got - own).median())}",
        f"stuck:{int(got[-1])}",
        f"restarts:{wrong[0]}",
        f"late:{int(got[0])}",
    ]
    best = min(rules, key=lambda rule: int((_under(rule, own) != got).sum()))
    if 4 * int((_under(best, own) != got).sum()) < len(wrong) and len(wrong) > 1:
        return best
    return ":".join(["at", *(f"{at}:{int(got[at])}" for at in wrong)]) if len(wrong) <= _MOST_LISTED else None


def _measured(op: Lookup | Positions, clues: Clues) -> list[str]:
    """The step's result is taken to follow each channel of the rows by a factor, which a replay without them shows."""
    own, (table, first) = _ids(op), _table(op)
    rows, got, output = _rows(op, own).reshape(len(own), -1), own, clues.expected
    if as_rows(clues.actual).shape != rows.shape:
        return []
    without = as_rows(output - clues.probe(lambda op, _, run: 0 * run(op)))
    gains = (without * rows.numpy()).sum(0) / (rows.square().sum(0).numpy() + 1e-30)
    gains = np.where(np.abs(gains) > 0.1 * np.median(np.abs(gains)), gains, np.inf)
    for _ in range(2):
        wanted = rows + torch.from_numpy(as_rows(clues.actual - output) / gains)
        found = torch.cat([torch.cdist(part, table).argmin(1) for part in torch.split(wanted, 64)]) + first
        if torch.equal(found, got):
            break
        got, rows = found, table[found - first]
        output = clues.probe(lambda op, _, run, got=got: _rows(op, got))  # type: ignore[misc]
    return list(filter(None, [_rule_for(own, got)]))


def _says(op: Lookup | Positions, rule: str) -> str:
    own, (kind, *rest) = _ids(op), rule.split(":")
    counts_up = isinstance(op, Positions) or (len(own) > 2 and bool((own.diff() == 1).all()))
    what, got = "position" if counts_up else "id", _under(rule, own)
    places = (own != got).nonzero().ravel().tolist()
    listed = ", ".join(f"{int(got[at])} for {int(own[at])} at place {at}" for at in places[:_MOST_SHOWN])
    return {
        "plus": f"positions start at {int(got[0])}, not {int(own[0])}"
        if counts_up
        else f"every id is {int(rest[0]):+} off",
        "stuck": f"the {what} is stuck at {rest[0]}",
        "restarts": f"the {what} starts again after {rest[0]} rows",
        "late": f"the engine was given other tokens: {rest[0]} in front, and the rest one place late",
        "at": f"the engine has other {'positions' if counts_up else 'tokens'}: {listed}"
        + (f", and {len(places) - _MOST_SHOWN} more" if places[_MOST_SHOWN:] else ""),
    }[kind]


def _forms(op: Positions, rule: str) -> Iterator[tuple[Fault, Any]]:
    if rule.startswith("plus:") and positions.is_sinusoids(op):
        yield positions.FIRST_POSITION, op.first + int(rule.removeprefix("plus:"))


def _change(op: Lookup | Positions, rule: str, run: Proceed) -> Any:
    return _rows(op, _under(rule, _ids(op)))


MEASURED = [
    Fault("table rows", Lookup, _says, _change, values=("plus:1",), guess=_measured, scope="one"),
    Fault("position rows", Positions, _says, _change, values=("plus:1",), guess=_measured, forms=_forms),
]
