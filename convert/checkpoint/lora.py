"""Merges LoRA factors, as PEFT and funasr save them, into the weights that they adapt."""

import functools
import math
import re
from collections import defaultdict
from typing import Any

import numpy as np

from convert.checkpoint import Checkpoint
from convert.checkpoint.adapter_settings import AdapterSettings, refuse_other_methods
from convert.checkpoint.containers import Array, LazyTensor, numpy_type
from convert.errors import ConvertError

Parts = dict[str, LazyTensor]  # of one module: "A", "B", "B.bias", "E", "magnitude_vector", ...

# module, part and "bias", in "q_proj.lora_A.default.weight", "q_proj.lora_B.bias", "q_proj.lora_A" and the like
_FACTOR = re.compile(
    r"(.+)\.(?:lora_|(?=ranknum))(A|B|E|embedding_A|embedding_B|magnitude_vector|ranknum)"
    r"(?:\.(?!weight$|bias$)[\w-]+)?(?:\.weight|(\.bias))?"
)


def is_adapter(checkpoint: Checkpoint) -> bool:
    """Whether it has factors but not the weights that they belong to."""
    modules = {found[1] for name in checkpoint.names if (found := _FACTOR.fullmatch(name))}
    alone = any(f"{module}.weight" not in checkpoint.tensors for module in modules)
    return alone or checkpoint.weight_files[0].stem == "adapter_model"


def merge(checkpoint: Checkpoint) -> None:
    """Replace each adapted weight W by W + scale * B @ A, rounded to W's type as PEFT's own merge does.

    An adapter alone is first laid over its base, with any whole modules that it retrained.
    """
    alone = is_adapter(checkpoint)
    refuse_other_methods(checkpoint, alone=alone)
    checkpoint.tensors = {n: t for n, t in checkpoint.tensors.items() if ".original_module." not in n}
    checkpoint.rename(lambda name: re.sub(r"\.modules_to_save\.[\w-]+\.", ".", name))
    adapted = _take_factors(checkpoint)
    settings = AdapterSettings(checkpoint, alone=alone) if adapted else None
    places = _lay_over_base(checkpoint, list(adapted)) if alone else {module: module for module in adapted}
    if settings:
        for module, parts in adapted.items():
            _merge_module(checkpoint, places[module], parts, settings.scale(module, parts))
        checkpoint.note(f"merged LoRA factors into {len(adapted)} weights")


def _take_factors(checkpoint: Checkpoint) -> dict[str, Parts]:
    adapted: dict[str, Parts] = defaultdict(dict)
    for name in checkpoint.names:
        if found := _FACTOR.fullmatch(name):
            if (part := found[2] + (found[3] or "")) in adapted[found[1]]:
                raise ConvertError(
                    f"{checkpoint.label} holds several adapters for {found[1]}. Save one alone."
                )
            adapted[found[1]][part] = checkpoint.tensors.pop(name)
    return adapted


def _lay_over_base(checkpoint: Checkpoint, adapted: list[str]) -> dict[str, str]:
    """Returns the base's name for each adapted module."""
    base = checkpoint.base
    assert base
    modules = {name.rpartition(".")[0] for name in base.names}

    def in_base(module: str) -> str:
        return next(
            (each for each in (module, f"model.{module}", module.removeprefix("model.")) if each in modules),
            module,
        )

    checkpoint.rename(
        lambda name: f"{in_base(name.rpartition('.')[0])}.{name.rpartition('.')[2]}".lstrip(".")
    )
    checkpoint.tensors = {**base.tensors, **checkpoint.tensors}
    return {module: in_base(module) for module in adapted}


def _merge_module(checkpoint: Checkpoint, module: str, parts: Parts, scale: float) -> None:
    if f"{module}.weight" not in checkpoint.tensors and module.endswith(("lm_head", "proj_out")):
        raise ConvertError(
            f"{checkpoint.label} adapts {module}, which the model ties to its embedding, and the converted file has "
            "one tensor for both. Train with it left out of target_modules."
        )
    weight = checkpoint.lazy(f"{module}.weight")
    table = "embedding_" if "embedding_A" in parts else ""  # an embedding's update is transposed
    a, b = parts.get(f"{table}A"), parts.get(f"{table}B")
    shape = weight.shape[::-1] if table else weight.shape
    if not (a and b and _fits(shape, a.shape, b.shape)) or any(
        part in parts and math.prod(parts[part].shape) != size
        for part, size in (("magnitude_vector", shape[0]), ("B.bias", shape[0]), ("E", a.shape[0]))
    ):
        raise ConvertError(
            f"{checkpoint.label}: the LoRA factors of {module} are incomplete, or do not fit its weight of "
            f"shape {list(weight.shape)}. Use the base model that the adapter was trained on."
        )
    read = functools.partial(_merged, weight, {**parts, "A": a, "B": b}, scale, transposed=bool(table))
    checkpoint.tensors[f"{module}.weight"] = LazyTensor(weight.shape, weight.dtype, read)
    if shift := parts.get("B.bias"):
        if (bias := checkpoint.tensors.get(f"{module}.bias")) is None or bias.shape != shift.shape:
            raise ConvertError(
                f"{checkpoint.label} has lora_bias on {module}, which has no bias to merge it into. "
                "Train with that module left out, or without lora_bias."
            )
        shifted = functools.partial(_shifted, bias, shift, scale)
        checkpoint.tensors[f"{module}.bias"] = LazyTensor(bias.shape, bias.dtype, shifted)


def _fits(weight: tuple[int, ...], a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """W [out, in, ...] needs A [rank, in, ...] and B [out, rank, 1...]. AdaLoRA flattens both."""
    inputs = (weight[1:], (math.prod(weight[1:]),))
    return len(weight) >= 2 and a[1:] in inputs and b == (weight[0], a[0], *[1] * (len(a) - 2))


def _wide(tensor: LazyTensor) -> Array:
    """As a float64 matrix with the same first axis."""
    return tensor.read().astype(np.float64).reshape(tensor.shape[0], math.prod(tensor.shape[1:]))


@np.errstate(all="ignore")  # the writer names what is not finite
def _shifted(bias: LazyTensor, shift: LazyTensor, scale: float) -> Array:
    return np.asarray(_wide(bias) + scale * _wide(shift)).reshape(-1).astype(numpy_type(bias.dtype))


@np.errstate(all="ignore")
def _merged(weight: LazyTensor, parts: Parts, scale: float, *, transposed: bool) -> Array:
    original = weight.read().T if transposed else weight.read()
    a = _wide(parts["A"]) * (_wide(parts["E"]) if "E" in parts else 1)  # AdaLoRA's singular values
    rows: Any = (scale * _wide(parts["B"])) @ a
    rows += original.reshape(rows.shape).astype(np.float64)
    if magnitude := parts.get("magnitude_vector"):  # DoRA
        rows *= _wide(magnitude).reshape(-1, 1) / np.linalg.norm(rows, axis=1, keepdims=True)
    rows = rows.reshape(original.shape).astype(numpy_type(weight.dtype))
    return np.ascontiguousarray(rows.T if transposed else rows)
