"""What upstream says of each piece of audio. It is cached, and the model is loaded only if something is not."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dumps.decoders.speech import DecodedText, DecodeOptions
from dumps.format import Array
from parity import cache
from parity.errors import ParityError
from parity.inputs.clip import Clip
from parity.progress import waiting
from parity.studies.transcripts.pieces import pieces_of
from parity.subjects.reference import Reference

if TYPE_CHECKING:
    from dumps.decoders.recogniser import Recogniser


@dataclass(frozen=True)
class UpstreamDecoding:
    asked: DecodeOptions  # what a runtime must be asked, to be given the same prompt
    prompt: list[int]
    tokens: list[int]
    said: DecodedText


@dataclass(frozen=True)
class Piece:
    """Of a clip."""

    length: int  # samples
    asked: DecodeOptions
    said: DecodedText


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
            asked, prompt, tokens, said = model.transcribe(output, self.asked)
            return [asdict(asked), prompt, tokens, asdict(said)]

        asked, prompt, tokens, said = self.recalled(["text", digest(samples)], compute)
        return UpstreamDecoding(DecodeOptions(**asked), prompt, tokens, DecodedText(**said))

    def pieces(self, clip: Clip) -> list[Piece]:
        heard = ((len(samples), self.heard(samples)) for samples in pieces_of(clip, self.reference))
        return [Piece(length, each.asked, each.said) for length, each in heard]

    @cached_property
    def spellings(self) -> dict[str, str]:
        """For the normaliser: British to American, where the checkpoint has Whisper's list."""
        return self.reference.checkpoint.side_json("normalizer.json") or {}

    def forget(self) -> None:
        """Give back the memory that generating took."""
        if "model" in vars(self):
            self.model.forget()
