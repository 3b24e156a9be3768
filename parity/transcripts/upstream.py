"""What upstream says of each piece of audio. It is cached, and the model is loaded only if something is not."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dumps.decoders.speech import DecodedText, DecodeOptions
from dumps.format import Array
from dumps.front_end import SAMPLE_RATE
from parity import cache
from parity.errors import ParityError
from parity.inputs.clip import Clip
from parity.progress import waiting
from parity.subjects.reference import Reference
from parity.transcripts.pieces import cut, pieces_of, window_of

if TYPE_CHECKING:
    from dumps.decoders.recogniser import Recogniser

_AT_ONCE = 300 * SAMPLE_RATE  # for a model with no window, whose attention grows as the square of this


@dataclass(frozen=True)
class UpstreamDecoding:
    asked: DecodeOptions  # what a runtime must be asked, to be given the same prompt
    prompt: list[int]
    tokens: list[int]
    said: DecodedText


@dataclass(frozen=True)
class Piece:
    """What a runtime is given at once: a whole clip, or a part of one."""

    length: int  # samples
    asked: DecodeOptions
    said: DecodedText


def joined(said: Sequence[DecodedText]) -> DecodedText:
    if len(said) == 1:
        return said[0]
    ((language, _),) = Counter([each.language for each in said] or [None]).most_common(1)
    text = " ".join(each.text for each in said if each.text)
    return DecodedText(
        text, all(each.finished for each in said), sum(each.seconds for each in said), language
    )


def digest(samples: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(samples).data).hexdigest()


class UpstreamTexts:
    def __init__(self, reference: Reference, asked: DecodeOptions, store: cache.Cache) -> None:
        self.reference, self.asked, self._store = reference, asked, store

    @cached_property
    def model(self) -> Recogniser:
        with waiting("loading upstream's model"):
            from dumps.decoders.recogniser import Recogniser

            self.reference.require_usual_decoder()
            options = dict(self.reference.options)
            told = {"language": self.asked.language, "itn": self.asked.itn}
            options |= {name: value for name, value in told.items() if value and name in options}
            model = Recogniser(self.reference.architecture, self.reference.weights(), options)
        model.decoder.check(self.asked)
        return model

    def recalled(self, subject: object, compute: Callable[[], Any], also: str = "dumps") -> Any:
        """JSON that depends on upstream, on what it was asked on `subject` and on the package `also`."""
        key = cache.key(("convert", "dumps", also), self.reference.identity(), asdict(self.asked), subject)
        return json.loads(self._store.text(key, lambda: json.dumps(compute())))

    def heard(self, samples: Array, encoded: Any = None) -> UpstreamDecoding:
        """`encoded` is upstream's own output of the encoder, if that is at hand."""

        def compute() -> list[Any]:
            model = self.model
            output = model.encode(model.features(samples)) if encoded is None else encoded
            if not output.isfinite().all():
                raise ParityError(
                    "upstream itself computes NaN or Inf.\nCheck the checkpoint and the recording."
                )
            asked, prompt, tokens, said = model.transcribe(output, self.asked, len(samples))
            return [asdict(asked), prompt, tokens, asdict(said)]

        asked, prompt, tokens, said = self.recalled(["text", digest(samples)], compute)
        return UpstreamDecoding(DecodeOptions(**asked), prompt, tokens, DecodedText(**said))

    def pieces(self, clip: Clip) -> list[Piece]:
        heard = ((len(samples), self.heard(samples)) for samples in pieces_of(clip, self.reference))
        return [Piece(length, each.asked, each.said) for length, each in heard]

    def whole(self, clip: Clip) -> Piece:
        """By upstream's own way with long audio. A runtime is asked only what the user has asked."""
        samples = clip.source
        if self.reference.architecture.input.window and len(samples) > window_of(clip, self.reference):
            said = self.recalled(
                ["long", digest(samples)], lambda: asdict(self.model.window_by_window(samples, self.asked))
            )
            return Piece(len(samples), replace(self.asked, timestamps=True), DecodedText(**said))
        return Piece(
            len(samples), self.asked, joined([self.heard(each).said for each in cut(samples, _AT_ONCE)])
        )

    def forget(self) -> None:
        """Give back the memory that generating took."""
        if "model" in vars(self):
            self.model.forget()
