"""The covariance of each matrix's real inputs, for as many blocks at a time as a fixed amount of memory holds."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dumps.decoders import streamed
from dumps.weights import Unread
from parity.progress import counted
from parity.studies.quant.listeners import Listener, Stage

ROOM = 1200 << 20  # bytes
_DAMPING, _FOR_FEW_ROWS = 0.01, 0.1
# Only the rows of the likely tokens count in a tied embedding, and other speech has other tokens.
_CAUTION_IF_TIED = 5


@dataclass(eq=False)
class Inputs:
    """Those that some matrices share, as a block's query, key and value do."""

    sums: Tensor
    tied: bool  # to a table that is looked up in
    matrices: list[str] = field(default_factory=list)
    rows: int = 0

    def covariance(self, caution: float = 1) -> Tensor:
        """Other audio will go where these inputs did not, and the more so the fewer they are."""
        found = self.sums / (self.sums.diagonal().mean() or 1)
        caution *= _CAUTION_IF_TIED if self.tied else 1
        found.diagonal().add_(caution * (_DAMPING + _FOR_FEW_ROWS * len(found) / self.rows))
        return found


class _Full(Exception):
    """Nothing later in this pass can be noted."""


class _Pass:
    def __init__(self, wanted: Collection[str]) -> None:
        self._wanted, self._room = wanted, ROOM
        self._last: tuple[Tensor, Inputs] | None = None
        self.found: dict[str, Inputs] = {}
        self._tables = set[str]()
        self.full = False

    def rows(self, ids: Tensor, table: Unread) -> Tensor:
        self._tables.add(table.name)
        return streamed.looked_up(ids, table)

    def product(self, x: Tensor, matrix: Unread) -> Tensor:
        if matrix.name in self._wanted:
            inputs = self.found.get(matrix.name) or self._added(x, matrix)
            if inputs.matrices[0] == matrix.name:
                rows = x.reshape(-1, x.shape[-1]).numpy()
                inputs.sums += torch.from_numpy(rows.T @ rows)  # NumPy computes only one half of it
                inputs.rows += len(rows)
        return streamed.plain(x, matrix)

    def _added(self, x: Tensor, matrix: Unread) -> Inputs:
        if self._last and self._last[0] is x:
            inputs = self._last[1]
        else:
            self._room -= 4 * x.shape[-1] ** 2
            if self._room < 0 and self.found:
                self.full = True
                raise _Full
            inputs = Inputs(torch.zeros(x.shape[-1], x.shape[-1]), matrix.name in self._tables)
            self._last = x, inputs
        inputs.matrices += matrix.names
        self.found[matrix.name] = inputs
        return inputs


def _of_stage(stage: Stage, numbers: Sequence[int], wanted: Collection[str]) -> Iterator[Inputs]:
    left, full = set(wanted), True
    while full:
        noted = _Pass(left)
        for number in counted(f"listening with the {stage.name}", numbers):
            with stage.layers.using(noted.product, noted.rows), contextlib.suppress(_Full):
                stage.run(number)
        full, found = noted.full, list(dict.fromkeys(noted.found.values()))
        left -= noted.found.keys()
        del noted
        while found:
            yield found.pop(0)


def covariances(listener: Listener, numbers: Sequence[int], wanted: Collection[str]) -> Iterator[Inputs]:
    """A table that is only looked up in has none."""
    for stage in listener.stages:
        yield from _of_stage(stage, numbers, wanted)
