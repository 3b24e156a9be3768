"""The module under study: how it is called, and its tensors in the type of one pass."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dumps.errors import DumpError
from dumps.traced import nested

_CONTAINERS = (dict, list, set)
Caller = Callable[[nn.Module, Mapping[str, Tensor]], Any]


def by_name(module: nn.Module, arguments: Mapping[str, Tensor]) -> Any:
    """`numpy.savez` calls arrays that were given no name arr_0, arr_1 and so on. Those go by position."""
    named = dict(arguments)
    unnamed = [named.pop(name) for n in range(len(named)) if (name := f"arr_{n}") in named]
    return module(*unnamed, **named)


@dataclass(eq=False)
class Subject:
    module: nn.Module
    call: Caller = by_name
    library: str = f"torch {torch.__version__}"
    prefix: str = ""  # of module paths, which a dump may leave out
    missing: frozenset[str] = frozenset()  # weights that the checkpoint lacks, so no pass may read them
    ours: bool = False  # we built it, so nothing on it need be put back

    def __post_init__(self) -> None:
        self.module = getattr(self.module, "_orig_mod", self.module)  # which torch.compile wraps
        for path, module in self.module.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise DumpError(
                    f"{self.label(path)} is TorchScript, which cannot be hooked.\n"
                    "Pass the module that it was made from."
                )
        stored = {id(each) for each in (*self.module.parameters(), *self.module.buffers())}
        for name, tensor in self.tensors.items():
            if tensor.is_meta and id(tensor) not in stored:
                continue  # transformers leaves such a plain attribute empty, and a pass that read it would fail
            if nn.parameter.is_lazy(tensor) or tensor.device.type != "cpu":
                state = (
                    "not initialised" if nn.parameter.is_lazy(tensor) else f"on the device {tensor.device}"
                )
                raise DumpError(
                    f"the model's {name} is {state}.\nPass it with its weights loaded, on the CPU."
                )

    def label(self, path: str) -> str:
        kind = type(self.module.get_submodule(path)).__name__
        return f"the module {path} ({kind})" if path else f"the model ({kind})"

    @cached_property
    def paths(self) -> dict[str, list[str]]:
        """Every path of each module, by its first. What computes a parametrized weight is no module of the model."""
        found: dict[int, list[str]] = {}
        for path, module in self.module.named_modules(remove_duplicate=False):
            if "parametrizations" not in path.split("."):
                found.setdefault(id(module), []).append(path)
        return {paths[0]: paths for paths in found.values()}

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        return {path: self.module.get_submodule(path) for path in self.paths}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Parameters, buffers and tensors that are plain attributes. A tied one comes under each of its names."""
        return {
            ".".join(filter(None, (path, name, *inside))): tensor
            for path, module in self.module.named_modules(remove_duplicate=False)
            for name, value in {**module._parameters, **module._buffers, **vars(module)}.items()
            if name not in ("_parameters", "_buffers")
            for inside, tensor in nested.leaves(value)
            if isinstance(tensor, Tensor)
        }

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """In eval mode. Whatever a pass or a hook of ours sets on a module is undone afterwards."""
        if self.ours:
            yield
            return
        states = [(vars(module), dict(vars(module))) for module in self.module.modules()]
        values = (value for _, state in states for value in state.values() if isinstance(value, _CONTAINERS))
        held = [(value, copy.copy(value) if value else ()) for value in values]
        try:
            for state, _ in states:
                state["training"] = False
            yield
        finally:
            for now, then in (*held, *states):
                if now or then:
                    now.clear()
                    (now.extend if isinstance(now, list) else now.update)(then)
