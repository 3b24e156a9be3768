"""What each matrix would cost in each type, from one backward pass for all of them.

Small changes d of the weights cost half of d'Fd in KL, where F is the Fisher information. A random probe of the output
has a gradient g whose covariance is that very matrix. Rounding errors are close to independent, so a matrix costs the sum
of g² d² over its values. Likewise its rounded activations.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dumps.decoders import streamed
from dumps.format import Array
from dumps.weights import Unread
from parity.progress import counted
from parity.studies.quant import rounding
from parity.transcripts.upstream import UpstreamTexts

# A checkpoint's name -> type -> the cost of its rounded weights, and that of its rounded activations.
Costs = dict[str, dict[str, tuple[float, float]]]

_SAMPLE_ROWS = 96
_CHUNK_VALUES = 1 << 23


@dataclass
class _Use:
    """The squared gradient of one use of a matrix, kept as its sums along each axis."""

    matrix: Unread
    rows: Tensor
    columns: Tensor
    activations: Counter[str] = field(default_factory=Counter)

    def costs(self, types: Sequence[str]) -> dict[str, tuple[float, float]]:
        """Rows are sampled as often as they matter."""
        running = self.rows.cumsum(0).numpy()
        places = np.searchsorted(running, (np.arange(_SAMPLE_ROWS) + 0.5) / _SAMPLE_ROWS * running[-1])
        sample = self.matrix.tensor(places.clip(max=len(running) - 1)).numpy()
        return {
            name: (
                float(np.square(rounding.stored(sample, name) - sample).mean(axis=0) @ self.columns.numpy()),
                float(self.activations[rounding.kind_for(name)]),
            )
            for name in types
        }


class _Product(torch.autograd.Function):
    """A linear layer that holds neither its matrix nor that matrix's gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, use: _Use) -> Tensor:
        context.save_for_backward(x)
        context.use = use
        return streamed.plain(x, use.matrix)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (given,), use = context.saved_tensors, context.use
        x, after = given.reshape(-1, given.shape[-1]), gradients[0].reshape(-1, len(use.matrix))
        before, values, step = torch.zeros_like(x), use.matrix.read(), max(1, _CHUNK_VALUES // x.shape[1])
        for part in (slice(start, start + step) for start in range(0, len(values), step)):
            before.addmm_(after[:, part], torch.from_numpy(values[part].astype(np.float32)))
            squared = (after[:, part].T @ x).square_()
            use.rows[part] += squared.sum(1)
            use.columns += squared.sum(0)
        for kind in rounding.KINDS:
            use.activations[kind] += float(((rounding.activations(x, kind) - x) * before).square_().sum())
        return before.reshape(given.shape), None


class _Gradients:
    def __init__(self) -> None:
        self.uses: dict[tuple[str, str], _Use] = {}

    def _use(self, matrix: Unread, way: str) -> _Use:
        if (matrix.name, way) not in self.uses:
            self.uses[matrix.name, way] = _Use(
                matrix, torch.zeros(len(matrix)).double(), torch.zeros(matrix.shape[1]).double()
            )
        return self.uses[matrix.name, way]

    def product(self, x: Tensor, matrix: Unread) -> Tensor:
        result: Tensor = _Product.apply(x, self._use(matrix, "product"))  # type: ignore[no-untyped-call]
        return result

    def rows(self, ids: Tensor, table: Unread) -> Tensor:
        found, use = streamed.looked_up(ids, table).requires_grad_(), self._use(table, "rows")

        def note(gradient: Tensor) -> None:
            squared = gradient.reshape(-1, gradient.shape[-1]).double().square()
            use.rows.index_add_(0, ids.reshape(-1), squared.sum(1))
            use.columns += squared.sum(0)

        found.register_hook(note)  # type: ignore[no-untyped-call]
        return found


@contextlib.contextmanager
def _block_by_block(*models: nn.Module) -> Iterator[None]:
    """Only each block's input is kept, and the block is run again on the way back."""
    modules = (each for model in models for each in model.modules())
    stacks = (each for each in modules if isinstance(each, nn.ModuleList | nn.Sequential))
    blocks = [block for stack in stacks for block in stack if any(block.children())]
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    torch.set_flush_denormal(True)  # the squares of small gradients would be slow
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        for block in blocks:
            del block.forward


def costs(upstream: UpstreamTexts, pieces: Sequence[Array], types: Callable[[str], Sequence[str]]) -> Costs:
    """In KL for each token. `types` are those that a matrix may have."""
    model, gradients, scale = upstream.model, _Gradients(), 0.0
    heard, random = list(map(upstream.heard, pieces)), torch.Generator().manual_seed(0)
    with (
        _block_by_block(model.encoder.model, model.decoder.model),
        model.encoding.using(gradients.product, gradients.rows),
        model.decoding.using(gradients.product, gradients.rows),
    ):
        for number in counted("ranking tensors", range(len(pieces))):
            output = model.encode(model.features(pieces[number]).requires_grad_())
            output = model.scores(output, heard[number].prompt, heard[number].tokens)
            chances = output.detach().softmax(-1)
            probe = (torch.randint(0, 2, output.shape, generator=random) * 2.0 - 1) * chances.sqrt()
            probe -= chances * probe.sum(-1, keepdim=True)
            scale += 2 * len(output)
            output.backward(probe)  # type: ignore[no-untyped-call]
    found: Mapping[str, dict[str, Array]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    for (name, _), use in gradients.uses.items():
        for weight_type, parts in use.costs(types(name)).items():
            found[name][weight_type] += np.divide(parts, scale)
    return {
        name: {type: (float(a), float(b)) for type, (a, b) in each.items()} for name, each in found.items()
    }
