"""Upstream in float32 on the pieces that a calibration hears, with any weights in its linear layers."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dumps.decoders.streamed import Product, Rows, Streamed
from dumps.format import Array
from dumps.spool import Spool
from parity.progress import counted
from parity.studies.quant.divergence import Divergence, divergence
from parity.subjects.reference import Reference
from parity.transcripts.upstream import UpstreamTexts


@dataclass(frozen=True)
class Stage:
    """A part of the model that can be run alone on a piece, by its number."""

    name: str
    layers: Streamed
    run: Callable[[int], Tensor]


class Listener:
    measure: str
    stages: Sequence[Stage]

    def loss(self, number: int, product: Product, rows: Rows) -> tuple[float, float]:
        """A sum, and what it is to be divided by."""
        raise NotImplementedError

    @contextlib.contextmanager
    def using(self, product: Product, rows: Rows | None = None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for stage in self.stages:
                stack.enter_context(stage.layers.using(product, rows))
            yield


class Speech(Listener):
    """The decoder follows upstream's own transcript."""

    measure = "KL"

    @torch.no_grad()
    def __init__(self, upstream: UpstreamTexts, pieces: Sequence[Array]) -> None:
        self._model, self._pieces, self._heard = upstream.model, pieces, []
        self._encoded, self._expected = Spool(), Spool()
        for number in counted("transcribing with upstream", range(len(pieces))):
            self._encoded[str(number)] = (encoded := self._encode(number)).numpy()
            self._heard.append(upstream.heard(pieces[number], encoded))
        upstream.forget()
        self.stages = (
            Stage("encoder", self._model.encoding, self._encode),
            Stage("decoder", self._model.decoding, self._scores),
        )

    def _encode(self, number: int) -> Tensor:
        return self._model.encode(self._model.features(self._pieces[number]))

    def _scores(self, number: int, encoded: Tensor | None = None) -> Tensor:
        heard, encoded = (
            self._heard[number],
            torch.tensor(self._encoded[str(number)]) if encoded is None else encoded,
        )
        return self._model.scores(encoded, heard.prompt, heard.tokens)

    def _upstreams(self, number: int) -> Tensor:
        if str(number) not in self._expected:
            self._expected[str(number)] = self._scores(number).numpy()
        return torch.from_numpy(self._expected[str(number)])

    def tokens(self, number: int) -> int:
        return len(self._upstreams(number))

    @torch.no_grad()
    def follow(self, number: int, product: Product, rows: Rows, encoded: Array | None = None) -> Divergence:
        """With other weights in the decoder, and in the encoder too unless its output is given."""
        with self.using(product, rows):
            actual = self._scores(number, self._encode(number) if encoded is None else torch.tensor(encoded))
        return divergence(actual, self._upstreams(number))

    def loss(self, number: int, product: Product, rows: Rows) -> tuple[float, float]:
        found = self.follow(number, product, rows)
        return found.kl * found.tokens, found.tokens


class Text(Listener):
    measure = "the output's squared error"

    def __init__(self, reference: Reference, pieces: Sequence[Array]) -> None:
        upstream = reference.architecture.load(reference.weights())

        def run(number: int) -> Tensor:
            output: Tensor = upstream.forward(
                upstream.model, torch.tensor(pieces[number])[None], reference.options
            )
            return output

        self.stages = [Stage("encoder", Streamed(upstream.model), run)]

    def loss(self, number: int, product: Product, rows: Rows) -> tuple[float, float]:
        expected = self.stages[0].run(number)
        with self.using(product, rows):
            error = float((self.stages[0].run(number) - expected).square().sum())
        return error if math.isfinite(error) else math.inf, float(expected.square().sum())
