"""Positions as angles."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dumps.format import Array
from parity.graph.operations.table import Parameter, Result, choice, integer, integers, operation, real
from parity.graph.tensor import Tensor

_MODES = {0: "normal", 2: "neox", 8: "mrope", 24: "vision", 40: "imrope"}
_SECTIONS = (11, 12, 13, 14)


@dataclass(frozen=True)
class Rope:
    dims: int
    mode: str
    base: float
    freq_scale: float
    attn_factor: float
    ext_factor: float
    original_context: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    sections: tuple[int, ...]
    offset: int

    @property
    def pairs(self) -> int:
        return self.dims if self.mode == "vision" else self.dims // 2

    @property
    def gain(self) -> float:
        return self.attn_factor * (1 - 0.1 * math.log(self.freq_scale) if self.ext_factor else 1)

    @property
    def halves(self) -> tuple[slice, slice]:
        """The channels of each pair's first and second value."""
        start, end = self.offset, self.offset + 2 * self.pairs
        if self.mode == "normal":
            return slice(start, end, 2), slice(start + 1, end, 2)
        return slice(start, start + self.pairs), slice(start + self.pairs, end)

    def ladder(self) -> tuple[Array, Array]:
        """For each pair: which of a token's positions turns it, and how far down the frequencies it is."""
        pair = np.arange(self.pairs)
        if self.mode in ("normal", "neox"):
            return np.zeros_like(pair), pair
        place, sizes = pair % sum(self.sections), np.array(self.sections)
        if self.mode == "imrope":
            return np.where(place < 3 * sizes[place % 3], place % 3, 3), pair
        section = np.searchsorted(sizes.cumsum(), place, side="right")
        return section, place - (sizes.cumsum() - sizes)[section] if self.mode == "vision" else pair

    def stretch(self) -> Array:
        """The factor on each pair's frequency. YaRN leaves the fast ones as they were trained."""
        if not self.ext_factor:
            return np.full(self.pairs, self.freq_scale)
        turns = np.array([self.beta_fast, self.beta_slow]) * 2 * math.pi
        low, high = self.dims * np.log(self.original_context / turns) / (2 * np.log(self.base))
        low, high = (np.floor(low), np.ceil(high)) if self.truncate else (low, high)
        low, high = max(low, 0), min(high, self.dims - 1)
        kept = self.ext_factor * (1 - np.clip((np.arange(self.pairs) - low) / max(high - low, 0.001), 0, 1))
        return np.asarray(self.freq_scale * (1 - kept) + kept)

    def angles(self, positions: Array, tokens: int, factors: Array | None, dtype: type) -> Array:
        """[tokens, 1, pairs]"""
        section, step = self.ladder()
        ratio = float(dtype(self.base ** (-2 / self.dims)))  # kernels round this, and so its powers drift
        frequency = ratio**step * self.stretch()
        if factors is not None:
            frequency /= factors.reshape(-1)[: self.pairs]
        place = positions.reshape(-1, tokens)[section].T
        return np.asarray(place.astype(dtype) * frequency.astype(dtype))[:, None]


def _is_regular(tensor: Tensor) -> bool:
    """Backends differ where vision has an empty section before a full one, or too few frequency factors."""
    mode, dims = _MODES[tensor.integer(2)], tensor.integer(1)
    filled = [tensor.integer(word) > 0 for word in _SECTIONS]
    if dims % 2 or not (tensor.real(5) > 0 and tensor.real(6) > 0):
        return False
    if mode != "vision":
        return any(filled) == (mode in ("mrope", "imrope"))
    enough = all(each.size >= dims for each in tensor.sources[2:3] if each)
    return enough and filled[0] and filled == sorted(filled, reverse=True)


def _of_yarn(parameter: Parameter) -> Parameter:
    return replace(parameter, matters=lambda tensor: tensor.real(7))


@operation(
    "ROPE",
    accepts=_is_regular,
    dims=integer(1, least=2),
    mode=choice(2, _MODES),
    base=real(5),
    freq_scale=real(6, neutral=1),
    attn_factor=real(8, neutral=1),
    ext_factor=real(7, neutral=0),
    original_context=_of_yarn(integer(4)),
    beta_fast=_of_yarn(real(9)),
    beta_slow=_of_yarn(real(10)),
    truncate=_of_yarn(choice(3, {0: True, 1: False}, neutral=True)),
    sections=integers(*_SECTIONS, neutral=0),
    offset=integer(15, neutral=0),
)
def rotate(
    out: Result, x: Array, positions: Array, factors: Array | None = None, **parameters: object
) -> Array:
    """`x` is [batch, tokens, heads, width]."""
    rope = Rope(**parameters)  # type: ignore[arg-type]
    angles = rope.angles(positions, x.shape[1], factors, out.dtype)
    cos, sin = np.cos(angles) * rope.gain, np.sin(angles) * rope.gain
    result, x, (first, second) = out.copy(x), out.wide(x), rope.halves
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result


@operation("TIMESTEP_EMBEDDING", dims=integer(0, least=2), max_period=integer(1, least=1))
def timestep_embedding(out: Result, times: Array, *, dims: int, max_period: int) -> Array:
    result, half = out.zeros(), dims // 2
    angles = out.wide(times).reshape(-1, 1) * out.wide(float(max_period) ** (-np.arange(half) / half))
    result[..., :half], result[..., half : 2 * half] = np.cos(angles), np.sin(angles)
    return result
