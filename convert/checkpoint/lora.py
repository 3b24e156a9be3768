"""Merges LoRA factors, as PEFT and funasr save them, into the weights that they adapt."""

import functools
import math
import re
from collections import defaultdict
from typing import Any

import numpy as np

from convert.checkpoint import Checkpoint
from convert.checkpoint.containers import Array, LazyTensor, numpy_type
from convert.checkpoint.settings import Settings
from convert.errors import ConvertError

# module, part and adapter name, in "q_proj.lora_A.default.weight", "q_proj.lora_A.weight" or "q_proj.lora_A"
_FACTOR = re.compile(
    r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.(?!weight$|bias$)\w+)?(?:\.weight)?"
)


def is_adapter(checkpoint: Checkpoint) -> bool:
    """Whether it has factors but not the weights that they belong to."""
    modules = {found[1] for name in checkpoint.names if (found := _FACTOR.fullmatch(name))}
    alone = any(f"{module}.weight" not in checkpoint.tensors for module in modules)
    return alone or checkpoint.weight_files[0].stem == "adapter_model"


def apply_to_base(checkpoint: Checkpoint) -> None:
    """Lay the adapter's tensors, which may include whole retrained modules, over those of the base."""
    base = checkpoint.base
    if base is None:
        named = (checkpoint.side_json("adapter_config.json") or {}).get("base_model_name_or_path")
        hint = f" (its config names {named!r})" if isinstance(named, str) and named else ""
        raise ConvertError(
            f"{checkpoint.label} is a LoRA adapter alone. Give its base model with --base{hint}."
        )
    modules = {name.rpartition(".")[0] for name in base.names}

    def in_base(name: str) -> str:
        found = _FACTOR.fullmatch(name)
        module = found[1] if found else name.rpartition(".")[0]
        for added, removed in (("", ""), ("model.", ""), ("", "model.")):
            if added + module.removeprefix(removed) in modules:
                return added + name.removeprefix(removed)
        return name

    checkpoint.rename(in_base)
    checkpoint.tensors = {**base.tensors, **checkpoint.tensors}


def merge(checkpoint: Checkpoint) -> None:
    """Replace each adapted weight W by W + scale * B @ A, rounded to W's type as PEFT's own merge does."""
    checkpoint.tensors = {n: t for n, t in checkpoint.tensors.items() if ".original_module." not in n}
    checkpoint.rename(lambda name: re.sub(r"\.modules_to_save\.\w+\.", ".", name))
    adapted: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    for name in checkpoint.names:
        if found := _FACTOR.fullmatch(name):
            if found[2] in adapted[found[1]]:
                raise ConvertError(
                    f"{checkpoint.label} holds several adapters for {found[1]}. Save one alone."
                )
            adapted[found[1]][found[2]] = checkpoint.tensors.pop(name)
    if not adapted:
        return

    settings = _settings(checkpoint)
    for module, parts in adapted.items():
        weight = checkpoint.lazy(f"{module}.weight")
        table = "embedding_" if "embedding_A" in parts else ""  # an embedding's update is transposed
        a, b, magnitude = parts.get(f"{table}A"), parts.get(f"{table}B"), parts.get("magnitude_vector")
        shape = weight.shape[::-1] if table else weight.shape
        if not (a and b and _fits(shape, a.shape, b.shape)) or (
            magnitude and math.prod(magnitude.shape) != shape[0]
        ):
            raise ConvertError(
                f"{checkpoint.label}: the LoRA factors of {module} are incomplete, or do not fit its weight of "
                f"shape {list(weight.shape)}. Use the base model that the adapter was trained on."
            )
        rank = math.sqrt(a.shape[0]) if settings.values.get("use_rslora") else a.shape[0]
        scale = _alpha(settings, module) / rank
        read = functools.partial(_merged, weight, (a, b), scale, magnitude, transposed=bool(table))
        checkpoint.tensors[f"{module}.weight"] = LazyTensor(weight.shape, weight.dtype, read)
    checkpoint.note(f"merged LoRA factors into {len(adapted)} weights")


def _settings(checkpoint: Checkpoint) -> Settings:
    if checkpoint.side_file("adapter_config.json"):
        settings = Settings.of(checkpoint, "adapter_config.json")
    elif "llm_conf" in checkpoint.config:
        settings = Settings.of(checkpoint).section("llm_conf").section("lora_conf")
    else:
        raise ConvertError(
            f"{checkpoint.label} holds LoRA factors but no adapter_config.json, so their scale is unknown. "
            "Put that file beside the weights."
        )
    settings.expect(fan_in_fan_out=False, peft_type="LORA")
    return settings


def _alpha(settings: Settings, module: str) -> float:
    patterns = settings.section("alpha_pattern") if settings.values.get("alpha_pattern") else None
    for pattern in patterns.values if patterns else ():
        try:
            if patterns and re.fullmatch(rf"(.*\.)?({pattern})", module):
                return patterns.number(pattern)
        except re.error as error:
            raise settings.refuse(
                "alpha_pattern", f"{pattern!r} is no regular expression. Correct it."
            ) from error
    return settings.number("lora_alpha")


def _fits(weight: tuple[int, ...], a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """W [out, in, ...] needs A [rank, in, ...] and B [out, rank, 1...]."""
    return len(a) >= 2 and a[0] > 0 and a[1:] == weight[1:] and b == (weight[0], a[0], *[1] * (len(a) - 2))


@np.errstate(all="ignore")  # the writer names what is not finite
def _merged(
    weight: LazyTensor,
    factors: tuple[LazyTensor, LazyTensor],
    scale: float,
    magnitude: LazyTensor | None,
    *,
    transposed: bool,
) -> Array:
    a, b = (factor.read().astype(np.float64).reshape(factor.shape[0], -1) for factor in factors)
    original = weight.read().T if transposed else weight.read()
    rows: Any = (scale * b) @ a
    rows += original.reshape(rows.shape).astype(np.float64)
    if magnitude:  # DoRA
        rows *= magnitude.read().astype(np.float64).reshape(-1, 1) / np.linalg.norm(
            rows, axis=1, keepdims=True
        )
    rows = rows.reshape(original.shape).astype(numpy_type(weight.dtype))
    return np.ascontiguousarray(rows.T if transposed else rows)
