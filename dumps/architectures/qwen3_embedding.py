"""The Qwen3-Embedding text encoder, from transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from dumps.errors import DumpError
from dumps.format import Array
from dumps.taps import Tap, TapTable
from dumps.upstream import Architecture, Site, TextInput, Upstream, present
from dumps.weights import Weights

if TYPE_CHECKING:
    from convert.checkpoint import Checkpoint

TAPS = TapTable(Tap("embed_out"), Tap("block_{n}_out"), Tap("hidden_states"))


def config_of(weights: Weights, stored: Mapping[str, Any]) -> Any:
    """What the stored config leaves out is read from the weights."""
    from transformers import Qwen3Config

    vocabulary, width = weights["embed_tokens.weight"].shape
    head = len(weights["layers.0.self_attn.q_norm.weight"])
    derived = {
        "hidden_size": width,
        "head_dim": head,
        "num_hidden_layers": weights.blocks("layers"),
        "num_attention_heads": len(weights["layers.0.self_attn.q_proj.weight"]) // head,
        "num_key_value_heads": len(weights["layers.0.self_attn.k_proj.weight"]) // head,
        "intermediate_size": len(weights["layers.0.mlp.up_proj.weight"]),
    }
    settings = derived | present(stored) | {"vocab_size": vocabulary}
    return Qwen3Config.from_dict(settings, attn_implementation="sdpa")


def load(checkpoint: Checkpoint) -> Upstream:
    from transformers import Qwen3Model

    weights = Weights(checkpoint, r"(?:model\.)*(?=embed_tokens|layers|norm)")
    config = config_of(weights, checkpoint.config)
    sites = {
        "embed_out": Site("output", "embed_tokens"),
        **{f"block_{n}_out": Site("output", f"layers.{n}") for n in range(config.num_hidden_layers)},
        "hidden_states": Site("output", "norm"),
    }
    return Upstream(
        "transformers",
        weights.fill(lambda: Qwen3Model(config)),
        lambda model, ids, options: model(input_ids=ids, use_cache=False).last_hidden_state,
        sites,
    )


def tokenize(checkpoint: Checkpoint, text: str) -> Array:
    """Ids from the checkpoint's tokenizer, which appends the token whose row is pooled."""
    from tokenizers import Tokenizer

    path = checkpoint.side_file("tokenizer.json")
    if path is None:
        raise DumpError(
            f"{checkpoint.label} has no tokenizer.json.\nPass the model that it was tuned from as --base."
        )
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise DumpError(f"{path} is not a tokenizer ({error}).\nDownload it again.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return np.array(tokenizer.encode(text).ids, np.int64)


def vocabulary(checkpoint: Checkpoint) -> int:
    return next(checkpoint.shape(name)[0] for name in checkpoint.names if "embed_tokens" in name)


# Kernels tile the sequence in powers of two.
ARCHITECTURE = Architecture(
    "qwen3-embedding", TAPS, load, TextInput((2, 8, 16, 32, 64, 128, 256, 512, 2047), tokenize, vocabulary)
)
