"""Did the backend compute each node rightly? Its real result is held against float64 on its real inputs."""

import platform
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from dumps.format import Array
from parity.graph import operations
from parity.graph.noise import Estimate, finite
from parity.graph.rounding import SUMS, Rounding, Setting
from parity.graph.sampling import Calculation, Sample, as_recorded
from parity.graph.store import mark
from parity.graph.symptoms import Comparison
from parity.graph.tensor import is_nan
from parity.graph.values import Node
from parity.graph.watching import Real

_RANKINGS = ("ARGMAX", "ARGSORT", "TOP_K")
_LARGEST_F16 = 65504.0
_DESCRIBED_IN_FULL = 3  # findings; for later ones the sample has to do
_PLAIN = 3e-6  # an error that float32 explains alone


@dataclass(frozen=True)
class Finding:
    node: Node
    error: float  # relative, of the whole or of the row, channel or value that is over its limit
    limit: float
    description: str
    is_overflow: bool = False  # of f16, which is the fault of the types and not of the kernel
    kind: str = "wrong"  # or overwritten, varies or fused, which take more runs to tell
    seen: tuple[int, ...] = ()  # the marks of its inputs, and last of its result

    def is_contradicted_by(self, node: Node, real: Real, actual: Array) -> bool:
        """Whether the same node, in another run, has made something else of the same inputs."""
        seen = _seen(Calculation(node, real, Setting("")), actual)
        return seen[:-1] == self.seen[:-1] and seen != self.seen


def _seen(calculation: Calculation, actual: Array) -> tuple[int, ...]:
    return mark(*calculation.given.values(), actual)


@dataclass
class Summary:
    """Of all nodes of one operation."""

    count: int = 0
    error: float = 0  # the worst
    limit: float = 0  # the widest
    rounding: str = ""  # a known one that explains the worst error


def _name(node: Node) -> str:
    return node.tensor.name or node.tensor.op if node.parts else node.tensor.op


def _largest(values: Array) -> float:
    return float(np.abs(finite(values)).max(initial=0))


class Kernels:
    """A listener for `watch`. `least` is the finest rounding to expect; `machine` is the processor that ran it."""

    def __init__(self, least: str = "f32", machine: str = platform.machine()) -> None:
        self.least, self.machine = least, machine
        self.count = 0  # of the nodes that were checked
        self.findings: list[Finding] = []
        self.unchecked: list[Node] = []
        self.devices: Counter[str] = Counter()
        self.summary: dict[str, Summary] = {}  # by operation; custom nodes by their names
        self.first_nan: Node | None = None  # even if the function, and not the kernel, is why
        self.f16_sums = False  # some attention passed only with them

    @property
    def precision(self) -> str:
        """With this as `least`, `as_a_kernel` rounds as the program was seen to."""
        return self.least.removesuffix(SUMS) + SUMS if self.f16_sums else self.least

    def __call__(self, node: Node, real: Real, actual: Array) -> None:
        self.devices.update([node.tensor.device] if actual.size else [])
        with np.errstate(all="ignore"):
            node, actual, kept = as_recorded(node, actual)
            if not self.first_nan and actual.size and np.isnan(actual.min()):
                self.first_nan = node if is_nan(actual, bool(node.tensor.kept)).any() else None
            if node.is_opaque or any(
                isinstance(each, Node) and each.is_part and each.is_opaque for each in node.parts
            ):
                self.unchecked.append(node)
                return
            if actual.size:
                self.count += 1
                device = node.tensor.device or ("CPU" if node.parts else "")  # no other runs custom nodes
                self._check(Calculation(node, real, Setting(device, self.least, self.machine)), actual, kept)

    def _check(self, calculation: Calculation, actual: Array, kept: Sample | None) -> None:
        node = calculation.node
        sample = kept if node.tensor.kept or actual.dtype.kind == "i" else calculation.sample(actual)
        f16_sums, found = False, _compared(calculation, actual, sample, False)
        if calculation.met_nan:
            self.count -= 1
            self.unchecked.append(node)
            return
        if found.excess and any(each.lanes for each in calculation.roundings(True)):
            f16_sums, found = True, _compared(calculation, actual, sample, True)
        summary = self.summary.setdefault(_name(node), Summary())
        summary.count += 1
        if found.excess and self._only_inherits(calculation):
            return
        summary.limit = max(summary.limit, found.whole.limit)
        if found.whole.error > summary.error:
            names = [each.name for each in calculation.roundings(f16_sums) if each.name]
            explained = names and not found.excess and found.whole.error > _PLAIN
            summary.error, summary.rounding = found.whole.error, names[0] if explained else ""
        if not found.excess:
            self.f16_sums |= f16_sums and any(
                each.tensor.op == "FLASH_ATTN_EXT" for each in calculation.steps
            )
            return
        if sample and not kept and len(self.findings) < _DESCRIBED_IN_FULL:
            whole = _compared(calculation, actual, None, f16_sums)
            sample, found = (None, whole) if whole.excess else (sample, found)
        finding = self._finding(calculation, found, sample, calculation.roundings(f16_sums))
        self.findings.append(finding if self.findings else replace(finding, seen=_seen(calculation, actual)))

    def _only_inherits(self, calculation: Calculation) -> bool:
        """A node that has been reported has spoilt its inputs. Kernels differ in what they make of that."""
        return (
            not calculation.node.tensor.kept
            and any(each.error == np.inf for each in self.findings)
            and any(
                np.isnan(each).any() or (np.isinf(each).any() and not _is_mask(each))
                for each in calculation.given.values()
            )
        )

    def _finding(
        self, calculation: Calculation, found: Comparison, sample: Sample | None, roundings: list[Rounding]
    ) -> Finding:
        node, excess = calculation.node, found.excess
        assert excess
        rows = np.arange(np.prod(node.shape[:3])).reshape(*node.shape[:3], 1)
        description = found.describe((sample.of(rows) if sample else rows).reshape(-1), node.shape)
        if node.tensor.op in _RANKINGS:
            description = f"it chose wrongly: of what it points to, {description}"
        if overflow := _overflow(calculation, found, roundings):
            description = (
                f"an overflow of f16, not a wrong kernel: {overflow}, and f16 ends at 65504; {description}"
            )
        elif np.isnan(found.actual[found.broken]).any():
            inherited = not node.tensor.kept and any(
                np.isnan(each).any() for each in calculation.given.values()
            )
            opening = (
                "its input holds NaN that it should not read"
                if inherited
                else "the first NaN"
                if self.first_nan is node
                else ""
            )
            description = f"{opening}: {description}" if opening else description
        return Finding(node, excess.error, excess.limit, description, bool(overflow))


