"""The Qwen3 language model, which Qwen3-ASR and Fun-ASR-Nano prompt with rows of their encoder's output."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from convert.checkpoint import Checkpoint
from dumps.architectures.qwen3_embedding import config_of
from dumps.decoders import base
from dumps.decoders.speech import AUDIO, DecodedText
from dumps.errors import DumpError
from dumps.weights import Weights


class Qwen3(base.Decoder):
    model: Any

    def __init__(self, checkpoint: Checkpoint, config: Mapping[str, Any] | None, folder: str = ".") -> None:
        """`folder` is where the tokenizer is, among the side files."""
        from transformers import Qwen2Tokenizer, Qwen3ForCausalLM

        prefix = r"(?:thinker\.|llm\.|model\.|language_model\.)*(?=embed_tokens\.|layers\.|norm\.)"
        weights, stored = Weights(checkpoint, prefix), dict(config or {})
        # Audio gives M-RoPE's three sections equal positions, which makes it plain RoPE.
        for key in ("rope_scaling", "rope_parameters"):
            stored["rope_theta"] = (stored.pop(key, None) or {}).get("rope_theta", stored.get("rope_theta"))
        settings = config_of(weights, stored | {"tie_word_embeddings": False, "model_type": None})
        for name in list(weights):
            weights[f"model.{name}"] = weights.pop(name)
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
        self.model = weights.fill(lambda: Qwen3ForCausalLM(settings)).eval()
        self.vocabulary, self.width = weights["lm_head.weight"].shape
        self.sites = base.sites("model.layers", settings.num_hidden_layers, "lm_head")

        files = (checkpoint.side_file(f"{place}/{name}") for place in (folder, ".") for name in _TOKENIZERS)
        if not (file := next(filter(None, files), None)):
            raise DumpError(
                f"{checkpoint.label} has no tokenizer.\nPass the model that it was tuned from as --base."
            )
        self.tokenizer = Qwen2Tokenizer.from_pretrained(file.parent)
        self._ends = [self.token(name) for name in ("<|im_end|>", "<|endoftext|>")]

    def token(self, name: str) -> int:
        if (found := self.tokenizer.get_added_vocab().get(name)) is None:
            raise DumpError(
                f"the tokenizer in {self.tokenizer.name_or_path} lacks {name}.\nAdd the model's tokenizer_config.json."
            )
        return int(found)

    def _embedded(self, ids: Tensor, encoded: Tensor) -> Tensor:
        rows: Tensor = self.model.model.embed_tokens(ids.clamp(min=0))
        audio = (ids == AUDIO).nonzero()[: len(encoded), 0]
        return rows.index_copy(0, audio, encoded[: len(audio)])[None]

    def scores(self, ids: Tensor, encoded: Tensor, rows: Sequence[int] | slice) -> Tensor:
        found = self.model.model(inputs_embeds=self._embedded(ids, encoded), use_cache=False)
        logits: Tensor = self.model.lm_head(found.last_hidden_state[:, rows])[0]
        return logits

    def generate(self, prompt: list[int], encoded: Tensor, most: int) -> tuple[list[int], DecodedText]:
        rows = self._embedded(torch.tensor(prompt), encoded)
        mask = torch.ones(1, len(prompt), dtype=torch.long)
        ids = base.greedily(self.model, most, self._ends, {}, inputs_embeds=rows, attention_mask=mask)
        return ids, DecodedText(
            self.tokenizer.decode(ids, skip_special_tokens=True).strip(), ids[-1] in self._ends
        )


_TOKENIZERS = ("tokenizer.json", "vocab.json")
