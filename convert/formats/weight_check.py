"""Whether stored values are a tensor's own, rounded or quantized."""

import math
from typing import Any, NamedTuple

import numpy as np

from convert.checkpoint.containers import Array
from convert.formats import seal, weight_types
from convert.spec import row_chunks

# Another build of ggml may break ties otherwise, so its bytes need not be ours. Its error may exceed ours by:
TENSOR_SLACK, BLOCK_SLACK = 1.1, 2.0
# An importance matrix gives up a few values for others, and keeps most about as near as we do. So a group of values
# that share a scale is measured by its median error over our RMS error. ggml's quantizer averages up to 1.0 over a
# tensor, and 1.35 over a column of groups. Single groups reach 12.
TYPICAL_SLACK, TYPICAL_LINE_SLACK, TYPICAL_GROUP_SLACK = 1.2, 1.7, 16.0
WEIGHTED_LOSS = 0.95  # no block may lose more than this share of itself
SIGMAS = 6.0
TIE_SLACK = 8.0  # times the play of a group's largest value, which moves both a value and the grid
CALIBRATED_SLACK = 2.0  # error feedback moves error to where the inputs are small, and adds to it
_CLIPPED = 0.9  # of a group's largest value; q4_0 can clip from 7.5 / 8 on
_SHARING_A_SCALE = {"q2_k": 16, "q3_k": 16, "q6_k": 16}  # values; 32 in the other types
# How far another tool's copy of a weight may be from ours, by the checkpoint's type. Many work in float16.
_PLAY = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


class Finding(NamedTuple):
    fault: str | None
    rounds: bool = False  # the type changes the checkpoint's values


@weight_types.quietly
def compare_computed(values: Array, data: Array) -> str | None:
    """For a filterbank or a window, which another converter may have computed in float32 throughout."""
    error = np.abs(weight_types.decode(data, "f32").reshape(values.shape) - values).max()
    return None if error <= 1e-6 * np.abs(values).max() else f"is up to {error:.2g} away from its formula"


def compare_stored(values: Array, data: Array, type: str) -> Finding:
    """What is wrong with `data`, stored bytes as [rows, n], if anything."""
    if type not in weight_types.ALL_TYPES:
        return Finding(_by_its_bits(values, data, type), True)
    if not (seals := list(seal.seals_in(data, type))):
        return _as_rounded(values, data, type)
    unsealed = np.ones(len(data), bool)
    for each in (each for each in seals if each.whole):
        if fault := _as_calibrated(values[each.rows], data[each.rows], type, each):
            return Finding(fault, True)
        unsealed[each.rows] = False
    fault = _as_rounded(values[unsealed], data[unsealed], type).fault if unsealed.any() else None
    if fault and not all(each.whole for each in seals):
        fault = "has changed since it was calibrated: its bytes do not give its checksum"
    return Finding(fault, True)


def strays(values: Array, data: Array, type: str) -> float:
    """How many times further the stored values are from their source than plain rounding would be."""
    first, errors = 0, np.zeros(2)
    for rows in row_chunks(values):
        forms = data[first : (first := first + len(rows))], weight_types.encode(rows, type)
        errors += [
            np.square(weight_types.decode(each, type) - rows.astype(np.float64)).sum() for each in forms
        ]
    return math.sqrt(errors[0] / errors[1]) if errors[1] else math.inf if errors[0] else 1.0


def _as_calibrated(values: Array, data: Array, type: str, found: seal.Seal) -> str | None:
    if not weight_types.is_finite(values):
        return "holds NaN or Inf in the checkpoint itself"
    if not found.is_of(values, data, type, _PLAY.get(values.dtype.name, _PLAY["float16"]) / 2):
        return "was calibrated from other weights"
    if not (ratio := strays(values, data, type)) <= CALIBRATED_SLACK:
        return f"is {ratio:.2g} times as far from the checkpoint as plain {type}, which calibration does not explain"
    return None


def _as_rounded(values: Array, data: Array, type: str) -> Finding:
    tally = _Floats() if type in weight_types.FLOATS else _Blocks(type, values.dtype.name)
    changed, first = False, 0
    for rows in row_chunks(values):
        found = data[first : first + len(rows)]
        if not weight_types.is_finite(rows):
            return Finding("holds NaN or Inf in the checkpoint itself")
        ours = weight_types.encode(rows, type)
        if type in weight_types.FLOATS and not weight_types.is_finite(ours):
            return Finding(f"is stored as {type}, which cannot hold the checkpoint's values")
        if not changed and ours.dtype != rows.dtype:
            changed = not np.array_equal(weight_types.decode(ours, type), rows.astype(np.float64))
        same = np.array_equal(ours.view(np.uint8), found)
        if not same:
            theirs = weight_types.decode(found, type)
            if not weight_types.is_finite(theirs):
                return Finding("holds NaN or Inf", changed)
            tally.add(first, *(a.astype(np.float64) for a in (rows, weight_types.decode(ours, type), theirs)))
        first += len(rows)
    return Finding(tally.verdict(type, values.size), changed)


