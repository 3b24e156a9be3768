"""The Qwen3 language model: Qwen3-Embedding itself, and the decoder of Qwen3-ASR and Fun-ASR-Nano."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from convert.checkpoint.settings import Settings
from convert.checkpoint.side_files import TEMPLATE, read_text
from convert.errors import ConvertError
from convert.models import bpe, known, random_weights
from convert.spec import Plan, Value

END_OF_TEXT, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
# Where added tokens stand after the last ordinary one.
ADDED = {END_OF_TEXT: 0, START: 1, END: 2}

# transcribe.cpp's names for the modules of a block.
DECODER_BLOCK = {
    "input_layernorm": "norm_attn",
    "post_attention_layernorm": "norm_ffn",
    **{f"self_attn.{part}_proj": f"attn.{part}" for part in "qkvo"},
    **{f"self_attn.{part}_norm": f"attn.{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn.{part}" for part in ("gate", "up", "down")},
}
GAINS = {"[qk]_norm": 1.5}


def stack(plan: Plan, config: Settings, root: str, blocks: str, names: Mapping[str, str]) -> dict[str, Value]:
    """Add the model under `root`, with its blocks named `blocks`.N.`names`. Returns its sizes."""
    rows, width = plan.shape(f"{root}embed_tokens.weight", 2)
    (head,) = plan.shape(f"{root}layers.0.self_attn.q_norm.weight", 1)
    queries, keys, inner = (
        plan.shape(f"{root}layers.0.{module}_proj.weight", 2)[0]
        for module in ("self_attn.q", "self_attn.k", "mlp.up")
    )
    config.account(known.QWEN3)
    kinds = config.values.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise config.refuse(
            "layer_types", "only full_attention can be converted. Correct it if it is a mistake."
        )
    depth = config.size("num_hidden_layers", plan.depth(f"{root}layers"))
    heads = config.size("num_attention_heads", queries // head)
    kv_heads = config.size("num_key_value_heads", keys // head)
    shapes = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (heads * head, width),
        "self_attn.k_proj": (kv_heads * head, width),
        "self_attn.v_proj": (kv_heads * head, width),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "self_attn.o_proj": (width, heads * head),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    top = "dec." if blocks.startswith("dec.") else ""
    plan.module(f"{top}token_embd", f"{root}embed_tokens", rows, width, bias=False)
    for index in range(depth):
        for module, shape in shapes.items():
            plan.module(
                f"{blocks}.{index}.{names[module]}", f"{root}layers.{index}.{module}", *shape, bias=False
            )
    plan.module(f"{top}output_norm", f"{root}norm", width, bias=False)
    return {
        "n_layers": depth,
        "n_heads": heads,
        "n_kv_heads": kv_heads,
        "head_dim": config.size("head_dim", head),
        "hidden_size": config.size("hidden_size", width),
        "intermediate_size": config.size("intermediate_size", inner),
        "vocab_size": config.size("vocab_size", rows),
        "max_position_embeddings": config.size("max_position_embeddings", default=32768),
        "rms_norm_eps": config.number("rms_norm_eps", default=1e-6),
        "rope_theta": _rope_theta(config),
    }


def _rope_theta(config: Settings) -> float:
    """transformers 4 keeps it at the top level, and transformers 5 in rope_parameters."""
    for key in ("rope_scaling", "rope_parameters"):
        if config.values.get(key):
            nested = config.section(key)
            nested.expect(partial_rotary_factor=1)
            for spelling in ("rope_type", "type"):
                if nested.values.get(spelling) not in (None, "default", "mrope"):
                    raise nested.refuse(spelling, "the GGUF layout has plain RoPE only. Remove the scaling.")
    own, inherited = (side.get("rope_parameters") for side in (config.values, config.inherited))
    nested_here = isinstance(own, dict) and own.get("rope_theta") is not None
    nested_in_base = isinstance(inherited, dict) and config.values.get("rope_theta") is None
    return (config.section("rope_parameters") if nested_here or nested_in_base else config).number(
        "rope_theta"
    )


def require_head(plan: Plan, *configs: Settings) -> None:
    """A checkpoint may leave its head out only if that is tied to the embedding."""
    flags = [config.values.get("tie_word_embeddings") for config in configs]
    if False in flags and True not in flags:
        plan.checkpoint.lazy(plan.naming.head)


def vocabulary(
    plan: Plan, embedding: str, added: Mapping[str, int] = ADDED, folder: str = ""
) -> bpe.Vocabulary:
    """Add the tokenizer to the plan. `added` places the added tokens if no file names any."""
    found = bpe.read_vocabulary(plan.checkpoint, folder)
    if found is None:
        raise ConvertError(
            f"{plan.checkpoint.label} has no tokenizer (tokenizer.json, or vocab.json and merges.txt). "
            + bpe.BASE_FIX
        )
    if found.rewrites:
        raise ConvertError(
            f"{found.origin} has {', '.join(found.rewrites)!a:.100} in its normalizer or pre_tokenizer, and a runtime "
            "splits text as Qwen's own tokenizer does. Use that one, and prepare the text yourself."
        )
    if not found.added:
        first = len(found.tokens)
        for token, offset in added.items():
            found.add(first + offset, token, special=token.startswith("<|"))
        plan.checkpoint.note(f"no file names the added tokens: {', '.join(added)} have their usual places")
    found.write(plan, plan.checkpoint.shape(embedding)[0], "qwen2")
    return found


def chat_vocabulary(plan: Plan, added: Mapping[str, int] = ADDED, folder: str = "") -> bpe.Vocabulary:
    """`vocabulary` for a decoder that transcribe.cpp prompts."""
    found = vocabulary(plan, plan.naming.embedding, added, folder)
    for token in (START, "Ċ", "system", "user", "assistant"):
        found.id(token)
    plan.put("tokenizer.ggml", eos_token_id=found.id(END), padding_token_id=found.id(END_OF_TEXT))
    plan.metadata |= chat_template(plan, found, folder)
    return found


def chat_template(plan: Plan, found: bpe.Vocabulary, folder: str = "") -> dict[str, Value]:
    """The metadata entry for the template that transformers would use, if there is one."""
    checkpoint = plan.checkpoint
    template = (checkpoint.side_json("chat_template.json") or found.config).get("chat_template")
    if isinstance(template, list):  # several, by name
        named = (each for each in template if isinstance(each, dict) and each.get("name") == "default")
        template = next(named, {}).get("template")
    if path := checkpoint.side_file(f"{folder or '.'}/{TEMPLATE}") or checkpoint.side_file(TEMPLATE):
        template = read_text(path)
    if not isinstance(template, str):
        return {}
    return {"tokenizer.chat_template": template.encode(errors="replace").decode()}


def seed_tokenizer(
    folder: Path, added: Mapping[str, int] = ADDED, append: Sequence[str] = ()
) -> dict[str, int]:
    placed = {offset: token for token, offset in added.items()}
    tokens = [placed.get(offset, f"<|extra_{offset}|>") for offset in range(max(placed) + 1)]
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": END, "pad_token": END_OF_TEXT}
    return random_weights.save_tokenizer(
        folder, {token: token.startswith("<|") for token in tokens}, settings, append
    )


def seed_config(**sizes: int) -> dict[str, Any]:
    """A small decoder's config in the published spelling, with `sizes` on top."""
    return {
        "model_type": "qwen3",
        "hidden_size": 96,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "vocab_size": 384,
        "max_position_embeddings": 32768,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000,
        "rope_scaling": None,
        "tie_word_embeddings": True,
    } | sizes


def seed_shapes(config: Mapping[str, Any], prefix: str) -> random_weights.Shapes:
    from transformers import Qwen3Config, Qwen3Model

    return random_weights.shapes_of(lambda: Qwen3Model(Qwen3Config(**config)), prefix)