def _is_mask(values: Array) -> bool:
    """It hides keys, with one value far below all others, and has nothing else that is large."""
    large = values[~(np.abs(values) <= _LARGEST_F16)]
    return bool(large.size and large.max() < 0 and (large.min() == large.max() or large.max() <= -1e9))


def _compared(calculation: Calculation, actual: Array, sample: Sample | None, f16_sums: bool) -> Comparison:
    node, estimate = calculation.node, calculation.estimate(sample, f16_sums)
    actual = sample.of(actual) if sample else actual
    if node.tensor.op in _RANKINGS and not node.parts:
        x = calculation.given[node.reads[0]]
        ours, theirs = (_chosen(node, x, each) for each in (estimate.values, actual))
        return Comparison(
            theirs, Estimate(np.where(np.isnan(x).any(-1).reshape(*node.shape[:3], -1), np.nan, ours))
        )
    if node.tensor.type == "f16" and node.tensor.op in operations.MOVES and _is_mask(estimate.values):
        return Comparison(
            np.where((estimate.values < -_LARGEST_F16) & (actual <= -_LARGEST_F16), estimate.values, actual),
            estimate,
        )
    return Comparison(actual, estimate)


def _chosen(node: Node, x: Array, places: Array) -> Array:
    """The values at a ranking's places, so that ties may fall either way. A place that cannot be is NaN."""
    places = places.reshape(*x.shape[:3], -1)
    values = np.take_along_axis(x, np.clip(places, 0, x.shape[3] - 1), -1).astype(np.float64)
    values[(places < 0) | (places >= x.shape[3])] = np.nan
    values[(np.diff(np.sort(places)) == 0).any(-1)] = np.nan
    return (np.sort(values) if node.tensor.op == "TOP_K" else values).reshape(node.shape)


def _overflow(calculation: Calculation, found: Comparison, roundings: list[Rounding]) -> str:
    """What outgrew f16, if the result has the marks of that."""
    if not found.broken.any() and not (np.abs(found.actual) == _LARGEST_F16).any():
        return ""
    inputs = max(
        map(_largest, (each for each in calculation.given.values() if not _is_mask(each))), default=0
    )
    formats = {format for each in roundings for format in (*each.inputs, *each.weights)}
    sums, result = any(each.lanes for each in roundings), _largest(found.wanted)
    if ("f16" in formats and inputs > _LARGEST_F16) or ("q8_0" in formats and inputs > 127 * _LARGEST_F16):
        return f"an input reaches {inputs:.3g}"
    if result > _LARGEST_F16 and (sums or any(each.result == "f16" or each.table for each in roundings)):
        return f"the result reaches {result:.3g}"
    node = calculation.node
    if (
        sums
        and node.tensor.op == "FLASH_ATTN_EXT"
        and (reach := result * node.reads[1].shape[2]) > _LARGEST_F16
    ):
        return f"a running sum may reach {reach:.3g}"
    return ""
