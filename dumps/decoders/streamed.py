"""Upstream's modules in float32, with each matrix read from its file for as long as it is used."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from dumps.weights import Unread, unread

# A linear layer's result without its bias, from its input and its matrix.
Product = Callable[[Tensor, Unread], Tensor]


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
    """It changes `model`. `product` and `rows` may then be set, to compute with other weights or to watch them."""

    def __init__(self, model: nn.Module) -> None:
        self.product: Product = plain
        self.rows: Callable[[Tensor, Unread], Tensor] = looked_up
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

    def _linear(self, matrix: Unread, bias: Tensor | None, x: Tensor) -> Tensor:
        result = self.product(x, matrix)
        return result if bias is None else result + bias

    def _embedding(self, table: Unread, ids: Tensor) -> Tensor:
        return self.rows(ids, table)


def looked_up(ids: Tensor, table: Unread) -> Tensor:
    return table.tensor(ids.numpy())
