"""Whisper, as transformers or openai-whisper names it."""

from pathlib import Path
from typing import Any

import numpy as np

from convert.checkpoint.settings import Settings
from convert.models import known, log_mel, random_weights, whisper_tokens
from convert.spec import Converter, Naming, Plan

TRANSFORMERS = Naming(
    "transformers",
    "model.",
    ("encoder.conv1", "encoder.layers"),
    embedding="model.decoder.embed_tokens.weight",
    head="proj_out.weight",
)
OPENAI = Naming("openai", "", ("encoder.conv1", "encoder.blocks"), embedding="decoder.token_embedding.weight")

# Our word: transformers' name, openai-whisper's name.
NAMES = {
    "blocks": ("layers", "blocks"),
    "positions": ("embed_positions.weight", "positional_embedding"),
    "enc.final_norm": ("layer_norm", "ln_post"),
    "dec.final_norm": ("layer_norm", "ln"),
    "norm_attn": ("self_attn_layer_norm", "attn_ln"),
    "norm_self": ("self_attn_layer_norm", "attn_ln"),
    "norm_cross": ("encoder_attn_layer_norm", "cross_attn_ln"),
    "norm_ffn": ("final_layer_norm", "mlp_ln"),
    "attn": ("self_attn", "attn"),
    "self_attn": ("self_attn", "attn"),
    "cross_attn": ("encoder_attn", "cross_attn"),
    "q": ("q_proj", "query"),
    "k": ("k_proj", "key"),
    "v": ("v_proj", "value"),
    "out": ("out_proj", "out"),
    "fc1": ("fc1", "mlp.0"),
    "fc2": ("fc2", "mlp.2"),
}
ATTENTIONS = {"enc": {"attn": "norm_attn"}, "dec": {"self_attn": "norm_self", "cross_attn": "norm_cross"}}
HEAD_SIZE = 64  # in every published size


def model(plan: Plan) -> None:
    openai = plan.naming is OPENAI
    if openai:
        plan.checkpoint.config = {"dims": plan.checkpoint.config.get("dims")}
        config = Settings.of(plan.checkpoint).section("dims")
    else:
        config = Settings.of(plan.checkpoint)
        config.account(known.WHISPER)
        if config.values.get("tie_word_embeddings") is False:
            plan.checkpoint.lazy(plan.naming.head)

    encoder = f"{plan.naming.root}encoder"
    width, mels, _ = plan.shape(f"{encoder}.conv1.weight", 3)
    rows = config.size("n_vocab" if openai else "vocab_size", plan.shape(plan.naming.embedding, 2)[0])
    config.size("n_mels" if openai else "num_mel_bins", mels)
    plan.module("enc.conv.0", f"{encoder}.conv1", width, mels, 3)
    plan.module("enc.conv.1", f"{encoder}.conv2", width, width, 3)
    positions = stack(plan, config, "encoder", width)
    plan.add("dec.token_embd.weight", plan.naming.embedding, (rows, width), "matrix")
    targets = stack(plan, config, "decoder", width)
    plan.put("stt.whisper.encoder", num_mel_bins=mels, max_source_positions=positions)
    plan.put("stt.whisper.decoder", vocab_size=rows, max_target_positions=targets)
    plan.put("stt.whisper.decoder", tie_word_embeddings=True, scale_embedding=False)
    log_mel.describe(plan, mels, "whisper_logmel", optional=False)
    log_mel.put_span(plan, 2 * positions)
    seconds = 2 * positions * log_mel.HOP / log_mel.RATE
    if not openai and (stated := log_mel.extractor(plan).values.get("chunk_length")) not in (None, seconds):
        plan.checkpoint.note(
            f"chunk_length is {stated!r:.20}, but the window is the position table's {seconds:g} s"
        )
    plan.labels["stt.variant"] = "whisper"


