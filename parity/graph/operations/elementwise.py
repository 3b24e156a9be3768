"""Arithmetic, activations and gates: each value of the result comes from one value of each source."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dumps.format import Array
from parity.graph.operations.table import Parameter, Result, flag, operation, real, repeated

_BLOCK = 1 << 14  # values, so that a formula's temporaries stay in the cache
_STEPS, _REACH = 2048, 9  # of the normal distribution's table: entries in a unit, and units on each side
_KIND = [0]  # the word that tells one unary or gated operation from another, as its name does


def _in_blocks(out: Result, formula: Callable[..., Array], *sources: Array, **parameters: float) -> Array:
    result = out.empty().reshape(-1, out.shape[-1])
    rows = [each.reshape(result.shape) for each in sources]
    step = max(1, _BLOCK // out.shape[-1])
    for start in range(0, len(result), step):
        block = slice(start, start + step)
        result[block] = formula(*(out.wide(each[block]) for each in rows), **parameters)
    return result


@functools.cache
def _normal_table() -> tuple[Array, ...]:
    """Taylor's coefficients at each entry, the highest first, for a distance that is counted in entries."""
    x = np.arange(-_REACH * _STEPS, _REACH * _STEPS + 1) / _STEPS
    area = np.array([math.erfc(-each / math.sqrt(2)) / 2 for each in x.tolist()])
    density = np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    area[0] = 0
    return density * (x * x - 1) / 6 / _STEPS**3, density * -x / 2 / _STEPS**2, density / _STEPS, area


def normal_area(x: Array) -> Array:
    """(1 + erf(x / sqrt 2)) / 2, in float64 and to 3e-16."""
    distance = np.clip(x, -_REACH, _REACH, dtype=np.float64)
    distance *= _STEPS
    nearest = np.rint(distance)
    distance -= nearest
    entry = nearest.astype(np.intp)
    entry += _REACH * _STEPS
    highest, *others = _normal_table()
    area: Array = highest.take(entry, mode="clip")
    for coefficients in others:
        area *= distance
        area += coefficients.take(entry, mode="clip", out=nearest)
    return area


def _over_one_plus_exp(x: Array | float, exponent: Array) -> Array:
    """It works in `exponent`."""
    np.exp(exponent, out=exponent)
    exponent += 1
    return np.divide(x, exponent, out=exponent)


def gelu(x: Array) -> Array:
    """The tanh formula, as (1 + tanh u) / 2 is the sigmoid of 2u."""
    factor = -2 * math.sqrt(2 / math.pi)
    exponent = x * x
    exponent *= factor * 0.044715
    exponent += factor
    exponent *= x
    return _over_one_plus_exp(x, exponent)


def _silu(x: Array, slope: float = 1) -> Array:
    return _over_one_plus_exp(x, x * -slope)


def _hard_sigmoid(x: Array) -> Array:
    return np.asarray(np.clip((x + 3) / 6, 0, 1))


def _round(x: Array) -> Array:
    """Halves go away from zero."""
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _xielu(x: Array, alpha_n: float, alpha_p: float, beta: float, eps: float) -> Array:
    return np.where(x > 0, alpha_p * x * x, alpha_n * (np.expm1(np.minimum(x, eps)) - x)) + beta * x


UNARY: dict[str, Callable[[Array], Array]] = {
    "ABS": np.abs,
    "SGN": np.sign,
    "NEG": np.negative,
    "STEP": lambda x: np.maximum(np.sign(x), 0),
    "TANH": np.tanh,
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "RELU": lambda x: np.maximum(x, 0),
    "SIGMOID": lambda x: _over_one_plus_exp(1, -x),
    "GELU": gelu,
    "GELU_ERF": lambda x: x * normal_area(x),
    "GELU_QUICK": lambda x: _silu(x, 1.702),
    "SILU": _silu,
    "HARDSWISH": lambda x: x * _hard_sigmoid(x),
    "HARDSIGMOID": _hard_sigmoid,
    "EXP": np.exp,
    "EXPM1": np.expm1,
    "SOFTPLUS": lambda x: np.where(x > 20, x, np.log1p(np.exp(x))),
    "FLOOR": np.floor,
    "CEIL": np.ceil,
    "ROUND": _round,
    "TRUNC": np.trunc,
}
GATES = {
    "REGLU": "RELU",
    "GEGLU": "GELU",
    "SWIGLU": "SILU",
    "GEGLU_ERF": "GELU_ERF",
    "GEGLU_QUICK": "GELU_QUICK",
}


