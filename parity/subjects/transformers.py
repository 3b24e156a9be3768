"""Any model of transformers as a reference, and the inputs that reach all that it does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from convert import seeded
from convert.checkpoint import Checkpoint, lora
from convert.checkpoint.packed import refuse_packed
from convert.formats.gguf_reader import GgufFile
from convert.formats.llama_model import LlamaModel
from convert.formats.stored import Verification
from convert.sources import open_from, read_source
from dumps.format import Array
from dumps.traced import arrays
from dumps.traced.features import WINDOW
from dumps.traced.tokenizer import Tokenizer
from parity.errors import ParityError
from parity.inputs import audio, signals
from parity.inputs.kinds import Texts
from parity.progress import waiting
from parity.subjects import llama_file
from parity.subjects.traced_base import TracedReference
from parity.tokens.stored import special_faults, template_faults, vocabulary_faults

if TYPE_CHECKING:
    from dumps.traced.pretrained import Pretrained
    from dumps.traced.subject import Subject
    from parity.subjects.file import ModelFile


_DEFAULT_TOKENS = 32
# The default input goes so far beyond each feature, if that takes no more than so many tokens.
_BEYOND, _MOST_TOKENS, _FOR_SCALING = 8, 1100, 256


@dataclass(frozen=True)
class Asked:
    """What the engine makes of the reference's input."""

    positions: bool = True  # it can be given some
    may_pool: bool = False  # it is a ggml program, which may go on through an embedder's pooling
    pools: bool = False  # it must, if the model is one


