"""A checkpoint's tensors in upstream's modules. A matrix stays in its file until an operation needs it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dumps.errors import DumpError
from dumps.format import Array

if TYPE_CHECKING:
    from torch import Tensor, nn

    from convert.checkpoint import Checkpoint


@dataclass(frozen=True)
class Unread:
    shape: tuple[int, ...]
    read: Callable[[], Array]
    names: tuple[str, ...] = ()  # in the checkpoint; it may join several tensors

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def name(self) -> str:
        return self.names[0]

    @staticmethod
    def joined(parts: Sequence[Unread]) -> Unread:
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        names = tuple(name for part in parts for name in part.names)
        return Unread(shape, lambda: np.concatenate([part.read() for part in parts]), names)

    def tensor(self, rows: Any = slice(None)) -> Tensor:
        import torch

        return torch.from_numpy(
            self.read()[rows].astype(np.float32) if self.shape else np.array(self.read(), np.float32)
        )


def placeholder(shape: Sequence[int], dtype: Any = None) -> Tensor:
    """A tensor that takes no memory, and turns whatever is computed from it by mistake into NaN."""
    import torch

    return torch.full((), np.nan, dtype=dtype).expand(*shape)


def unread(parameter: Tensor) -> Unread | None:
    """Where the values are, if the parameter is a placeholder."""
    return getattr(parameter, "unread", None)


def read_all(model: nn.Module) -> nn.Module:
    """Make a filled model runnable by itself."""
    for parameter in model.parameters():
        if source := unread(parameter):
            parameter.data = source.tensor()
            delattr(parameter, "unread")
    return model.eval().requires_grad_(False)


class Weights(dict[str, Unread]):
    """A checkpoint's tensors under one prefix, by the names that an upstream module gives them."""

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        found = ((re.fullmatch(f"(?:{prefix})(.+)", name), lazy) for name, lazy in checkpoint.tensors.items())
        super().__init__(
            {match[1]: Unread(lazy.shape, lazy.read, (match[0],)) for match, lazy in found if match}
        )
        self.label = checkpoint.label

    def __missing__(self, name: str) -> Unread:
        raise DumpError(
            f"{self.label} has no tensor {name}.\nCheck --arch, and that the checkpoint is whole."
        )

    def blocks(self, stack: str) -> int:
        return len({name[len(stack) + 1 :].split(".")[0] for name in self if name.startswith(stack + ".")})

    def fill(self, build: Callable[[], nn.Module]) -> nn.Module:
        """Build a module and load these weights strictly: none may be missing, unused or misshapen."""
        from torch import nn
        from transformers.initialization import no_init_weights

        def unallocated(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            return nn.Parameter(parameter.detach().to("meta"), requires_grad=False)

        with no_init_weights(), nn.modules.module.register_module_parameter_registration_hook(unallocated):
            module = build()
        large = {name for name, value in module.named_parameters() if value.ndim > 1}
        state = {
            name: placeholder(value.shape) if name in large else value.tensor()
            for name, value in self.items()
        }
        try:
            module.load_state_dict(state, strict=True, assign=True)
        except RuntimeError as error:
            detail = " ".join(str(error).split())[:400]
            raise DumpError(
                f"{self.label} does not fit upstream's model: {detail}\nCheck --arch and the checkpoint's config."
            ) from error
        for name in large:
            module.get_parameter(name).unread = self[name]  # type: ignore[attr-defined]
        return module