def stack(plan: Plan, config: Settings, side: str, width: int) -> int:
    """The encoder's or the decoder's positions, blocks and final norm. Returns the number of positions."""
    openai, short, root = plan.naming is OPENAI, side[:3], plan.naming.root + side
    name = {ours: theirs[openai] for ours, theirs in NAMES.items()}
    blocks = f"{root}.{name['blocks']}"
    positions = plan.shape(f"{root}.{name['positions']}", 2)[0]
    inner = plan.shape(f"{blocks}.0.{name['fc1']}.weight", 2)[0]
    if openai:
        stem = "n_audio" if short == "enc" else "n_text"
        keys = [f"{stem}_{key}" for key in ("state", "layer", "ctx", "head")]
    else:
        span = "max_source_positions" if short == "enc" else "max_target_positions"
        keys = ["d_model", f"{side}_layers", span, f"{side}_attention_heads"]
        config.size(f"{side}_ffn_dim", inner)
    for key, found in zip(keys[:3], (width, plan.depth(blocks), positions), strict=True):
        config.size(key, found)
    heads = config.heads(keys[3], width, default=width // HEAD_SIZE)
    depth = plan.depth(blocks)
    plan.put(
        f"stt.whisper.{side}", n_layers=depth, d_model=width, n_heads=heads, ffn_dim=inner, activation="gelu"
    )

    plan.add(f"{short}.pos_emb.weight", f"{root}.{name['positions']}", (positions, width), "f32")
    for index in range(depth):
        ours, theirs = f"{short}.blocks.{index}", f"{blocks}.{index}"
        for attention, norm in ATTENTIONS[short].items():
            plan.module(f"{ours}.{norm}", f"{theirs}.{name[norm]}", width)
            for part in ("q", "k", "v", "out"):
                source = f"{theirs}.{name[attention]}.{name[part]}"
                plan.module(f"{ours}.{attention}.{part}", source, width, width, bias=part != "k")
        plan.module(f"{ours}.norm_ffn", f"{theirs}.{name['norm_ffn']}", width)
        plan.module(f"{ours}.ffn.fc1", f"{theirs}.{name['fc1']}", inner, width)
        plan.module(f"{ours}.ffn.fc2", f"{theirs}.{name['fc2']}", width, inner)
    plan.module(f"{short}.final_norm", f"{root}.{name[f'{short}.final_norm']}", width)
    return positions


def seed(folder: Path, full: bool) -> None:
    from transformers import WhisperConfig, WhisperModel

    end, start, plain = whisper_tokens.END, whisper_tokens.START, whisper_tokens.NO_TIMESTAMPS
    languages = ("<|en|>", "<|zh|>", "<|de|>")
    added = dict.fromkeys((end, start, *languages, *whisper_tokens.CONTROLS, plain), True)
    added |= dict.fromkeys(whisper_tokens.TIMESTAMPS, False)
    ids = random_weights.save_tokenizer(
        folder, added, {"tokenizer_class": "WhisperTokenizer", "eos_token": end}
    )
    width = 384 if full else 128
    tokens: dict[str, Any] = {f"{role}_token_id": ids[end] for role in ("bos", "eos", "pad")}
    tokens |= {"decoder_start_token_id": ids[start], "begin_suppress_tokens": [ids["Ġ"], ids[end]]}
    config: dict[str, Any] = {"d_model": width, "num_mel_bins": 80, "vocab_size": len(ids), **tokens}
    config |= {"max_source_positions": 1500, "max_target_positions": 448}
    config |= {"activation_function": "gelu", "scale_embedding": False}
    for side, depth in (("encoder", 4), ("decoder", 2)):
        config |= {f"{side}_layers": depth, f"{side}_ffn_dim": 4 * width}
        config |= {f"{side}_attention_heads": width // HEAD_SIZE}
    generation = {
        **tokens,
        "is_multilingual": True,
        "lang_to_id": {token: ids[token] for token in sorted(languages)},
        "task_to_id": {task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")},
        "no_timestamps_token_id": ids[plain],
        "prev_sot_token_id": ids["<|startofprev|>"],
        "suppress_tokens": sorted(ids[token] for token in ('"', "#", start, *whisper_tokens.CONTROLS)),
    }
    identity = {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]}
    random_weights.save_json(folder / "config.json", identity | config)
    random_weights.save_json(folder / "generation_config.json", generation)
    random_weights.save_json(
        folder / "preprocessor_config.json", log_mel.preprocessor_config(80) | {"sampling_rate": 16000}
    )

    gains = {"[qk]_proj": random_weights.QUERY_KEY_GAIN, "conv1": 2.0, "conv2": 0.3, "out_proj|fc2": 0.1}
    shapes = random_weights.shapes_of(lambda: WhisperModel(WhisperConfig(**config)), "model.")
    tensors = random_weights.weights(shapes, gains, outliers=r"layers\.1\.fc2")
    positions = (0.2 * log_mel.sinusoids(1500, width)).astype(np.float16)
    tensors["model.encoder.embed_positions.weight"] = positions.astype(np.float32)
    random_weights.save_weights(folder / "model.safetensors", tensors)


CONVERTER = Converter(
    "whisper", "openai/whisper-tiny", (TRANSFORMERS, OPENAI), model, whisper_tokens.describe, seed
)
