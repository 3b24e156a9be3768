"""Qwen3-ASR, in its authors' layout or in transformers' own."""

from pathlib import Path
from typing import Any

import numpy as np

from convert.checkpoint.settings import Settings
from convert.errors import ConvertError
from convert.models import known, log_mel, qwen3, random_weights
from convert.spec import Converter, Naming, Plan

AUTHORS = Naming(
    "authors",
    "thinker.",
    ("audio_tower.conv2d1", "audio_tower.proj1"),
    embedding="thinker.model.embed_tokens.weight",
    head="thinker.lm_head.weight",
)
TRANSFORMERS = Naming(
    "transformers",
    "model.",
    ("audio_tower.conv2d1", "multi_modal_projector"),
    embedding="model.language_model.embed_tokens.weight",
    head="lm_head.weight",
)
AUDIO_TOKENS = {
    "audio_start_token_id": "<|audio_start|>",
    "audio_end_token_id": "<|audio_end|>",
    "audio_token_id": "<|audio_pad|>",
}
ADDED = qwen3.ADDED | {"<|audio_start|>": 26, "<|audio_end|>": 27, "<|audio_pad|>": 33, "<asr_text>": 61}
LANGUAGES = "zh en yue ar de fr es pt id it ko ru th vi ja tr hi ms nl sv da fi pl cs fil fa el ro hu mk"
HEAD_SIZE = 64  # in both published sizes


def settings(plan: Plan) -> Settings:
    config = Settings.of(plan.checkpoint)
    return config.section("thinker_config") if plan.naming is AUTHORS else config


def model(plan: Plan) -> None:
    config = settings(plan)
    if config.values.get("classify_num"):
        raise config.refuse("classify_num", "that makes it Qwen3-ForcedAligner. Pass a Qwen3-ASR model.")
    if any(name.split(".")[-2:] == ["score", "weight"] for name in plan.checkpoint.names):
        raise ConvertError(
            f"{plan.checkpoint.label} is Qwen3-ForcedAligner: it has a classifier, score.weight, in place of a "
            "language model's head. Pass a Qwen3-ASR model."
        )
    Settings.of(plan.checkpoint).expect(**known.TRANSFORMERS.fixed)
    config.account(known.QWEN3_ASR)
    text = config.section("text_config")
    root = plan.naming.embedding.removesuffix("embed_tokens.weight")
    hidden = plan.shape(plan.naming.embedding, 2)[1]
    encoder(plan, config.section("audio_config"), hidden)
    sizes = qwen3.stack(plan, text, root, "dec.blocks", qwen3.DECODER_BLOCK)
    qwen3.require_head(plan, config, text)
    plan.put("stt.qwen3_asr.decoder", **sizes, hidden_act="silu", tie_word_embeddings=True)

    # The three sections get equal positions, so only their sum has any effect.
    pairs = text.size("head_dim") // 2
    stated = text.values.get("rope_scaling")
    sections = text.section("rope_scaling").ids("mrope_section", pairs + 1) if stated else None
    if not sections or len(sections) != 3 or sum(sections) != pairs:
        sections = mrope_sections(pairs)
    plan.put("stt.qwen3_asr.decoder", rope_mrope_interleaved=True)
    for axis, size in zip("thw", sections, strict=True):
        plan.metadata[f"stt.qwen3_asr.decoder.rope_mrope_section_{axis}"] = size
    plan.put("stt.capability", lang_detect=True)
    plan.labels |= {"stt.variant": "qwen3-asr", "general.languages": LANGUAGES.split()}


def mrope_sections(pairs: int) -> list[int]:
    """The published 24, 20, 20, in proportion."""
    spatial = pairs * 20 // 64
    return [pairs - 2 * spatial, spatial, spatial]


