"""How far a file's token distributions are from upstream's, along upstream's own transcript."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from convert.formats import weight_types
from convert.formats.stored import StoredModel
from dumps.decoders import streamed
from dumps.format import Array
from dumps.spool import Spool
from dumps.weights import Unread
from parity.progress import counted
from parity.studies.quant import rounding
from parity.transcripts.upstream import UpstreamTexts

_KEPT_BYTES = 768 << 20  # of a file's decoder, between pieces
_ROWS = 32  # in float64 at a time


@dataclass(frozen=True)
class Divergence:
    kl: float  # in nats for each token
    unchanged: float  # the share of places with the same top token
    tokens: int


class UpstreamScores:
    """Upstream's decoder, forced along its own tokens. `names` gives the file's name for a checkpoint's tensor."""

    def __init__(self, upstream: UpstreamTexts, pieces: Sequence[Array], names: Mapping[str, str]) -> None:
        self._model, self._names, self._expected, self._heard = upstream.model, names, Spool(), []
        with torch.no_grad():
            for number, samples in enumerate(counted("transcribing with upstream", pieces)):
                encoded = self._model.encode(self._model.features(samples))
                self._heard.append(heard := upstream.heard(samples, encoded))
                self._expected[str(number)] = self._model.scores(encoded, heard.prompt, heard.tokens).numpy()
        upstream.forget()

    def tokens(self, number: str) -> int:
        return len(self._expected[number])

    def follow(self, file: StoredModel, outputs: Mapping[str, Array]) -> dict[str, Divergence]:
        """With the file's weights in the decoder, and its encoder's `outputs`, by the number of their piece."""
        decoding, product = self._model.decoding, streamed.keeping(_KEPT_BYTES)

        def in_file(x: Tensor, matrix: Unread) -> Tensor:
            name = self._names[matrix.name]
            x = rounding.activations(x, rounding.kind_for(file.tensors[name].type))
            return product(x, Unread(matrix.shape, functools.partial(file.values, name), (name,)))

        def rows(ids: Tensor, table: Unread) -> Tensor:
            name = self._names[table.name]
            values = weight_types.decode(file.rows(name)[ids.reshape(-1).numpy()], file.tensors[name].type)
            return torch.from_numpy(values).reshape(*ids.shape, -1)

        with torch.no_grad(), decoding.using(in_file, rows):
            return {
                number: self._follow(number, outputs[number]) for number in counted("decoding", list(outputs))
            }

    def _follow(self, number: str, encoded: Array) -> Divergence:
        heard = self._heard[int(number)]
        actual = self._model.scores(torch.tensor(encoded), heard.prompt, heard.tokens)
        return divergence(actual, torch.from_numpy(self._expected[number]))


def divergence(actual: Tensor, expected: Tensor) -> Divergence:
    total = 0.0
    for pair in zip(torch.split(actual, _ROWS), torch.split(expected, _ROWS), strict=True):
        ours, theirs = (each.double().log_softmax(-1) for each in pair)
        total += float(functional.kl_div(ours, theirs, reduction="sum", log_target=True))
    same = float((actual.argmax(-1) == expected.argmax(-1)).float().mean())
    return Divergence(
        max(total, 0) / len(expected) if math.isfinite(total) else math.inf, same, len(expected)
    )


def pooled(pieces: Sequence[Divergence]) -> Divergence:
    tokens = sum(each.tokens for each in pieces)
    return Divergence(
        sum(each.kl * each.tokens for each in pieces) / tokens,
        sum(each.unchanged * each.tokens for each in pieces) / tokens,
        tokens,
    )