def _by_its_bits(values: Array, data: Array, type: str) -> str | None:
    """For a type that we do not write. Each further bit halves a good quantizer's error."""
    first, sums = 0, []
    for rows in row_chunks(values):
        theirs, source = weight_types.decode(data[first : first + len(rows)], type), rows.astype(np.float64)
        sums.append(
            [
                np.einsum("ij,ij->i", *pair)
                for pair in ((source, source), (theirs - source,) * 2, (theirs - source, source))
            ]
        )
        first += len(rows)
    signal, errors, along = np.concatenate(sums, axis=1)
    bits, total = 8 * data.size / values.size, signal.sum() or 1
    error, gain, most = math.sqrt(errors.sum() / total), along.sum() / total, 2.0 ** (1.7 - bits)
    if not error <= most:
        return f"is {error:.2g} away from the checkpoint, where {bits:.2g} bits lose {most:.2g}"
    if (
        far := errors > min(BLOCK_SLACK * most, WEIGHTED_LOSS) ** 2 * np.maximum(signal, np.median(signal))
    ).any():
        return f"is further from the checkpoint in row {far.argmax()} than {type} explains"
    # A fitted scale shrinks the values by about the square of their error.
    return (
        f"is the checkpoint's tensor scaled by about {1 + gain:.4f}"
        if abs(gain) > 2 * (error**2 - gain**2) + most / 20
        else None
    )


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
        if self.count:
            return f"differs from the checkpoint in {self.count:,} of {size:,} values: {self.example}"
        return None


