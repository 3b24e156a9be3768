"""Bounds the work of checking a node. A quick pass in float32 covers every value, and picks the rows to judge."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dumps.format import Array
from parity.graph import noise, operations
from parity.graph.noise import ELEMENTWISE, Estimate
from parity.graph.rounding import Rounding, Setting, operands, rounding_of
from parity.graph.tensor import COPIES, Shape, Tensor
from parity.graph.values import Node, Value, View, evaluate

_WORST, _AT_RANDOM = 6, 8  # rows: by each of two measures, and by chance
_FEW = 2 + 2 * _WORST + _AT_RANDOM
_PROBES = 8
_BY_ROW = ELEMENTWISE | {"NORM", "NORM_AFFINE", "RMS_NORM", "L2_NORM", "SUM_ROWS", "MEAN", "CUMSUM"}
# An axis of the result, and the axis of each source that runs along it.
_ALONG: dict[str, tuple[int, tuple[int | None, ...]]] = {
    "MUL_MAT": (2, (None, 2)),
    "MUL_MAT_ID": (1, (None, 1, 2)),
    "FLASH_ATTN_EXT": (1, (2, None, None, 2)),
    "SOFT_MAX": (2, (2, 2)),
    "GET_ROWS": (2, (None, 3)),
    "CONV_2D": (1, (0,)),
    "CONV_2D_DW": (1, (0, 1)),
    "CONV_TRANSPOSE_1D": (2, (2,)),
    "CONV_TRANSPOSE_2D": (1, (1,)),
}


@dataclass(frozen=True, eq=False)
class Sample:
    """Some places along one axis, in rising order for a result."""

    axis: int
    places: Array

    def of(self, values: Array) -> Array:
        return np.asarray(values[(slice(None),) * self.axis + (self.places,)])

    def shape(self, whole: Shape) -> Shape:
        return (*whole[: self.axis], len(self.places), *whole[self.axis + 1 :])


def as_recorded(node: Node, actual: Array) -> tuple[Node, Array, Sample | None]:
    """A recording has chosen the rows already. Those of a copy are its source's."""
    axis, places = node.tensor.kept or (0, ())
    if not places:
        return node, actual, None
    if node.tensor.op in COPIES:
        node = replace(node, shape=node.reads[0].shape)
    return node, actual.reshape(node.shape), Sample(axis, np.array(places))


def _only_reshapes(value: Value) -> bool:
    if isinstance(value, View):
        return value.layout.is_packed and np.prod(value.shape) == np.prod(value.reads[0].shape)
    return isinstance(value, Node) and (bool(value.parts) or value.tensor.op in (*COPIES, "SET_ROWS"))


def _samples_of_sources(value: Value, sample: Sample) -> Sequence[Sample | None] | None:
    """What each source has to give, if less than all will do. A source with no sample is needed whole."""
    axis, places, op = sample.axis, sample.places, value.tensor.op
    shapes = [each.shape for each in value.reads]
    if _only_reshapes(value):
        wanted = value.shape[axis], np.prod(value.shape[axis:])
        found = [each for each in range(4) if (shapes[0][each], np.prod(shapes[0][each:])) == wanted]
        return [Sample(found[0], places)] if found else None
    if not isinstance(value, Node) or axis == 3:
        return None
    if op == "CONCAT" and axis == 3 - value.tensor.integer(0):
        first = shapes[0][axis]
        return [Sample(axis, places[places < first]), Sample(axis, places[places >= first] - first)]
    if op in _BY_ROW or op == "CONCAT":
        return [Sample(axis, places % each[axis]) for each in shapes]
    if op == "ROPE" and axis == 1:
        return [sample, Sample(3, (np.arange(0, shapes[1][3], value.shape[1])[:, None] + places).reshape(-1))]
    if op in _ALONG and _ALONG[op][0] == axis:
        return [None if each is None else Sample(each, places) for each in _ALONG[op][1]]
    return None


