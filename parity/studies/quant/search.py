"""The smallest mixed recipe under a limit.

The costs of separate matrices add up, in KL. That orders recipes from small to exact; real runs then pick among them.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from convert.formats import weight_types
from convert.formats.recipe import Recipe
from convert.spec import PlannedTensor
from parity.progress import log
from parity.studies.quant.sensitivity import Costs
from parity.studies.quant.trials import Measure, Point, Trials

PROBE = "q4_0"  # the type in which each matrix's damage is shown
MARGIN = 0.9  # the search aims this far under a limit, to leave room for audio that it has not heard
_POWER = {"error": 2, "kl": 1}  # that makes a measure add up
_CLOSE = 0.005  # of the size; a further trial is not worth less than this
_GUIDED = 4  # trials that follow the prediction; later ones bisect, until some recipe holds


@dataclass(frozen=True)
class Choice:
    type: str
    size: int
    harm: float  # predicted


@dataclass(frozen=True)
class Found:
    tried: list[Point]
    recipe: Recipe | None
    point: Point | None


def damage(trials: Trials, costs: Costs) -> dict[str, float]:
    """What each matrix's weights alone would do in the probe's type, worst first."""
    found = {
        tensor.name: costs[tensor.name][weight_types.type_for(tensor, PROBE)][0]
        for tensor in trials.tensors
        if tensor.name in costs
    }
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _groups(tensors: Sequence[PlannedTensor], mixes: bool) -> dict[str, list[PlannedTensor]]:
    """Matrices that must have one type: transcribe.cpp joins a block's gate and up."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[re.sub(r"\.ffn\.up\.", ".ffn.gate.", tensor.name) if mixes else "all"].append(tensor)
    return groups


def _choices(group: Sequence[PlannedTensor], costs: Costs) -> list[Choice]:
    types = [
        name
        for name in costs[group[0].name]
        if name != "bf16" and all(name in costs[each.name] for each in group)
    ]
    sizes = {name: sum(weight_types.stored_size(each.shape, name) for each in group) for name in types}
    return [Choice(name, sizes[name], sum(sum(costs[each.name][name]) for each in group)) for name in types]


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


def frontier(options: Mapping[str, list[Choice]]) -> list[tuple[int, float, dict[str, str]]]:
    """Size, harm and types of the recipes that no other beats in both, from the smallest up.

    One step of the token embedding is as large as hundreds of others, so each of its types gets the whole ladder.
    """
    largest = max(options, key=lambda name: max(each.size for each in options[name]))
    by_type = {(name, each.type): each for name, choices in options.items() for each in choices}
    recipes = []
    for rung in ladder({name: choices for name, choices in options.items() if name != largest}):
        chosen = [by_type[each] for each in rung.items()]
        size, harm = sum(each.size for each in chosen), sum(each.harm for each in chosen)
        recipes += [(size + own.size, harm + own.harm, rung, own.type) for own in options[largest]]
    found: list[tuple[int, float, dict[str, str]]] = []
    for size, harm, rung, own_type in sorted(recipes, key=lambda each: each[:2]):
        if not found or harm < found[-1][1]:
            found.append((size, harm, {**rung, largest: own_type}))
    return found


def search(
    trials: Trials, costs: Costs, measure: Measure, limit: float, rest: str, calibrated: bool
) -> Found:
    """Under a limit on the encoder's error, the other matrices have the type `rest`."""
    free = [each for each in trials.tensors if each.name in costs and (each.encoder or measure == "kl")]
    groups = _groups(free, trials.format.mixes_types)
    options = {name: _choices(group, costs) for name, group in groups.items()}
    sizes, harms, rungs = zip(*frontier(options), strict=True)

    def recipe(rung: Mapping[str, str]) -> Recipe:
        if not trials.format.mixes_types:
            return Recipe(trials.arch, rung["all"], calibrated=calibrated)
        keep = {tensor.name: type for name, type in rung.items() for tensor in groups[name]}
        # Beside rounded matrices, this costs next to nothing.
        if measure == "kl" and "f32" not in keep.values():
            keep |= {tensor.name: "f16" for tensor in trials.tensors if tensor.kind == "conv"}
        return Recipe(trials.arch, rest, keep, calibrated)

    goal, correction, tried = (MARGIN * limit) ** _POWER[measure], 1.0, list[Point]()
    best, low, high = Found(tried, None, None), 0, len(rungs)
    if measure == "error":  # only a trial tells how much error goes with a KL
        correction = goal / (harms[len(rungs) // 2] or 1)
    while low < high:
        at = next((n for n in range(low, high) if harms[n] * correction <= goal), high - 1)
        if best.point and (len(tried) >= _GUIDED or sizes[at] > (1 - _CLOSE) * sizes[high]):
            break
        if not best.point:  # each miss makes the next aim lower, so that one soon holds
            aim = goal * 0.95 ** len(tried)
            at = next((n for n in range(at, high) if harms[n] * correction <= aim), high - 1)
            at = max(at, (low + high) // 2) if len(tried) >= _GUIDED else at
        point = trials.measure(f"recipe {at}", recipe(rungs[at]), unseen=measure == "error")
        harm = point.on(measure) ** _POWER[measure]
        log(
            f"{point.name} of {len(rungs)}: {point.file_bytes / 1e6:.1f} MB, "
            f"{measure.replace('kl', 'KL')} {point.on(measure):.2g}"
        )
        tried.append(point)
        correction = harm / harms[at] if harms[at] and math.isfinite(harm) else 10 * correction
        if harm <= goal:
            best, high = Found(tried, recipe(rungs[at]), point), at
        else:
            low = at + 1
    return best
