"""Whether stored values are a tensor's own, rounded or quantized."""

import math

import numpy as np

from convert.checkpoint.containers import Array
from convert.formats import weight_types
from convert.spec import row_chunks

# Another build of ggml may break ties otherwise, so its bytes need not be ours. Its error may exceed ours by:
TENSOR_SLACK, BLOCK_SLACK = 1.1, 2.0
SIGMAS = 6.0


@weight_types.quietly
def compare_computed(values: Array, data: Array) -> str | None:
    """For a filterbank or a window, which another converter may have computed in float32 throughout."""
    error = np.abs(weight_types.decode(data, "f32").reshape(values.shape) - values).max()
    return None if error <= 1e-6 * np.abs(values).max() else f"is up to {error:.2g} away from its formula"


def compare_stored(values: Array, data: Array, type: str) -> tuple[str | None, bool]:
    """What is wrong with `data`, stored bytes as [rows, n], if anything; and whether `type` changes `values`."""
    tally = _Floats() if type in weight_types.FLOATS else _Blocks(weight_types.block_size(type))
    changed, first = False, 0
    for rows in row_chunks(values):
        found = data[first : first + len(rows)]
        if not weight_types.is_finite(rows):
            return "holds NaN or Inf in the checkpoint itself", False
        ours = weight_types.encode(rows, type)
        if type in weight_types.FLOATS and not weight_types.is_finite(ours):
            return f"is stored as {type}, which cannot hold the checkpoint's values", False
        if not changed and ours.dtype != rows.dtype:
            changed = not np.array_equal(weight_types.decode(ours, type), rows.astype(np.float64))
        same = np.array_equal(ours.view(np.uint8), found)
        if not same:
            theirs = weight_types.decode(found, type)
            if not weight_types.is_finite(theirs):
                return "holds NaN or Inf", changed
            tally.add(first, *(a.astype(np.float64) for a in (rows, weight_types.decode(ours, type), theirs)))
        first += len(rows)
    return tally.verdict(type, values.size), changed


class _Floats:
    """Rounding to a float type has one right answer."""

    def __init__(self) -> None:
        self.count = 0
        self.example = ""

    def add(self, first_row: int, source: Array, ours: Array, theirs: Array) -> None:
        wrong = ours != theirs
        if wrong.any() and not self.count:
            row, column = np.unravel_index(wrong.argmax(), wrong.shape)
            self.example = f"row {first_row + row}, column {column} is {theirs[row, column]:.8g}"
            self.example += f", not {ours[row, column]:.8g}"
        self.count += int(wrong.sum())

    def verdict(self, type: str, size: int) -> str | None:
        return (
            f"differs from the checkpoint in {self.count:,} of {size:,} values: {self.example}"
            if self.count
            else None
        )


class _Blocks:
    """Quantized values that are not the bytes we would write are judged by the error that ours have."""

    def __init__(self, block: int) -> None:
        self.block = block
        self.bad_row: int | None = None
        self.sums = np.zeros(6)

    def add(self, first_row: int, source: Array, ours: Array, theirs: Array) -> None:
        def energy(values: Array) -> Array:
            return np.square(values).reshape(len(values), -1, self.block).sum(axis=2)  # type: ignore[no-any-return]

        signal, our_error, their_error = energy(source), energy(ours - source), energy(theirs - source)
        bad = their_error > BLOCK_SLACK**2 * our_error + 1e-6 * signal  # 1e-3 covers the scale's f16 rounding
        if bad.any() and self.bad_row is None:
            self.bad_row = first_row + int(bad.any(axis=1).argmax())
        change = theirs - ours
        along = change * source
        self.sums += [a.sum() for a in (signal, our_error, their_error, along, along**2, change**2)]

    def verdict(self, type: str, size: int) -> str | None:
        signal, our_error, their_error, along, along_squares, change = self.sums
        if their_error > TENSOR_SLACK**2 * our_error and signal:
            ratio, allowed = math.sqrt(their_error / signal), math.sqrt(our_error / signal)
            return f"is {ratio:.2g} away from the checkpoint, where {type} loses {allowed:.2g}"
        if self.bad_row is not None:
            return f"is further from the checkpoint in row {self.bad_row} than {type} explains"
        # A small change of scale hides in the quantization noise, but unlike noise it follows the weights' signs.
        if abs(along) > SIGMAS * math.sqrt(along_squares) + change:
            return f"is the checkpoint's tensor scaled by about {1 + along / signal:.4f}"
        return None
