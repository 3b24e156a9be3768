"""Adapters merged by PEFT's and funasr's own layers, one module at a time."""

from __future__ import annotations

import dataclasses
import functools
import re
import tempfile
import threading
import warnings
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from convert.checkpoint import Checkpoint, LazyTensor
from dumps.errors import DumpError
from dumps.format import Array
from dumps.upstream import require

if TYPE_CHECKING:
    from torch import Tensor

Tensors = dict[str, LazyTensor]


class _Shelf:
    """Merged weights wait in a file with no name, so that a large model is never in memory."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, values: Array) -> LazyTensor:
        with self._lock:
            start = self._file.seek(0, 2)
            self._file.write(values.tobytes())
        return LazyTensor(
            values.shape, values.dtype.name, functools.partial(self._read, start, values.shape, values.dtype)
        )

    def _read(self, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        values = np.empty(shape, dtype)
        with self._lock:
            self._file.seek(start)
            self._file.readinto(values.reshape(-1).view(np.uint8).data)
        return values


def merged(
    checkpoint: Checkpoint, saved: Tensors, base: Checkpoint | None, config: Mapping[str, Any]
) -> Tensors:
    """The whole model's tensors: `saved`, over the base's if it is an adapter alone, with any factors merged."""
    factors: dict[str, Tensors] = {}
    tensors: Tensors = {}
    for name, tensor in saved.items():
        if found := re.fullmatch(r"(.+?)\.(lora_\w+|ranknum)((?:\.[\w-]+)*)", name):
            leaf = found[3].rpartition(".")[2]  # the adapter's own name goes, as when PEFT saves it
            factors.setdefault(found[1], {})[
                f"{found[2]}.{leaf}" if leaf in ("weight", "bias") else found[2]
            ] = tensor
        elif ".original_module." not in name:
            tensors[re.sub(r"modules_to_save\.[\w-]+\.", "", name)] = tensor
    alone = (
        any(f"{module}.weight" not in tensors for module in factors)
        or "adapter_model" in checkpoint.weight_files[0].name
    )
    if alone and base:
        tensors = base.tensors | {_in(base.tensors, name): tensor for name, tensor in tensors.items()}
    shelf = _Shelf() if factors else None
    settings = checkpoint.side_json("adapter_config.json") if factors else None
    for module, parts in factors.items():
        assert shelf
        place = _in(tensors, f"{module}.weight").removesuffix("weight")
        layer = {leaf: tensors[place + leaf] for leaf in ("weight", "bias") if place + leaf in tensors}
        try:
            if settings is None:
                result = _by_funasr(layer, parts, config["llm_conf"].get("lora_conf", {}))
            else:
                result = _by_peft(
                    module, layer, parts, settings if alone else settings | {"init_lora_weights": True}
                )
        except (ValueError, TypeError, RuntimeError, LookupError) as error:
            raise DumpError(
                f"upstream cannot merge the adapter of {checkpoint.label} into {module} ({error!s:.300}).\n"
                "Use the adapter's own config, and the base that it was trained on."
            ) from error
        for leaf, values in result.items():
            with np.errstate(over="ignore"):
                tensors[place + leaf] = shelf.put(values.detach().numpy().astype(layer[leaf].read().dtype))
    return tensors


def _in(tensors: Tensors, name: str) -> str:
    """The name there, where the model may be wrapped in a head's class or not."""
    return next(
        (each for each in (name, f"model.{name}", name.removeprefix("model.")) if each in tensors), name
    )


def _wide(tensor: LazyTensor) -> Tensor:
    import torch

    return torch.from_numpy(tensor.read().astype(np.float64))


def _by_peft(module: str, layer: Tensors, parts: Tensors, settings: Mapping[str, Any]) -> dict[str, Tensor]:
    """In float64, in a model that holds only this module, under the name that the config's patterns expect."""
    import peft
    import torch
    from torch import nn

    (rows, columns, *kernel), bias = layer["weight"].shape, "bias" in layer
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.device("meta"):
            if "lora_embedding_A" in parts:
                inner: nn.Module = nn.Embedding(rows, columns)
            elif kernel:
                inner = getattr(nn, f"Conv{len(kernel)}d")(columns, rows, tuple(kernel), bias=bias)
            else:
                inner = nn.Linear(columns, rows, bias=bias)
        # Some of PEFT's initialisations refuse float64, so widen only after them.
        exact = torch.float64 if layer["weight"].dtype == "float64" else torch.float32
        inner.load_state_dict({leaf: _wide(tensor).to(exact) for leaf, tensor in layer.items()}, assign=True)
        model = inner
        for part in reversed(module.split(".")):
            model = nn.ModuleDict({part: model})

        adaptive = settings.get("peft_type") == "ADALORA"
        kind: Any = peft.AdaLoraConfig if adaptive else peft.LoraConfig
        names = (field.name for field in dataclasses.fields(kind))
        given = {name: settings[name] for name in names if settings.get(name) is not None}
        given.setdefault("use_dora", any("magnitude" in name for name in parts))
        given |= dict.fromkeys(
            ("task_type", "modules_to_save", "layers_to_transform", "layers_pattern", "exclude_modules")
        )
        given |= {"target_modules": [module], "ensure_weight_tying": False, "base_model_name_or_path": None}
        state = {f"base_model.model.{module}.{name}": _wide(part) for name, part in parts.items()}
        if adaptive:  # each module's list of the ranks that were kept
            pattern = given.get("rank_pattern", {})
            kept = {name: ranks for name, ranks in pattern.items() if name.startswith(f"{module}.")}
            given["rank_pattern"] = kept if "ranknum" not in parts else None
        wrapped: Any = peft.get_peft_model(model, kind(**given)).double()
        if given.get("rank_pattern") and adaptive:
            wrapped.resize_modules_by_rank_pattern(given["rank_pattern"], "default")
            wrapped.peft_config["default"].rank_pattern = None
        state.pop(f"base_model.model.{module}.ranknum", None)
        if unused := peft.set_peft_model_state_dict(wrapped.double(), state).unexpected_keys:
            raise ValueError(f"it has no place for {unused[0]}")
        found = wrapped.merge_and_unload().get_submodule(module).state_dict()
    return {leaf: found[leaf] for leaf in layer if leaf == "weight" or given.get("lora_bias")}


def _by_funasr(layer: Tensors, parts: Tensors, settings: Mapping[str, Any]) -> dict[str, Tensor]:
    """Its layer keeps the factors apart, so the merged weight is what it makes of the identity."""
    import torch

    rows, columns = layer["weight"].shape
    linear = require("funasr.models.lora.layers", "'funasr[knf]'").Linear
    with torch.random.fork_rng([]), torch.no_grad():
        module = linear(
            columns, rows, r=settings.get("r", 16), lora_alpha=settings.get("lora_alpha", 32), bias=False
        )
        module.double().load_state_dict(
            {name: _wide(t) for name, t in (parts | {"weight": layer["weight"]}).items()}
        )
        return {"weight": module(torch.eye(columns, dtype=torch.float64)).T.contiguous()}
