"""Upstream's modules in float32, with each matrix read from its file for as long as it is used."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from dumps.weights import Unread, unread

# A linear layer's result without its bias, from its input and its matrix.
Product = Callable[[Tensor, Unread], Tensor]
Rows = Callable[[Tensor, Unread], Tensor]  # of the token embedding, by their ids


def plain(x: Tensor, matrix: Unread) -> Tensor:
    return functional.linear(x, matrix.tensor())


def keeping(room: int) -> Product:
    """For generating, which uses every matrix for every token: the first `room` bytes are read only once."""
    kept: dict[str, Tensor] = {}

    def product(x: Tensor, matrix: Unread) -> Tensor:
        nonlocal room
        weight = kept[matrix.name] if matrix.name in kept else matrix.tensor()
        if matrix.name not in kept and weight.nbytes <= room:
            kept[matrix.name], room = weight, room - weight.nbytes
        return functional.linear(x, weight)

    return product


class Streamed:
    """Makes a filled model runnable, by changing it."""

    def __init__(self, model: nn.Module) -> None:
        self._product: Product = plain
        self._rows: Rows = looked_up
        for path, module in model.named_modules():
            for name, parameter in module.named_parameters(recurse=False):
                if not (source := unread(parameter)):
                    continue
                if isinstance(module, nn.Linear):
                    module.forward = partial(self._linear, source, module.bias)  # type: ignore[method-assign]
                elif path.endswith("embed_tokens"):
                    module.forward = partial(self._embedding, source)
                else:
                    setattr(module, name, nn.Parameter(source.tensor()))
        model.eval().requires_grad_(False)

    @contextlib.contextmanager
    def using(self, product: Product, rows: Rows | None = None) -> Iterator[None]:
        """To compute with other weights, or to watch them."""
        before = self._product, self._rows
        self._product, self._rows = product, rows or looked_up
        try:
            yield
        finally:
            self._product, self._rows = before

    def _linear(self, matrix: Unread, bias: Tensor | None, x: Tensor) -> Tensor:
        result = self._product(x, matrix)
        return result if bias is None else result + bias

    def _embedding(self, table: Unread, ids: Tensor) -> Tensor:
        return self._rows(ids, table)


def looked_up(ids: Tensor, table: Unread) -> Tensor:
    return table.tensor(ids.numpy())
