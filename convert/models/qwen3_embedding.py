"""Qwen3-Embedding, in llama.cpp's layout."""

import contextlib
from pathlib import Path

from convert.checkpoint.settings import Settings
from convert.errors import ConvertError
from convert.models import bpe, pooling, qwen3, random_weights
from convert.spec import Converter, Naming, Plan, Value

TRANSFORMERS = Naming("transformers", "", ("embed_tokens", "layers.0.self_attn.q_norm"))
EMBEDDING = "embed_tokens.weight"
BLOCK = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
KEYS = {
    "block_count": "n_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "n_heads",
    "attention.head_count_kv": "n_kv_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
CLASSES = ("Qwen3Model", "Qwen3ForCausalLM")


def model(plan: Plan) -> None:
    config = Settings.of(plan.checkpoint)
    config.expect(model_type="qwen3")
    if (classes := config.values.get("architectures")) and classes not in ([name] for name in CLASSES):
        raise config.refuse(
            "architectures", f"{classes!s:.80} is not {' or '.join(CLASSES)}. Pass a plain Qwen3 embedder."
        )
    sizes = qwen3.stack(plan, config, "", "blk", BLOCK)
    plan.drop(r"lm_head\.")
    plan.put("qwen3", **{key: sizes[size] for key, size in KEYS.items()})
    # llama.cpp reads many more keys for any model. These values leave it as it is without them.
    neutral: dict[str, Value] = {"attention.causal": True, "rope.dimension_count": sizes["head_dim"]}
    neutral |= {"rope.scaling.type": "none", "rope.scaling.factor": 1.0, "rope.scaling.attn_factor": 1.0}
    neutral |= {"vocab_size": sizes["vocab_size"], "expert_count": 0, "expert_used_count": 0}
    plan.implied |= {f"qwen3.{key}": value for key, value in neutral.items()}
    plan.closed = ("qwen3.",)
    with contextlib.suppress(ConvertError):  # ONNX holds no pooling, so only the whole plan refuses one
        plan.put("qwen3", pooling_type=pooling.pooling_type(plan.checkpoint))


def tokenizer(plan: Plan) -> None:
    pooling.pooling_type(plan.checkpoint)
    vocabulary = qwen3.vocabulary(plan, EMBEDDING)
    if vocabulary.prepended or len(vocabulary.appended or ()) > 1:
        raise ConvertError(
            f"{vocabulary.origin} has a post_processor that puts {[*vocabulary.prepended, *(vocabulary.appended or ())]!a:.100} "
            "around each text, and only one token at the end can be converted. Write ONNX, and keep this tokenizer."
        )
    types = [bpe.NORMAL] * plan.checkpoint.shape(EMBEDDING)[0]
    for index, special in vocabulary.added.items():
        types[index] = (
            bpe.CONTROL if special or vocabulary.tokens[index].startswith("<|") else bpe.USER_DEFINED
        )
    # The pooled token is the one that tokenizer.json appends, not tokenizer_config.json's eos_token.
    appended = [qwen3.END_OF_TEXT] if vocabulary.appended is None else vocabulary.appended
    padding = vocabulary.id(qwen3.END_OF_TEXT)
    end = vocabulary.id(appended[-1]) if appended else padding
    plan.put(
        "tokenizer.ggml", token_type=types, bos_token_id=padding, eos_token_id=end, padding_token_id=padding
    )
    plan.put("tokenizer.ggml", add_eos_token=bool(appended), add_bos_token=False)
    plan.implied |= qwen3.chat_template(plan, vocabulary)
    unused = ("add_sep_token", "add_space_prefix", "remove_extra_whitespaces")
    plan.implied |= {f"tokenizer.ggml.{key}": False for key in unused}


def seed(folder: Path, full: bool) -> None:
    ids = qwen3.seed_tokenizer(folder, append=[qwen3.END_OF_TEXT])
    keys = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    keys += ["num_key_value_heads", "head_dim", "vocab_size"]
    sizes = (1024, 3072, 28, 16, 8, 128, 151669) if full else (128, 384, 4, 4, 2, 64, len(ids))
    config = qwen3.seed_config(**dict(zip(keys, sizes, strict=True)))
    # The stream starts small, so that epsilon shows, and jumps halfway to values whose squares pass f16's range.
    middle = config["num_hidden_layers"] // 2
    gains = {"embed_tokens": 0.05 * config["hidden_size"] ** 0.5, **qwen3.GAINS}
    for index in range(config["num_hidden_layers"]):
        gains[rf"layers\.{index}\..*(o|down)_proj"] = (
            0.03 if index < middle else 60.0 if index == middle else 30.0
        )
    tensors = random_weights.weights(
        qwen3.seed_shapes(config, ""), gains, rf"layers\.{middle}\.mlp\.down", "bfloat16"
    )
    random_weights.save_weights(folder / "model.safetensors", tensors)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), ids[qwen3.END_OF_TEXT])
    random_weights.save_json(
        folder / "config.json", {"architectures": ["Qwen3ForCausalLM"], **config, **ends}
    )
    pooled = {"word_embedding_dimension": config["hidden_size"], "pooling_mode_lasttoken": True}
    random_weights.save_json(folder / "1_Pooling" / "config.json", pooled)


CONVERTER = Converter(
    "qwen3", "Qwen/Qwen3-Embedding-0.6B", (TRANSFORMERS,), model, tokenizer, seed, format="llama-cpp"
)