class _Blocks:
    """Quantized values that are not the bytes we would write.

    Every quantizer keeps the order of the values that share a scale. How far it strays is judged by the error
    that ours has: block by block, or by the typical block where an importance matrix has traded error around.
    """

    def __init__(self, type: str, source_type: str) -> None:
        self.block, self.group = weight_types.block_size(type), _SHARING_A_SCALE.get(type, 32)
        self.play = _PLAY.get(source_type, _PLAY["float16"])
        self.may_be_weighted = type != "q8_0"  # ggml ignores an importance matrix there
        self.bad_row: int | None = None
        self.bad_weighted_row: int | None = None
        # With all of our scales, a quantizer started from our values, and only a tie can round another way.
        self.on_our_grid = True
        self.misrounded_row: int | None = None
        self.out_of_order, self.first_out_of_order, self.changed_blocks = 0, 0, 0
        self.sums = np.zeros(6)
        self.gains: list[Array] = []  # of each row's median group
        self.typical: list[Array] = []  # each group's median error over ours

    def add(self, first_row: int, source: Array, ours: Array, theirs: Array) -> None:
        def sums(values: Array, size: int = self.group) -> Array:
            return values.reshape(len(values), -1, size).sum(axis=2)  # type: ignore[no-any-return]

        def first(rows: Any) -> int | None:
            return first_row + int(rows.argmax()) if rows.any() else None

        wrong = _out_of_order(source.reshape(-1, self.group), theirs.reshape(-1, self.group), self.play)
        if not self.out_of_order:
            self.first_out_of_order = first(wrong.reshape(len(source), -1).any(axis=1)) or 0
        self.out_of_order += int(wrong.sum())

        if self.on_our_grid:
            given, mine, found = (each.reshape(-1, self.group) for each in (source, ours, theirs))
            self.on_our_grid = _share_a_grid(mine, found)
            largest = np.abs(given).max(axis=1, keepdims=True)
            further = np.abs(found - given) - np.abs(mine - given) > TIE_SLACK * self.play * largest
            # A tie for the largest value decides which end of a lopsided grid is clipped.
            no_tie = further & (np.abs(given) < _CLIPPED * largest)
            if self.misrounded_row is None:
                self.misrounded_row = first(no_tie.reshape(len(source), -1).any(axis=1))

        by_group = [sums(np.square(values)) for values in (source, ours - source, theirs - source)]
        signal, our_error, their_error = (sums(each, self.block // self.group) for each in by_group)
        bad = their_error > BLOCK_SLACK**2 * our_error + 1e-6 * signal  # 1e-3 covers the scale's f16 rounding
        if self.bad_row is None:
            self.bad_row = first(bad.any(axis=1))
        change = theirs - ours
        along = change * source
        self.changed_blocks += int(sums(change != 0, self.block).astype(bool).sum())
        self.sums += [a.sum() for a in (signal, our_error, their_error, along, along**2, change**2)]

        tiny = np.finfo(np.float64).tiny
        self.gains.append(np.median(sums((theirs - source) * source) / (by_group[0] + tiny), axis=1))
        usual = np.sqrt((by_group[1] + 1e-6 * by_group[0]) / self.group) + tiny
        usual = np.maximum(usual, np.sqrt(our_error / self.block).repeat(self.block // self.group, axis=1))
        typical = np.median(np.abs(theirs - source).reshape(len(source), -1, self.group), axis=2) / usual
        self.typical.append(np.minimum(typical, 1e6).astype(np.float32))
        if self.bad_weighted_row is None:
            lost = (bad & (their_error > WEIGHTED_LOSS**2 * signal)).any(axis=1)
            strays = (typical > TYPICAL_GROUP_SLACK).any(axis=1) | _beyond(
                typical, TYPICAL_LINE_SLACK, axis=1
            )
            self.bad_weighted_row = first(lost | strays)

    def weighted(self, size: int) -> bool:
        """Whether most blocks were searched otherwise than we do: they differ from ours, and not by a scale."""
        signal, our_error, _, along, _, change = self.sums
        most = 2 * self.changed_blocks * self.block > size
        return bool(self.may_be_weighted and signal and most and change - along**2 / signal > our_error / 8)

    def verdict(self, type: str, size: int) -> str | None:
        signal, our_error, their_error, along, along_squares, change = self.sums.tolist()
        if self.weighted(size):
            typical, gain = np.concatenate(self.typical), float(np.median(np.concatenate(self.gains)))
            too_far = (
                _beyond(typical.ravel(), TYPICAL_SLACK, 0) or _beyond(typical, TYPICAL_LINE_SLACK, 0).any()
            )
            row = self.bad_weighted_row
            # A fitted scale shrinks the values, most where the fit has clipped some.
            loss, noise = their_error / signal, SIGMAS * math.sqrt(along_squares) / signal
            scaled = not -(loss + math.sqrt(loss) / 5 + noise) < gain < loss / 4 + noise
        else:
            too_far, row = signal and their_error > TENSOR_SLACK**2 * our_error, self.bad_row
            # A small change of scale hides in the noise, but unlike noise it follows the weights' signs.
            scaled, gain = abs(along) > SIGMAS * math.sqrt(along_squares) + change, along / (signal or 1)
        if too_far:
            ratio, allowed = math.sqrt(their_error / signal), math.sqrt(our_error / signal)
            return f"is {ratio:.2g} away from the checkpoint, where {type} loses {allowed:.2g}"
        if self.out_of_order:
            return (
                f"was quantized from other weights: in {self.out_of_order:,} of {size // self.group:,} blocks, "
                f"first in row {self.first_out_of_order}, its values are not in the order of the checkpoint's, "
                "which rounding keeps"
            )
        if row is not None:
            return f"is further from the checkpoint in row {row} than {type} explains"
        if scaled:
            return f"is the checkpoint's tensor scaled by about {1 + gain:.4f}"
        if self.on_our_grid and self.misrounded_row is not None:
            return f"has a value in row {self.misrounded_row} that is not the nearest to the checkpoint's that {type} can hold"
        return None


def _share_a_grid(ours: Array, theirs: Array) -> bool:
    """Whether each row keeps most of our values, and three different ones, which fix its scale and minimum."""
    changed = (ours != theirs).any(axis=1)
    kept = (ours == theirs)[changed]
    points = np.sort(np.where(kept, ours[changed], np.nan), axis=1)
    return bool(((kept.mean(axis=1) > 0.75) & ((np.diff(points, axis=1) > 0).sum(axis=1) >= 2)).all())


def _beyond(typical: Array, slack: float, axis: int) -> Any:
    """Whether the mean along an axis is over `slack`, by more than one stray group explains."""
    return typical.mean(axis=axis) > slack + TYPICAL_GROUP_SLACK / typical.shape[axis]


def _out_of_order(source: Array, stored: Array, play: float) -> Array:
    """Which rows store one value above another that is clearly the greater in `source`."""
    falling = np.diff(np.take_along_axis(stored, source.argsort(axis=1), axis=1)) < 0
    wrong = np.asarray(falling.any(axis=1))
    source, stored = source[wrong], stored[wrong]
    rising = np.take_along_axis(source, np.lexsort((source, stored), axis=1), axis=1)
    # A merged adapter is rounded in each of its terms, so a small sum has the play of a usual value.
    margin = play * np.maximum(np.abs(rising), np.abs(rising).mean(axis=1, keepdims=True) / 2)
    wrong[wrong] = (np.maximum.accumulate(rising - margin, axis=1) > rising + margin).any(axis=1)
    return wrong
