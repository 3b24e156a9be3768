"""The smallest mixed recipe under an error.

Small errors from separate matrices add in squares, and a matrix's share is its rounding noise times a
sensitivity that one run measures. That orders recipes from small to exact; real runs then pick among them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from convert import TYPES
from convert.formats import weight_types
from convert.formats.recipe import Recipe
from convert.spec import PlannedTensor
from parity.progress import log
from parity.quant.trials import PROBE, Point, Trials, rounded

MARGIN = 0.9  # the search aims this far under the error, to leave room for audio that it has not heard
_SAMPLE_ROWS = 64


@dataclass(frozen=True)
class Choice:
    type: str
    size: int
    harm: float  # predicted squared output error


@dataclass(frozen=True)
class Found:
    tried: list[Point]
    recipe: Recipe | None
    point: Point | None


def _options(trials: Trials, tensor: PlannedTensor, damage: float) -> list[Choice]:
    values = trials.values(tensor)
    sample = values[:: max(1, len(values) // _SAMPLE_ROWS)]
    types = {weight_types.type_for(tensor, wanted) for wanted in TYPES if wanted != "bf16"}
    noise = {name: float(np.square(rounded(sample, name) - sample).sum()) for name in types}
    sensitivity = damage**2 / (noise[weight_types.type_for(tensor, PROBE)] or 1)
    # A quantized product also rounds its activations to 8 bits, which costs about what q8_0 weights do.
    activations = {name: 0 if name in weight_types.FLOATS else noise.get("q8_0", 0) for name in types}
    return [
        Choice(
            name,
            weight_types.stored_size(tensor.shape, name),
            sensitivity * (noise[name] + activations[name]),
        )
        for name in sorted(types)
    ]


def ladder(options: Mapping[str, list[Choice]]) -> list[dict[str, str]]:
    """From the smallest recipe up: each rung upgrades the matrix that removes the most harm per byte."""
    chosen = {name: min(choices, key=lambda o: (o.size, o.harm)) for name, choices in options.items()}
    rungs = []
    while True:
        rungs.append({name: option.type for name, option in chosen.items()})
        upgrades = [
            ((now.harm - option.harm) / (option.size - now.size), name, option)
            for name, now in chosen.items()
            for option in options[name]
            if option.size > now.size
        ]
        if not upgrades:
            return rungs
        _, name, option = max(upgrades, key=lambda upgrade: (upgrade[0], -upgrade[2].size))
        chosen[name] = option


def search(trials: Trials, damage: Mapping[str, float], max_error: float, rest: str) -> Found:
    """`rest` is the type of the matrices that the encoder does not read."""
    rungs = ladder({tensor.name: _options(trials, tensor, damage[tensor.name]) for tensor in trials.matrices})
    tried: list[Point] = []
    best = Found(tried, None, None)
    low, high = 0, len(rungs)
    while low < high:
        middle = (low + high) // 2
        recipe = Recipe(trials.arch, rest, rungs[middle])
        point = trials.measure(f"recipe {middle}", recipe)
        log(f"{point.name} of {len(rungs)}: {point.encoder_bytes / 1e6:.1f} MB, error {point.error:.2g}")
        tried.append(point)
        if point.error <= MARGIN * max_error:
            best, high = Found(tried, recipe, point), middle
        else:
            low = middle + 1
    return best
