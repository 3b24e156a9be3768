"""Whisper's decoder, from transformers. An openai-whisper checkpoint's tensors are renamed to fill it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from convert.checkpoint import Checkpoint
from dumps.decoders import base
from dumps.decoders.speech import DecodedText, DecodeOptions
from dumps.decoders.whisper_tokens import tokens_of
from dumps.upstream import present
from dumps.weights import Weights

HEAD_SIZE = 64
_LATEST_START = 50  # of a window's first words, in steps of 20 ms
_FROM_OPENAI = {
    "^blocks": "layers",
    "^token_embedding": "embed_tokens",
    "^positional_embedding": "embed_positions.weight",
    r"^ln\.": "layer_norm.",
    r"\.attn": ".self_attn",
    r"\.cross_attn": ".encoder_attn",
    r"\.mlp_ln": ".final_layer_norm",
    r"_ln\.": "_layer_norm.",
    r"\.mlp\.0": ".fc1",
    r"\.mlp\.2": ".fc2",
    r"\.(?:(q)uery|(k)ey|(v)alue|(out))\.": r".\1\2\3\4_proj.",
}


def _weights(checkpoint: Checkpoint) -> Weights:
    weights = Weights(checkpoint, r"(?:model\.)*decoder\.")
    rules = _FROM_OPENAI if weights.blocks("blocks") else {}
    for name in list(weights):
        value = weights.pop(name)
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        weights[f"model.decoder.{name}"] = value
    weights["proj_out.weight"] = weights["model.decoder.embed_tokens.weight"]
    return weights


class _Encoder(torch.nn.Module):
    """Stands where transformers' loop over windows looks for the encoder, and calls the one that we have loaded."""

    main_input_name = "input_features"
    conv1, conv2 = SimpleNamespace(stride=[1]), SimpleNamespace(stride=[2])
    encode: Callable[[Tensor], Tensor]

    def forward(self, input_features: Tensor, **unused: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        return BaseModelOutput(self.encode(input_features[0].T)[None])


class Whisper(base.Decoder):
    model: Any
    takes = ("prompt",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import WhisperConfig, WhisperForConditionalGeneration

        weights, stack = _weights(checkpoint), "model.decoder.layers"
        self.vocabulary, self.width = weights["proj_out.weight"].shape
        self._tokens = tokens = tokens_of(checkpoint, self.vocabulary)
        self.languages = list(tokens.languages) or ["en"]
        settings = {
            "d_model": self.width,
            "decoder_layers": weights.blocks(stack),
            "decoder_attention_heads": present(checkpoint.config.get("dims")).get(
                "n_text_head", self.width // HEAD_SIZE
            ),
            "decoder_ffn_dim": len(weights[f"{stack}.0.fc1.weight"]),
            "max_target_positions": len(weights["model.decoder.embed_positions.weight"]),
            "activation_function": "gelu",
        }
        config = WhisperConfig(
            **settings | present(checkpoint.config, *settings),
            **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), tokens.end),
            decoder_start_token_id=tokens.start,
            vocab_size=self.vocabulary,
            encoder_layers=0,
            tie_word_embeddings=False,
            attn_implementation="sdpa",
        )

        def build() -> Any:
            model = WhisperForConditionalGeneration(config)
            model.model.encoder = _Encoder()
            return model

        self.model = weights.fill(build).eval()
        self.sites = base.sites(stack, config.decoder_layers, "proj_out")

    def settled(self, encoded: Tensor, asked: DecodeOptions) -> DecodeOptions:
        languages = self._tokens.languages
        if asked.language or not languages:
            return replace(asked, language=asked.language or "en")
        (logits,) = self.scores(torch.tensor([self._tokens.start]), encoded, [0])
        return replace(asked, language=list(languages)[int(logits[list(languages.values())].argmax())])

    def asked_by(self, prompt: Sequence[int]) -> DecodeOptions:
        named = (code for code, token in self._tokens.languages.items() if token in prompt)
        tokens = self._tokens
        context = (
            prompt[1 : prompt.index(tokens.start)]
            if tokens.start in prompt and prompt[0] == tokens.previous
            else ()
        )
        text = tokens.decode([each for each in context if each < tokens.end]) or None
        return DecodeOptions(next(named, "en"), text, timestamps=tokens.no_timestamps not in prompt)

    def prompt(self, frames: int, asked: DecodeOptions) -> list[int]:
        tokens, room = self._tokens, self.model.config.max_target_positions // 2 - 1
        context = (
            [tokens.previous, *tokens.encode(" " + asked.prompt.strip())[-room:]] if asked.prompt else []
        )
        task = [tokens.languages[asked.language or "en"], tokens.transcribe] if tokens.languages else []
        return [*context, tokens.start, *task, *([] if asked.timestamps else [tokens.no_timestamps])]

    def scores(self, ids: Tensor, encoded: Tensor, rows: Sequence[int] | slice) -> Tensor:
        found = self.model.model.decoder(ids[None], encoder_hidden_states=encoded[None], use_cache=False)
        logits: Tensor = self.model.proj_out(found.last_hidden_state[:, rows])[0]
        return logits

    def generate(self, prompt: list[int], encoded: Tensor, most: int) -> tuple[list[int], DecodedText]:
        from transformers.modeling_outputs import BaseModelOutput

        tokens = self._tokens
        settings = {
            "decoder_start_token_id": prompt[0],
            "suppress_tokens": tokens.suppressed or None,
            "begin_suppress_tokens": tokens.suppressed_at_first or None,
        }
        ids = base.greedily(
            self.model,
            min(most, self.model.config.max_target_positions - len(prompt)),
            [tokens.end],
            settings,
            decoder_input_ids=torch.tensor([prompt]),
            encoder_outputs=BaseModelOutput(encoded[None]),
        )[len(prompt) :]
        return ids, DecodedText(
            tokens.decode([each for each in ids if each < tokens.end]).strip(), tokens.end in ids
        )

    def window_by_window(
        self, features: Tensor, window: int, encode: Callable[[Tensor], Tensor], asked: DecodeOptions
    ) -> DecodedText:
        from transformers import GenerationConfig

        tokens, model = self._tokens, self.model
        asked = self.settled(encode(features[:window]), asked)
        model.model.encoder.encode, model.config.max_source_positions = encode, window // 2
        model.generation_config = GenerationConfig(
            max_length=model.config.max_target_positions,
            decoder_start_token_id=tokens.start,
            eos_token_id=tokens.end,
            pad_token_id=tokens.end,
            suppress_tokens=tokens.suppressed or None,
            begin_suppress_tokens=tokens.suppressed_at_first or None,
            no_timestamps_token_id=tokens.no_timestamps,
            prev_sot_token_id=tokens.previous,
            max_initial_timestamp_index=_LATEST_START,
        )
        told: dict[str, Any] = {}
        if tokens.languages:
            model.generation_config.lang_to_id = {f"<|{code}|>": id for code, id in tokens.languages.items()}
            model.generation_config.task_to_id = {"transcribe": tokens.transcribe}
            told = {"language": f"<|{asked.language}|>", "task": "transcribe"}
        if context := (prompt := self.prompt(window, asked))[: prompt.index(tokens.start)]:
            told["prompt_ids"] = torch.tensor(context)
        everything = torch.ones(1, len(features), dtype=torch.long)
        (ids,) = model.generate(
            features.T[None],
            attention_mask=everything,
            return_timestamps=True,
            condition_on_prev_tokens=True,
            **told,
        )
        text = tokens.decode([each for each in ids.tolist() if each < tokens.end])
        return DecodedText(text.strip(), language=asked.language)