@dataclass(eq=False, kw_only=True)
class TransformersReference(TracedReference):
    asked: Asked = Asked()

    @cached_property
    def checkpoint(self) -> Checkpoint:
        file = self.recorded_by
        if not (source := self.source or (file and file.format.origin(file.path).source)):
            assert file
            raise ParityError(
                f"{file.label} does not say which checkpoint it holds.\nName that with --model."
            )
        if file and source in seeded.SIZES:
            checkpoint = open_from(self.folder, "qwen3-embedding", source)
        else:
            checkpoint = read_source(self.folder, source)
        refuse_packed(checkpoint)
        if lora.is_adapter(checkpoint):
            raise ParityError(
                f"{checkpoint.label} is an adapter, which --arch transformers does not merge.\n"
                "Save the merged model, or load it in a file of yours and pass --arch FILE.py:NAME."
            )
        return checkpoint

    @cached_property
    def model(self) -> Pretrained:
        checkpoint = self.checkpoint
        from dumps.traced.pretrained import Pretrained

        return Pretrained(
            checkpoint, bool(self.recorded_by and not LlamaModel().recognises(self.recorded_by.path))
        )

    def subject(self) -> Subject:
        return self.model.subject(self.asked.may_pool)

    @property
    def ids_argument(self) -> str | None:
        return "input_ids" if self.model.main == "input_ids" and not self.model.has_decoder else None

    @property
    def predicts_tokens(self) -> bool:
        return self.model.predicts_tokens

    @property
    def pools(self) -> bool:
        return self.asked.may_pool and self.model.pooling is not None

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.model.tokenizer if self.model.has_tokenizer else None

    def verify(self, file: ModelFile) -> Verification:
        if file not in self._verified:
            with waiting("checking the model file against the checkpoint"):
                self._verified[file] = self._verification(GgufFile(file.path))
        return self._verified[file]

    def _verification(self, file: GgufFile) -> Verification:
        from dumps.reference.dispatched import stored_values
        from dumps.traced.text_model import weights_in_use

        model, hooked = self.model, self.hooked()
        pooling = model.pooling and getattr(model.pooling[0][0], "pooling_mode", None)
        window = next((each.beyond for each in model.long_features if each.name == WINDOW), None)
        problems = list(
            llama_file.setting_faults(file.metadata, model.config.get_text_config(), window, pooling)
        )
        bounds = llama_file.bound_weights(
            file, self.binder(hooked, lambda: self.inputs.signal("tokens:2").source)
        )
        needed = {
            name: partial(stored_values, each)
            for name, each in weights_in_use(hooked.upstream.model, bool(model.pooling)).items()
        }
        problems += llama_file.weight_faults(file, bounds, needed)
        for check in (vocabulary_faults, special_faults, template_faults) if model.has_tokenizer else ():
            problems += check(file.metadata, model.tokenizer)
        types = {name: each.type for name, each in file.tensors.items()}
        reordered = llama_file.reordered(
            file, bounds, {name: each.numel() for name, each in hooked.tensors.items()}
        )
        return Verification(len(types), problems, types, False, self.checkpoint, reordered=tuple(reordered))

    def unreached(self, sources: Iterable[Array]) -> dict[str, str]:
        given = [each for each in map(arrays.unpacked, sources) if "input_ids" in each]
        length = max((each["input_ids"].shape[-1] for each in given), default=0)
        last = max(
            (int(each["position_ids"].max()) + 1 for each in given if "position_ids" in each), default=0
        )
        return {
            each.name: f"no input reaches {each.what}, so an engine without it would pass. "
            f"Pass --signal tokens:{each.beyond + _BEYOND} or a text that long, or else --leave-out {each.name}."
            for each in self.model.long_features
            if given and not each.always and max(length, last * each.by_position) <= each.beyond
        }

    def sweep(self) -> list[tuple[str, int]]:
        from dumps.traced.pretrained import AUDIO_ARGUMENTS

        if self.model.main in AUDIO_ARGUMENTS:
            lengths = [("speech", length) for length in (8_000, 15_999, 16_000, 16_001, 37_000)]
            return lengths + [(kind, 37_000) for kind in signals.AUDIO if kind != "speech"]
        self._refuse([] if "input_ids" in self.model.takes else ["text or audio, so no sweep"])
        edges = (each.beyond + step for each in self.model.long_features for step in (-1, 0, 1, 2))
        most = min(_MOST_TOKENS, self._longest)
        return [("tokens", length) for length in sorted({*self.lengths(), *edges}) if 0 < length <= most]

    @property
    def _longest(self) -> int:
        """A table of positions ends somewhere."""
        config = self.model.config.get_text_config()
        rotates = getattr(config, "rope_parameters", None)
        return _MOST_TOKENS if rotates else getattr(config, "max_position_embeddings", _MOST_TOKENS)

    def _reach(self) -> tuple[int, int]:
        """How many tokens the default input needs, and the position that its last must pass."""
        features = self.model.long_features
        cheap = [
            each
            for each in features
            if each.beyond + _BEYOND
            <= (_FOR_SCALING if each.by_position and self.asked.positions else _MOST_TOKENS)
        ]
        lengths = [each.beyond + _BEYOND for each in cheap] + [
            _FOR_SCALING for each in features if each.always and each not in cheap
        ]
        late = [
            each.beyond + _BEYOND
            for each in features
            if each.by_position and not each.always and each not in cheap
        ]
        return max(lengths, default=0), max(late, default=0) * (
            self.asked.positions and "position_ids" in self.model.takes
        )

    def arguments(
        self,
        given: Mapping[str, Array] | None = None,
        samples: Array | None = None,
        text: str | None = None,
        tokens: int | None = None,
        **others: Any,
    ) -> Mapping[str, Array]:
        model = self.model
        from dumps.traced.pretrained import AUDIO_ARGUMENTS, IMAGE, TOKENS

        hears, reads = set(AUDIO_ARGUMENTS) & set(model.takes), TOKENS in model.takes
        if given:
            self._refuse([name for name in given if name not in model.takes])
        self._refuse([] if samples is None or hears else ["audio"])
        self._refuse([] if (text, tokens) == (None, None) or reads or model.has_decoder else ["text"])
        least, last = (
            self._reach() if all(each is None for each in (given, samples, text, tokens)) else (0, 0)
        )
        if text is None and tokens is None and model.has_tokenizer:
            words = Texts.bundled().split()
            while len(model.tokenizer.ids(" ".join(words))) < least:
                words += words[len(words) % 7 :][:9]
            text = " ".join(words)

        def ids() -> Array:
            made_up = f"tokens:{tokens or max(_DEFAULT_TOKENS, least)}"
            return (
                signals.make(made_up, lambda: model.vocabulary)[None] if text is None else model.tokens(text)
            )

        found = dict(given or {})
        if not given:
            if samples is not None or model.main in AUDIO_ARGUMENTS:
                samples = audio.decode(audio.SPEECH) if samples is None else samples
                found |= model.features(samples) | {arrays.AUDIO: samples}
            if model.main == IMAGE or (IMAGE in model.takes and hasattr(model.kind, "get_text_features")):
                found[IMAGE] = signals.picture(model.image_shape())
            if reads:
                found[TOKENS] = ids()
                found |= {arrays.TEXT: np.frombuffer(text.encode(), np.uint8)} if text else {}
                if (start := last - found[TOKENS].shape[-1]) > 0:
                    found["position_ids"] = np.arange(start, last)[None]
                found |= {arrays.POOLED: np.ones(1, np.int64)} if self.asked.pools and model.pooling else {}
        if not found:
            raise ParityError(
                f"no {model.main} can be made up for {self.source}.\nPass it with --input FILE.npz."
            )
        if model.has_decoder and not any(name.startswith("decoder_input") for name in found):
            found = model.with_decoder_input(found, found[TOKENS] if TOKENS in found else ids())
        return found

    def _refuse(self, untaken: list[str]) -> None:
        if untaken:
            takes = ", ".join(name for name in self.model.takes if name != "kwargs")
            raise ParityError(
                f"{self.source} takes no {untaken[0]}.\nIts arguments, for --input FILE.npz, are {takes}."
            )
