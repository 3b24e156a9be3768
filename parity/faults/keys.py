"""Which keys each query saw. That is measured, and then put in words."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dumps.format import Array
from dumps.reference.ops import Attention, Proceed
from parity.faults.fault import Clues, Fault

ALL = -1
_HIDDEN = -1e3  # a score this far down hides its key
_TELLING = 0.3  # of a row's error, that may remain under the right keys

Spans = tuple[Array, Array]  # each query's first key, and its last


class Rule(NamedTuple):
    """Rows come in blocks. A query sees its own, and so many rows to either side of it."""

    causal: int = 0
    back: int = ALL
    ahead: int = ALL
    block: int = 1
    first: int = 0  # keys that are hidden at the start
    last: int = 0  # and at the end

    def spans(self, op: Attention) -> Spans:
        rows, keys = np.arange(op.q.shape[-2]), op.k.shape[-2]
        start = rows // self.block * self.block
        low = np.maximum(0 * rows if self.back == ALL else start - self.back, self.first)
        high = np.minimum(
            0 * rows + keys if self.ahead == ALL else start + self.block - 1 + self.ahead,
            keys - 1 - self.last,
        )
        high = (np.minimum(high, rows) if self.causal else high).clip(0)
        return np.minimum(low, high), high

    def __str__(self) -> str:
        sides = {"before it": self.back, **({} if self.causal else {"after it": self.ahead})}
        reach = " and ".join(f"{'all' if n == ALL else n} {side}" for side, n in sides.items() if n)
        if self.block > 1:
            said = f"windows of {self.block} rows: a query's own{' up to itself' if self.causal else ''}"
            said += reach and f", with {reach}"
        elif set(sides.values()) == {ALL}:
            said = "each query's own key and all before it" if self.causal else "all keys"
        else:
            said = f"a sliding window: each query's own key{reach and f', with {reach}'}"
        hidden = [f"the {end} {n}" for end, n in (("first", self.first), ("last", self.last)) if n]
        return said + (f", but for {' and '.join(hidden)}" if hidden else "")


def _same(one: Spans, other: Spans) -> bool:
    return all(np.array_equal(*pair) for pair in zip(one, other, strict=True))


def _rule_for(spans: Spans, op: Attention) -> Rule | None:
    """The simplest that gives these."""
    (low, high), rows = spans, np.arange(len(spans[0]))
    causal = int(len(rows) > 1 and (high <= rows).all() and high[1] == 1)
    first, last = (
        int(low.min()),
        0 if causal and high[-1] == rows[-1] else op.k.shape[-2] - 1 - int(high.max()),
    )
    moves = np.flatnonzero((np.diff(low) != 0) | ((np.diff(high) != 0) & (not causal))) + 1
    block = max(int(np.gcd.reduce(moves)), 1)
    for size in (1, block):
        start = rows // size * size
        back = int((start - low).max()) if low.max() > first else ALL
        ahead = int((high - start - size + 1).max()) if not causal and high.min() < high.max() else ALL
        if min(back, ahead) >= ALL and _same(
            (rule := Rule(causal, back, ahead, size, first, last)).spans(op), spans
        ):
            return rule
    return None


def _own(op: Attention) -> Rule | None:
    """Upstream's, unless its mask is one that no rule gives."""
    if op.mask is None and op.bias is None:
        return Rule(int(op.causal))
    mask = op.whole_mask
    assert mask is not None
    shape = op.q.shape[-2], op.k.shape[-2]
    seen = (mask > _HIDDEN).expand(*mask.shape[:-2], *shape).reshape(-1, *shape).numpy()
    spans = seen[0].argmax(1), shape[1] - 1 - seen[0, :, ::-1].argmax(1)
    return _rule_for(spans, op) if (seen == _mask(spans, op).numpy()).all() else None


def _start(op: Attention) -> Rule:
    return _own(op) or Rule(int(op.causal))


def _mask(spans: Spans, op: Attention) -> Tensor:
    keys = np.arange(op.k.shape[-2])
    return torch.from_numpy((keys >= spans[0][:, None]) & (keys <= spans[1][:, None]))


def _revealed(op: Attention) -> Tensor | None:
    return op.bias if op.bias is None else op.bias.where(op.bias > _HIDDEN, 0.0)


def _seeing(op: Attention, spans: Spans, run: Proceed) -> Any:
    bias = _revealed(op) if _own(op) else op.bias
    return run(replace(op, causal=False, mask=_mask(spans, op), bias=bias))


def _measured(op: Attention, clues: Clues) -> list[Rule]:
    """Each probe shows every row another span. The row that then comes right saw just what the engine's did."""
    own, rows, end = _start(op), np.arange(op.q.shape[-2]), op.k.shape[-2] - 1
    before = clues.row_errors(clues.expected)

    def right_row(low: Any, high: Any) -> list[int]:
        high = np.clip(high + 0 * rows, 0, end)
        spans = np.clip(low + 0 * rows, 0, high), high
        left = clues.row_errors(clues.probe(lambda op, _, run: _seeing(op, spans, run))) / (
            before + 1e-3 * before.max()
        )
        left[before < 0.03 * before.max()] = 1
        return [int(np.argmax(left <= 2 * left.min()))] if left.min() < _TELLING else []

    found = [Rule(), Rule(1), own._replace(causal=1 - own.causal), own._replace(causal=0, ahead=1)]
    found += [own._replace(first=1), *(own._replace(last=own.last + more) for more in (-own.last, 1, 2, 4))]
    for more in (1, -1) if own.back != ALL else ():
        found.append(own._replace(back=own.back + more, ahead=own.ahead + more * (own.ahead > 0)))
    if len(rows) > 2 and not op.crosses:
        high = own.spans(op)[1]
        found += [own._replace(back=row - 1, block=1) for row in right_row(1, high)]
        for row in right_row(rows, high):
            found += [own._replace(first=row), own._replace(back=0, block=max(row, 1))]
        for row in right_row(0, rows) if not own.causal else ():
            found += [Rule(last=max(end - row, 0)), Rule(0, 0, 0, row + 1), Rule(0, ALL, 0, row + 1)]
            found += [Rule(0, blocks * (row + 1), 0, row + 1) for blocks in (1, 2, 4)]
        for ahead in right_row(0, 2 * rows) if not own.causal else ():
            backs = [ahead, ALL, *(row - 1 for row in right_row(1, rows + ahead))]
            found += [Rule(0, back, ahead) for back in backs]
    rules = (_rule_for(each.spans(op), op) for each in found)
    return [each for each in dict.fromkeys(rules) if each and each != own]