def encoder(plan: Plan, config: Settings, hidden: int) -> None:
    root = f"{plan.naming.root}audio_tower"
    channels = plan.shape(f"{root}.conv2d1.weight", 4)[0]
    width = config.size("d_model", plan.shape(f"{root}.conv_out.weight", 2)[0])
    inner = config.size("encoder_ffn_dim", plan.shape(f"{root}.layers.0.fc1.weight", 2)[0])
    depth = config.size("encoder_layers", plan.depth(f"{root}.layers"))
    mels = config.size("num_mel_bins", default=128)
    config.account(known.QWEN3_ASR_AUDIO)
    plan.put(
        "stt.qwen3_asr.encoder",
        n_layers=depth,
        d_model=width,
        n_heads=config.heads("encoder_attention_heads", width, default=width // HEAD_SIZE),
        ffn_dim=inner,
        num_mel_bins=mels,
        downsample_hidden=config.size("downsample_hidden_size", channels),
        output_dim=config.size("output_dim", hidden),
        n_window=config.size("n_window", default=50),
        n_window_infer=config.size("n_window_infer", default=800),
        max_source_positions=config.size("max_source_positions", default=1500)
        if plan.naming is AUTHORS
        else 1500,
        conv_chunksize=config.size("conv_chunksize") if config.values.get("conv_chunksize") else 500,
        activation="gelu",
    )
    for index, inputs in enumerate((1, channels, channels)):
        plan.module(f"enc.conv.{index}", f"{root}.conv2d{index + 1}", channels, inputs, 3, 3)
    plan.module("enc.conv_out", f"{root}.conv_out", width, channels * -(-mels // 8), bias=False)
    for index in range(depth):
        ours, theirs = f"enc.blocks.{index}", f"{root}.layers.{index}"
        plan.module(f"{ours}.norm_attn", f"{theirs}.self_attn_layer_norm", width)
        for part in ("q", "k", "v", "out"):
            plan.module(f"{ours}.attn.{part}", f"{theirs}.self_attn.{part}_proj", width, width)
        plan.module(f"{ours}.norm_ffn", f"{theirs}.final_layer_norm", width)
        plan.module(f"{ours}.ffn.fc1", f"{theirs}.fc1", inner, width)
        plan.module(f"{ours}.ffn.fc2", f"{theirs}.fc2", width, inner)
    plan.module("enc.ln_post", f"{root}.ln_post", width)
    projector = f"{root}.proj" if plan.naming is AUTHORS else "model.multi_modal_projector.linear_"
    plan.module("enc.proj1", f"{projector}1", width, width)
    plan.module("enc.proj2", f"{projector}2", hidden, width)
    log_mel.describe(plan, mels, "per_utterance", optional=True)
    log_mel.put_span(plan, 3000)


def tokenizer(plan: Plan) -> None:
    vocabulary, config = qwen3.chat_vocabulary(plan, ADDED), settings(plan)
    plan.put("tokenizer.ggml", add_bos_token=False)
    Settings.of(plan.checkpoint, "generation_config.json").account(known.SEARCH)
    for key, token in AUDIO_TOKENS.items():
        index = plan.metadata[f"stt.qwen3_asr.{key}"] = vocabulary.id(token)
        if config.values.get(key) not in (None, index):
            raise config.refuse(key, f"the tokenizer has {token} at {index}. Use the model's own tokenizer.")


def seed(folder: Path, full: bool) -> None:
    from transformers import Qwen3ASRConfig, Qwen3ASRModel

    ids = qwen3.seed_tokenizer(folder, ADDED)
    (folder / "tokenizer.json").unlink()  # the authors publish none
    width, hidden = (896, 1024) if full else (128, 96)
    text = qwen3.seed_config(hidden_size=hidden, max_position_embeddings=65536)
    audio: dict[str, Any] = {"d_model": width, "encoder_ffn_dim": 4 * width, "output_dim": hidden}
    audio |= {"encoder_layers": 18 if full else 4, "encoder_attention_heads": width // HEAD_SIZE}
    audio |= {"num_mel_bins": 128, "downsample_hidden_size": 480 if full else 32}
    audio |= {"n_window": 50, "n_window_infer": 800, "activation_function": "gelu", "scale_embedding": False}
    native = Qwen3ASRConfig(audio_config=dict(audio), text_config=dict(text))
    shapes = {
        "thinker."
        + name.replace("multi_modal_projector.linear_", "audio_tower.proj").removeprefix("language_"): shape
        for name, shape in random_weights.shapes_of(lambda: Qwen3ASRModel(native)).items()
    }
    gains = {r"audio_tower.*\.[qk]_proj": random_weights.QUERY_KEY_GAIN, "conv2d": 1.6, "conv_out": 0.25}
    gains |= {"out_proj|fc2": 0.08, **qwen3.GAINS}
    tensors = random_weights.weights(shapes, gains, r"layers\.1\.fc2", "bfloat16")
    tensors[AUTHORS.head] = tensors[AUTHORS.embedding].copy()
    # The position table is fixed, and most of its variance is the same at all 13 positions. Take that part away.
    bias = "thinker.audio_tower.layers.0.self_attn.out_proj.bias"
    constant = log_mel.sinusoids(13, width).mean(axis=0).round(2)
    tensors[bias] = (tensors[bias].astype(np.float32) - constant.astype(np.float32)).astype(
        tensors[bias].dtype
    )
    random_weights.save_weights(folder / "model.safetensors", tensors)

    audio |= {"model_type": "qwen3_asr_audio_encoder", "max_source_positions": 1500, "conv_chunksize": 500}
    scaling = {"mrope_section": mrope_sections(text["head_dim"] // 2), "mrope_interleaved": True}
    thinker = {
        "audio_config": audio,
        "text_config": text | {"rope_scaling": scaling | {"rope_type": "default"}},
    }
    thinker_ids = {key: ids[token] for key, token in AUDIO_TOKENS.items()}
    identity = {"model_type": "qwen3_asr", "architectures": ["Qwen3ASRForConditionalGeneration"]}
    random_weights.save_json(folder / "config.json", identity | {"thinker_config": thinker | thinker_ids})
    ends = [ids[qwen3.END_OF_TEXT], ids[qwen3.END]]
    random_weights.save_json(
        folder / "generation_config.json", {"eos_token_id": ends, "pad_token_id": ends[0]}
    )
    random_weights.save_json(folder / "preprocessor_config.json", log_mel.preprocessor_config(128))


CONVERTER = Converter("qwen3_asr", "Qwen/Qwen3-ASR-0.6B", (AUTHORS, TRANSFORMERS), model, tokenizer, seed)
