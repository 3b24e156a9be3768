"""Finds results of earlier graphs in a later one's input, so that the chain in float64 goes on through the host."""

import numpy as np

from dumps.format import Array
from parity.graph.tensor import FLOATS
from parity.graph.values import Copied, Leaf, Rows, Value, as_rows, turn

_NARROWEST = 4  # shorter rows may be equal by chance
_LATEST = 64  # results that are looked in


class Results:
    def __init__(self) -> None:
        self.real: dict[Value, Array] = {}

    def copied_into(self, leaf: Leaf, graph: int) -> Copied | None:
        """Whole rows or columns count, in any order, and bit for bit."""
        results = list(self.real)[-_LATEST:]
        for transposed in (False, True) if results and leaf.tensor.type in FLOATS else ():
            width = leaf.shape[-2 if transposed else -1]
            ways = [
                (each, turned)
                for each in results
                for turned in (False, True)
                if each.shape[-1 - turned] == width
            ]
            if width < _NARROWEST or not ways:
                continue
            rows = as_rows(turn(leaf.compute(), transposed))
            open_ = {n: row.tobytes() for n, row in enumerate(rows) if row.min() < row.max()}
            found = [(result, self._rows(result, turned, open_)) for result, turned in ways]
            if found := [(result, copy) for result, copy in found if len(copy.at)]:
                sources, copies = zip(*found, strict=True)
                return Copied(
                    leaf.tensor, leaf.shape, graph, (leaf, *sources), copies=copies, transposed=transposed
                )
        return None

    def _rows(self, result: Value, turned: bool, open_: dict[int, bytes]) -> Rows:
        """Those of `open_` that the result holds, which are taken out of it."""
        rows = as_rows(turn(self.real[result], turned))
        numbers = {row.tobytes(): n for n, row in enumerate(rows)} if open_ else {}
        at = [n for n, row in open_.items() if row in numbers]
        # Rows that rounding has made equal are not, so one that can stay in its place does.
        found = [n if n < len(rows) and rows[n].tobytes() == open_[n] else numbers[open_[n]] for n in at]
        for n in at:
            del open_[n]
        return Rows(np.array(found, int), np.array(at, int), turned)