_FORMS: list[tuple[Fault, Callable[[Rule, Any], Rule]]] = []


def _form(name: str, says: Any, rule: Callable[[Rule, Any], Rule], **more: Any) -> Fault:
    """A rule that has a name of its own."""

    def change(op: Attention, value: Any, run: Proceed) -> Any:
        return _seeing(op, rule(_start(op), value).spans(op), run)

    _FORMS.append((fault := Fault(name, Attention, says, change, sought=False, **more), rule))
    return fault


def _forms(op: Attention, measured: Rule) -> Iterator[tuple[Fault, Any]]:
    own = _start(op)
    for fault, rule in _FORMS if own == Rule(own.causal) else ():
        for value in (
            (set(measured) - {0, ALL} if fault.usual(op) != [None] else [None]) if fault.when(op) else ()
        ):
            if _same(rule(own, value).spans(op), measured.spans(op)):
                yield fault, value


def _attends_to_itself(op: Attention) -> bool:
    return op.q.shape[-2] == op.k.shape[-2] and not op.crosses


def _at_most(rows: int, op: Attention) -> int:
    """A window that a short input shows too."""
    return rows if op.k.shape[-2] > rows + 1 else max(op.k.shape[-2] // 2, 1)


def _across_the_batch(op: Attention, _: None, run: Proceed) -> Any:
    batch, mask = len(op.k), op.whole_mask
    k, v = (torch.cat(list(x), dim=-2).expand(batch, -1, -1, -1) for x in (op.k, op.v))
    mask = None if mask is None else mask.repeat(*[1] * (mask.ndim - 1), batch)
    return run(replace(op, k=k, v=v, causal=False, mask=None, bias=mask))


FAULTS = [
    _form(
        "causal mask",
        lambda op, _: (
            "the causal mask is missing" if op.causal else "attention has a causal mask, and should have none"
        ),
        lambda own, _: own._replace(causal=1 - own.causal),
        when=lambda op: op.q.shape[-2] > 1,
    ),
    _form(
        "attention windows",
        "attention is cut into windows of {v} rows",
        lambda own, size: own._replace(back=0, ahead=0, block=size),
        when=_attends_to_itself,
        values=lambda op: [_at_most(50, op)],
    ),
    _form(
        "sliding window",
        "attention reaches only {v} rows from each query, as a sliding window",
        lambda own, reach: own._replace(back=reach, ahead=reach),
        when=_attends_to_itself,
        values=lambda op: [_at_most(20, op)],
    ),
    _form(
        "last keys hidden",
        lambda op, v: f"the mask hides the last {'row' if v == 1 else f'{v} rows'} from attention",
        lambda own, count: own._replace(last=count),
        when=lambda op: not op.causal and op.q.shape[-2] > 2,
        values=(1,),
    ),
    _form(
        "causal mask off by one",
        "the causal mask is off by one, and shows each query the next row too",
        lambda own, _: own._replace(causal=0, ahead=1),
        when=lambda op: op.causal and op.q.shape[-2] > 1,
    ),
]

MEASURED = [
    Fault(
        "visible keys",
        Attention,
        lambda op, rule: f"attention sees {Rule(*rule)}; upstream's sees {_own(op) or 'others'}",
        lambda op, rule, run: _seeing(op, Rule(*rule).spans(op), run),
        when=lambda op: op.k.shape[-2] > 1,
        values=(Rule(),),
        guess=_measured,
        forms=_forms,
    ),
    Fault(
        "padding mask missing",
        Attention,
        "the padding mask is not applied, so attention sees the padded keys",
        lambda op, _, run: run(replace(op, bias=_revealed(op))),
        when=lambda op: op.bias is not None and bool((op.bias <= _HIDDEN).any()) and not _own(op),
    ),
    Fault(
        "batch leak",
        Attention,
        "attention leaks across the batch: each query sees the keys of every item",
        _across_the_batch,
        when=lambda op: len(op.k) > 1,
    ),
    Fault(
        "attention bias scaled",
        Attention,
        lambda op, v: (
            f"the bias on attention's scores, such as for positions, is {f'scaled by {v:.6g}' if v else 'missing'}"
        ),
        lambda op, v, run: run(replace(op, bias=op.bias.where(op.bias <= _HIDDEN, v * op.bias))),
        when=lambda op: op.bias is not None and bool(op.bias.where(op.bias > _HIDDEN, 0.0).any()),
        values=(0.0, -1.0),
        neutral=lambda op: 1.0,
    ),
]