def _distances(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """Between each two rows: absolute, and relative."""
    gap = ours - theirs
    apart, size = np.vecdot(gap, gap), np.vecdot(ours, ours)
    if (odd := ~np.isfinite(apart + size) | (size < 1e-30)).any():
        ours, theirs = ours[odd].astype(np.float64), theirs[odd]
        gap = np.nan_to_num(np.where((ours == theirs) | np.isnan(ours), 0, ours - theirs), nan=np.inf)
        apart, size = apart.astype(np.float64), size.astype(np.float64)
        apart[odd], size[odd] = np.vecdot(gap, gap), np.vecdot(noise.finite(ours), noise.finite(ours))
    return apart, np.where(apart > 0, apart / size, 0)


class Calculation:
    """What a node is to compute, from the real values of its inputs: one operation, or a custom node's parts."""

    def __init__(self, node: Node, real: Callable[[Value], Array], setting: Setting) -> None:
        self.node, self.setting = node, setting
        self.met_nan = False  # in what it took of a recording's inputs, where that may be a gap
        self.given, self.steps, waiting = dict[Value, Array](), {node: None}, list(node.reads)
        while waiting:
            if (value := waiting.pop()) in self.given or value in self.steps:
                continue
            if value.is_part if isinstance(value, Node) else value.reads and value in node.parts:
                self.steps[value] = None  # type: ignore[index]
                waiting += value.reads
            else:
                self.given[value] = real(value)

    def roundings(self, f16_sums: bool) -> list[Rounding]:
        steps = [each for each in self.steps if isinstance(each, Node) and not each.parts]
        return [rounding_of(each.tensor, self.setting, f16_sums) for each in steps]

    def _quickly(self, value: Value, sources: Sequence[Any]) -> Array:
        if isinstance(value, Node) and value.tensor.op == "MUL_MAT" and not value.parts:
            rounding = replace(rounding_of(value.tensor, self.setting), weights=())
            sources = operands(value.tensor, sources, rounding)
        return value.compute(sources, np.float32)

    def _screened(self, actual: Array) -> tuple[Array, Array]:
        node = self.node
        if node.tensor.op == "MUL_MAT" and not node.parts and node.shape[3] > 4 * _PROBES:
            # Freivalds' check: the same few random mixtures of the outputs are taken on both sides.
            weight, x = (self.given[each] for each in node.reads)
            probes = np.random.default_rng(node.index).standard_normal((_PROBES, node.shape[3]), np.float32)
            mixed = replace(node.tensor, shape=(*node.shape[:3], _PROBES))
            ours = self._quickly(replace(node, tensor=mixed, shape=mixed.shape), [probes @ weight, x])
            if np.isfinite(ours).all():
                return _distances(ours, actual @ probes.T)
        ours = next(array for value, array in evaluate([node], self.given, self._quickly) if value is node)
        return _distances(ours, actual)

    def sample(self, actual: Array) -> Sample | None:
        """The first and last rows, some at random, and those that are furthest off. None is all of them."""
        shape, op = self.node.shape, self.node.tensor.op
        axis = (
            _ALONG[op][0]
            if op in _ALONG and not self.node.parts
            else 1
            if op == "ROPE"
            else int(np.argmax(shape[:3]))
        )
        if shape[axis] <= _FEW or actual.size <= 1 << 12:
            return None
        others = tuple(each for each in range(3) if each != axis)
        worst = [np.argsort(each.max(others))[-_WORST:] for each in self._screened(actual)]
        chance = np.random.default_rng([self.node.graph, self.node.index]).integers(
            0, shape[axis], _AT_RANDOM
        )
        return Sample(axis, np.unique(np.concatenate([[0, shape[axis] - 1], chance, *worst])))

    def _needed(self, value: Value, given: Array) -> Array:
        """Of attention's keys and values, a recording may keep two heads. The others give NaN, which is not judged."""
        is_keys = self.node.tensor.op == "FLASH_ATTN_EXT" and value in self.node.sources[1:3]
        return given[:, [0, -1]] if is_keys else given

    def estimate(self, sample: Sample | None, f16_sums: bool) -> Estimate:
        done: dict[tuple[Value, object], Estimate] = {}

        def of(value: Value, sample: Sample | None) -> Estimate:
            if value in self.given:
                given = sample.of(self.given[value]) if sample else self.given[value]
                self.met_nan |= bool(self.node.tensor.kept and np.isnan(self._needed(value, given)).any())
                return Estimate(given)
            if sample and not sample.places.size:
                return Estimate(np.zeros(sample.shape(value.shape)))
            if (key := (value, sample and (sample.axis, sample.places.tobytes()))) not in done:
                wanted = _samples_of_sources(value, sample) if sample else None
                slots = [*(wanted or ()), *[None] * len(value.sources)]
                sources = [
                    of(each, part) if each else None for each, part in zip(value.sources, slots, strict=False)
                ]
                found = self._step(
                    value, sources, sample.shape(value.shape) if sample and wanted else value.shape, f16_sums
                )
                found = found.each(sample.of) if sample and not wanted else found
                if isinstance(value, Node) and not value.parts:
                    found = noise.stored(found, value.tensor, rounding_of(value.tensor, self.setting))
                done[key] = found
            return done[key]

        return of(self.node, sample)

    def _step(self, value: Value, sources: list[Estimate | None], shape: Shape, f16_sums: bool) -> Estimate:
        if _only_reshapes(value) and sources[0] and (isinstance(value, View) or not _converts(value)):
            return sources[0].each(lambda array: array.reshape(shape))
        sources = [each and _unbiased(each) for each in sources]
        values, is_noisy = (
            [each and each.values for each in sources],
            any(each and each.noise is not None for each in sources),
        )
        if not isinstance(value, Node):
            moved = value.compute(noise.noises(sources), np.float64) if is_noisy else None
            return Estimate(value.compute(values, np.float64), moved)
        tensor = replace(value.tensor, shape=shape)
        found = noise.of_arithmetic(tensor, values, rounding_of(tensor, self.setting, f16_sums))
        if found.noise is None or not is_noisy:
            return found
        return replace(found, noise=np.hypot(found.noise, noise.inherited(tensor, sources, found.values)))


def _converts(value: Value) -> bool:
    """A copy from or to integers, or out of a quantized type, has arithmetic of its own."""
    tensor: Tensor = value.tensor
    types = {each.type for each in (tensor, *tensor.sources[:1]) if each}
    return operations.knows(tensor) and not types <= {"f32", "f16", "bf16"}


def _unbiased(estimate: Estimate) -> Estimate:
    """For a later step, a known error is only more noise. What has none is taken as given."""
    spread = (
        estimate.noise
        if estimate.bias is None or estimate.noise is None
        else np.hypot(estimate.noise, estimate.bias)
    )
    return Estimate(estimate.values, noise.finite(spread) if spread is not None and spread.any() else None)
