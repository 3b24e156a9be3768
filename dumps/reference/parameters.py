"""A model's weights in the type of one pass, read when they are needed and kept only briefly."""

from collections.abc import Callable, Hashable, Iterator, Mapping

import torch
from cachetools import LRUCache
from torch import Tensor

from dumps.weights import unread

KEPT_BYTES = 256 << 20  # one block of a large model in both types, so that replaying it reads nothing again


class Recent(LRUCache[Hashable, Tensor]):
    """The weights that were used last."""

    def __init__(self) -> None:
        super().__init__(KEPT_BYTES, lambda tensor: min(tensor.nbytes, KEPT_BYTES))

    def kept(self, key: Hashable, read: Callable[[], Tensor]) -> Tensor:
        return self[key] if key in self else self.setdefault(key, read())


class Parameters(Mapping[str, Tensor]):
    """A module's tensors by name. They are copies, so that a module that writes to them keeps its own."""

    def __init__(self, own: Mapping[str, Tensor], dtype: torch.dtype, recent: Recent) -> None:
        self.dtype, self._recent, self._own = dtype, recent, own
        self._names = {id(value): name for name, value in reversed(list(own.items()))}
        self._written: dict[str, Tensor] = {}
        self._lent: dict[int, str] = {}

    def __getitem__(self, name: str) -> Tensor:
        own = self._own[name]
        name = self._names[id(own)]

        def read() -> Tensor:
            if source := unread(own):
                return source.tensor().to(self.dtype)
            return own.detach().to(self.type_for(own.dtype), copy=True)

        with torch._C.DisableTorchFunction():
            value = (
                self._written[name] if name in self._written else self._recent.kept((name, self.dtype), read)
            )
            self._lent[storage_of(value)] = name
        return value

    def __contains__(self, name: object) -> bool:
        return name in self._own

    def __iter__(self) -> Iterator[str]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._own[name].shape)

    def name_of(self, tensor: Tensor) -> str | None:
        return self._names.get(id(tensor))

    def type_for(self, dtype: torch.dtype) -> torch.dtype:
        return (
            self.dtype if dtype.is_floating_point else self.dtype.to_complex() if dtype.is_complex else dtype
        )

    def rows(self, name: str, ids: Tensor) -> Tensor:
        """Of an embedding. If it is still in its file, the rest is not read."""
        if not (source := unread(self._own[name])):
            return torch.embedding(self[name], ids)
        wanted, places = (each.numpy() for each in torch.unique(ids, return_inverse=True))
        return self._recent.kept((name, wanted.tobytes()), lambda: source.tensor(wanted)).to(self.dtype)[
            places
        ]

    def will_write(self, tensor: Tensor) -> None:
        """If it is part of a copy, that copy serves the rest of this pass and no other."""
        if (name := self._lent.get(storage_of(tensor))) and name not in self._written:
            self._written[name] = self[name]
            self._recent.pop((name, self.dtype), None)


def storage_of(tensor: Tensor) -> int:
    has_one = tensor.layout is torch.strided and torch._C._has_storage(tensor)  # not under vmap
    return int(tensor.untyped_storage()._cdata) if has_one else id(tensor)