def _of_one(name: str, formula: Callable[..., Array], ignores: list[int], **parameters: Parameter) -> None:
    @operation(name, ignores=ignores, accepts=lambda tensor: True, **parameters)
    def apply(out: Result, x: Array, **values: float) -> Array:
        return _in_blocks(out, formula, x, **values)


def _of_two(name: str, function: np.ufunc) -> None:
    @operation(name)
    def apply(out: Result, a: Array, b: Array) -> Array:
        return np.asarray(function(a, repeated(b, out.shape), dtype=out.dtype, casting="unsafe"))


def halves(x: Array, other: Array | None, swapped: bool) -> tuple[Array, Array]:
    """A gate and what it multiplies. Only the halves of one tensor can be swapped."""
    if other is not None:
        return x, other
    width = x.shape[-1] // 2
    first, second = x[..., :width], x[..., width : 2 * width]
    return (second, first) if swapped else (first, second)


def _gated(name: str, formula: Callable[..., Array], **parameters: Parameter) -> None:
    swapped = Parameter([1], flag(1).read, False, matters=lambda tensor: not any(tensor.sources[1:]))

    @operation(name, ignores=_KIND, accepts=lambda tensor: True, swapped=swapped, **parameters)
    def apply(out: Result, x: Array, other: Array | None = None, *, swapped: bool, **values: float) -> Array:
        return _in_blocks(out, formula, *halves(x, other, swapped), **values)


def _times(activation: Callable[[Array], Array], gate: Array, up: Array) -> Array:
    return np.asarray(activation(gate) * up)


def _swiglu_oai(gate: Array, up: Array, alpha: float, limit: float) -> Any:
    return _silu(np.minimum(gate, limit), alpha) * (np.clip(up, -limit, limit) + 1)


def _swiglu_clamp(gate: Array, up: Array, limit: float) -> Any:
    return _silu(np.minimum(gate, limit)) * np.clip(up, -limit, limit)


for _name, _formula in UNARY.items():
    _of_one(_name, _formula, _KIND)
for _name, _activation in GATES.items():
    _gated(_name, functools.partial(_times, UNARY[_activation]))
for _name, _function in {
    "SQR": np.square,
    "SQRT": np.sqrt,
    "LOG": np.log,
    "SIN": np.sin,
    "COS": np.cos,
}.items():
    _of_one(_name, _function, [])
for _name, _pair in {
    "ADD": np.add,
    "ADD1": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
}.items():
    _of_two(_name, _pair)
_of_one("XIELU", _xielu, _KIND, alpha_n=real(1), alpha_p=real(2), beta=real(3), eps=real(4))
_of_one("LEAKY_RELU", lambda x, slope: np.where(x > 0, x, x * slope), [], slope=real(0))
_of_one("CLAMP", lambda x, min, max: np.maximum(np.minimum(x, max), min), [], min=real(0), max=real(1))
_gated("SWIGLU_OAI", _swiglu_oai, alpha=real(2), limit=real(3))
_gated("SWIGLU_CLAMP", _swiglu_clamp, limit=real(3))


@operation("SCALE", scale=real(0), bias=real(1, neutral=0))
def scaled(out: Result, x: Array, *, scale: float, bias: float) -> Array:
    result: Array = np.multiply(x, scale, dtype=out.dtype)
    if bias:
        result += bias
    return result


@operation("FILL", value=real(0))
def fill(out: Result, like: Array, *, value: float) -> Array:
    return np.full(out.shape, value, out.dtype)


@operation("ARANGE", start=real(0), stop=real(1), step=real(2))
def arange(out: Result, *, start: float, stop: float, step: float) -> Array:
    return start + step * np.arange(out.shape[-1], dtype=out.dtype)
