"""Any model that transformers has a class for. No code from the checkpoint is run, and matrices stay in its files."""

import contextlib
import inspect
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import soxr
import torch
import transformers
from torch import Tensor, nn

from convert.checkpoint import Checkpoint
from dumps.errors import DumpError, out_of_memory
from dumps.format import Array
from dumps.front_end import SAMPLE_RATE
from dumps.loaders.quiet import quietly
from dumps.reference.parameters import storage_of
from dumps.traced.features import Feature, features_of
from dumps.traced.subject import Subject
from dumps.traced.text_model import as_a_runtime_runs_it, last_token, sentence_modules, with_pooling
from dumps.traced.tokenizer import Tokenizer
from dumps.weights import Unread

AUDIO_ARGUMENTS, TOKENS, IMAGE = ("input_features", "input_values"), "input_ids", "pixel_values"
_DECODER_TOKENS = "decoder_input_ids"
_TOKENIZERS = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
_OWN_FILE = "If it needs code of its own, build it in a file of yours and pass --arch FILE.py:NAME."
_IMAGE_SIZE = 224


class Pretrained:
    def __init__(self, checkpoint: Checkpoint, embeds: bool = False) -> None:
        """With `embeds`, it is Qwen3-Embedding, whether or not it lists its modules."""
        self._checkpoint, self._label, self._embeds = checkpoint, checkpoint.label, embeds
        if (path := checkpoint.side_file("config.json")) is None:
            raise DumpError(f"{self._label} has no config.json.\nPass a folder that save_pretrained wrote.")
        self._folder = path.parent
        with self._loading("config", _OWN_FILE):
            self.config = transformers.AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
            named = (getattr(transformers, str(name), None) for name in self.config.architectures or ())
            classes = [each for each in named if getattr(each, "config_class", None) is type(self.config)]
            kinds = classes or transformers.MODEL_MAPPING[type(self.config)]
            self.kind: Any = kinds[0] if isinstance(kinds, tuple | list) else kinds
            self.takes = list(inspect.signature(self.kind.forward).parameters)[1:]
        self.main: str = self.kind.main_input_name
        self._absent = None if classes else next(iter(self.config.architectures or ()), None)
        if self._absent:
            checkpoint.note(
                f"transformers has no {self._absent}, so the reference is its {self.kind.__name__}"
            )

    @contextlib.contextmanager
    def _loading(self, what: str, fix: str) -> Iterator[None]:
        try:
            with quietly():
                yield
        except Exception as error:  # transformers refuses a folder in many ways
            if out_of_memory(error):
                raise
            said = " ".join(str(error).split()).rstrip(".")
            raise DumpError(
                f"transformers cannot use the {what} of {self._label}: {said:.400}.\n{fix}"
            ) from error

    # The model

    def subject(self, pools: bool = False) -> Subject:
        assert self._checkpoint.saved
        tensors = self._checkpoint.saved.tensors
        lazy = {name for name, each in tensors.items() if len(each.shape) > 1 and "float" in each.dtype}
        model, missing, unchanged = self._built(lazy)
        for fewer in (unchanged, ()):  # transformers joins or splits some tensors as it loads them
            if not any(not hasattr(each, "unread") and each.isnan().any() for each in _tensors(model)):
                break
            del model
            model, missing, _ = self._built(fewer)
        settings = {"use_cache": False} if "use_cache" in self.takes else {}
        library, prefix = f"transformers' {self.kind.__name__}", model.base_model_prefix
        if pools and self.pooling:
            with_pooling(model, self.pooling[0])
        call = as_a_runtime_runs_it(
            lambda run, given: run(**given, **settings), "logits_to_keep" in self.takes
        )
        return Subject(model, call, library, prefix, frozenset(missing))

    @cached_property
    def pooling(self) -> tuple[nn.ModuleList, bool] | None:
        """The modules that make it an embedder, and whether it normalises after them."""
        with self._loading(
            "modules.json", "Install the `sentence` extra, and keep each module's folder beside it."
        ):
            if listing := self._checkpoint.side_file("modules.json"):
                return sentence_modules(listing)
            return (last_token(self.config.hidden_size), True) if self._embeds else None

    @property
    def predicts_tokens(self) -> bool:
        return self.main == TOKENS and bool(self.kind.can_generate()) and not self.has_decoder

    @cached_property
    def long_features(self) -> list[Feature]:
        return list(features_of(self.config.get_text_config())) if self.main == TOKENS else []

    def _built(self, lazy: Collection[str]) -> tuple[Any, set[str], set[str]]:
        """The model with placeholders for `lazy`, the weights that it lacks, and the placeholders that it kept."""
        assert self._checkpoint.saved
        stored, state = self._checkpoint.saved.tensors, {}
        for name, each in stored.items():
            if name in lazy:  # one row of NaN, so that a transposition shows in the strides
                state[name] = torch.full(each.shape[-1:], torch.nan).expand(each.shape)
            else:
                state[name] = torch.from_numpy(
                    each.read().astype("float32" if "float" in each.dtype else each.dtype)
                )
        with self._loading("weights", "Check that the config and the weights belong together."):
            model, found = self.kind.from_pretrained(
                None,
                config=self.config,
                state_dict=dict(state),
                dtype=torch.float32,
                experts_implementation="eager",
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        for name, theirs, ours in sorted(found["mismatched_keys"])[:1]:
            raise DumpError(
                f"{self._label} holds {name} as {list(theirs)}, and its config calls for {list(ours)}.\n"
                "Check that the config and the weights belong together."
            )
        if self._absent and (lost := sorted(found["unexpected_keys"])):
            raise DumpError(
                f"transformers has no {self._absent}, and its {self.kind.__name__} has no place for {lost[0]} "
                f"of {self._label}, so that part would go unjudged.\n{_OWN_FILE}"
            )
        placeholders = {
            (storage_of(state[name]), state[name].shape, state[name].stride()): name for name in lazy
        }
        kept = set()
        for tensor in _tensors(model):
            if source := placeholders.get((storage_of(tensor), tensor.shape, tensor.stride())):
                tensor.unread = Unread(stored[source].shape, stored[source].read)  # type: ignore[attr-defined]
                kept.add(source)
        return model, found["missing_keys"], kept

    # Its arguments

    @property
    def has_tokenizer(self) -> bool:
        return any(any(self._folder.glob(pattern)) for pattern in _TOKENIZERS)

    @property
    def has_decoder(self) -> bool:
        return _DECODER_TOKENS in self.takes

    @property
    def vocabulary(self) -> int:
        return int(self.config.get_text_config(decoder=self.has_decoder).vocab_size)

    def tokens(self, text: str) -> Array:
        return np.array([self.tokenizer.ids(text)], np.int64)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        fix = "Pass the token ids with --input."
        if not self.has_tokenizer:
            raise DumpError(f"{self._label} has no tokenizer.\n{fix}")
        with self._loading("tokenizer", fix):
            own = transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        generation = self._checkpoint.side_json("generation_config.json") or {}
        return Tokenizer(own, [generation, self.config.get_text_config().to_dict()])

    def features(self, samples: Array) -> dict[str, Array]:
        with self._loading("feature extractor", "Pass the features with --input."):
            extractor = transformers.AutoFeatureExtractor.from_pretrained(
                self._folder, trust_remote_code=False
            )
            rate = extractor.sampling_rate
            samples = samples if rate == SAMPLE_RATE else soxr.resample(samples, SAMPLE_RATE, rate)
            made = extractor(samples, sampling_rate=rate, return_tensors="np")
        if len(samples) > (most := getattr(extractor, "n_samples", len(samples))):
            self._checkpoint.note(
                f"the model's processor takes the first {most / rate:g} s of a recording alone"
            )
        return {name: np.asarray(value) for name, value in made.items() if name in self.takes}

    def image_shape(self) -> tuple[int, ...]:
        config = getattr(self.config, "vision_config", getattr(self.config, "encoder", self.config))
        size = getattr(config, "image_size", _IMAGE_SIZE)
        return 1, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)

    def with_decoder_input(self, arguments: Mapping[str, Array], tokens: Array) -> dict[str, Array]:
        """The decoder reads `tokens` after its start token, as it does in training."""
        start = getattr(self.config, "decoder_start_token_id", None)
        if start is not None and tokens[0, 0] != start:
            tokens = np.concatenate([[[start]], tokens[:, :-1]], axis=1)
        return {_DECODER_TOKENS: tokens, **arguments}


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]
