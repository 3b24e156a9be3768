"""Rounds a matrix one column at a time, and lets the columns still to come make up for each error.

What counts is the error of the product, which the covariance of the real inputs gives (Frantar et al., GPTQ, 2022).
"""

import numpy as np
import torch
from torch import Tensor

from convert.formats import blocks, weight_types
from dumps.format import Array

_COLUMNS = 64  # whose errors are passed on in one product
_VALUES = 1 << 22  # that are rounded together


class Feedback:
    def __init__(self, covariance: Tensor) -> None:
        """`covariance` must be positive definite. The columns with the largest inputs go first."""
        self._order = covariance.diagonal().argsort(descending=True, stable=True)
        backwards = self._order.flip(0)
        factor = torch.linalg.cholesky(covariance[backwards][:, backwards].double()).flip(0, 1)
        # Row j has the share of each earlier column's error that column j makes up for.
        self._shares = (factor / factor.diagonal()).T.float().contiguous()
        # What an error in each column costs, once the later ones have made up for it.
        self.costs = factor.diagonal().square()[self._order.argsort()]

    def rounded(self, matrix: Array, type: str) -> Array:
        step = max(1, _VALUES // matrix.shape[1])
        parts = (matrix[start : start + step].astype(np.float32) for start in range(0, len(matrix), step))
        return np.concatenate([self._rounded(rows, type) for rows in parts])

    def _rounded(self, rows: Array, type: str) -> Array:
        data = weight_types.encode(rows, type, (self.costs / self.costs.mean()).numpy())
        grid = blocks.grid_of(data, type)
        wanted, first, step = (
            torch.from_numpy(each).T[self._order] for each in (rows, grid.first, grid.step)
        )
        per_step = (1 / step).nan_to_num(0, 0, 0)
        codes, errors = torch.empty_like(wanted), wanted - first
        for start in range(0, len(wanted), _COLUMNS):
            end = min(start + _COLUMNS, len(wanted))
            aims = torch.addmm(errors[start:end], self._shares[start:end, :start], errors[:start])
            for column in range(start, end):
                aim = torch.addmv(
                    aims[column - start], errors[start:column].T, self._shares[column, start:column]
                )
                codes[column] = code = aim.mul_(per_step[column]).round_().clamp_(0, grid.top)
                errors[column].addcmul_(code, step[column], value=-1)
        return blocks.with_codes(data, codes.to(torch.uint8)[self._order.argsort()].T.numpy(), type)
