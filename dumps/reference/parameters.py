"""A model's weights in the type of one pass, read when they are needed and kept only briefly."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor, nn

from dumps.weights import unread

KEPT_BYTES = 256 << 20  # one block of a large model in both types, so that replaying it reads nothing again


class Recent(LRUCache[Hashable, Tensor]):
    """The weights that were used last."""

    def __init__(self) -> None:
        super().__init__(KEPT_BYTES, lambda tensor: min(tensor.nbytes, KEPT_BYTES))

    def kept(self, key: Hashable, read: Callable[[], Tensor]) -> Tensor:
        return self[key] if key in self else self.setdefault(key, read())


class Parameters(Mapping[str, Tensor]):
    """Parameters and buffers by name. Each tensor that it gives knows its `module`."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, recent: Recent) -> None:
        self.dtype, self._recent = dtype, recent
        own = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        self._own = {name: value for name, value in own.items() if value.is_floating_point()}
        self._names = {id(value): name for name, value in self._own.items()}
        self._small: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        own = self._own[name]

        def typed(value: Tensor) -> Tensor:
            value = value.to(self.dtype).detach()
            value.module = name.rpartition(".")[0]  # type: ignore[attr-defined]
            return value

        with torch._C.DisableTorchFunction():
            if source := unread(own):
                return self._recent.kept((name, self.dtype), lambda: typed(source.tensor()))
            if name not in self._small:
                self._small[name] = typed(own)
        return self._small[name]

    def __contains__(self, name: object) -> bool:
        return name in self._own

    def __iter__(self) -> Iterator[str]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._own[name].shape)

    def real(self, argument: Any) -> Any:
        """An argument of a torch call, with the model's own tensors replaced by those of this pass."""
        if type(argument) in (list, tuple):
            return type(argument)(map(self.real, argument))
        name = self._names.get(id(argument))
        return argument if name is None else self[name]

    def looked_up(self, ids: Tensor, table: Tensor) -> Tensor | None:
        """Rows of an embedding that is still in its file, without reading the rest."""
        if not (source := unread(table)):
            return None
        wanted, places = (each.numpy() for each in torch.unique(ids, return_inverse=True))
        rows = self._recent.kept((self._names[id(table)], wanted.tobytes()), lambda: source.tensor(wanted))
        return rows.to(self.dtype)[places]

    def rows(self, name: str, ids: Tensor) -> Tensor:
        found = self.looked_up(ids, self._own[name])
        return torch.embedding(self[name], ids) if found is None else found
