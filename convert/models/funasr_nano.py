"""Fun-ASR-Nano, as funasr or transformers names it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from convert.checkpoint.containers import numpy_type
from convert.checkpoint.settings import Settings
from convert.errors import ConvertError
from convert.models import known, log_mel, qwen3, random_weights, sanm
from convert.spec import Converter, Naming, Plan
from convert.system.imports import quiet_import

FUNASR = Naming(
    "funasr",
    "",
    ("audio_encoder.encoders0", "audio_adaptor"),
    embedding="llm.model.embed_tokens.weight",
    head="llm.lm_head.weight",
)
TRANSFORMERS = Naming(
    "transformers",
    "model.",
    ("audio_tower.layers.0.self_attn.fsmn", "multi_modal_projector"),
    embedding="model.language_model.embed_tokens.weight",
    head="lm_head.weight",
)
TRANSFORMERS_BLOCK = {
    "norm_attn": "input_layernorm",
    **{f"attn.{part}": f"self_attn.{part}_proj" for part in "qkv"},
    "attn.out": "self_attn.o_proj",
    "attn.fsmn": "self_attn.fsmn.conv",
    "norm_ffn": "post_attention_layernorm",
    "ffn.fc1": "mlp.fc1",
    "ffn.fc2": "mlp.fc2",
}
LLM_FOLDER = "Qwen3-0.6B"
LANGUAGES = "zh en ja"
MLT_LANGUAGES = (
    "zh en yue ja ko vi id th ms tl ar hi bg hr cs da nl et fi el hu ga lv lt mt pl pt ro sk sl sv"
)
ADAPTOR = "stt.funasr_nano.adaptor"


def model(plan: Plan) -> None:
    config = Settings.of(plan.checkpoint)
    text = funasr_audio(plan, config) if plan.naming is FUNASR else transformers_audio(plan, config)
    root = plan.naming.embedding.removesuffix("embed_tokens.weight")
    sizes = qwen3.stack(plan, text, root, "dec.layers", qwen3.DECODER_BLOCK)
    qwen3.require_head(plan, config, text)
    plan.put("stt.funasr_nano.decoder", **sizes, activation="silu", tie_word_embeddings=True)
    plan.put("stt.frontend", apply_cmvn=False)
    nano = plan.metadata[f"{ADAPTOR}.use_low_frame_rate"]  # all that tells Nano from MLT-Nano
    plan.labels["stt.variant"] = "fun-asr-nano-2512" if nano else "fun-asr-mlt-nano-2512"
    plan.labels["general.languages"] = (LANGUAGES if nano else MLT_LANGUAGES).split()


def funasr_audio(plan: Plan, config: Settings) -> Settings:
    """Add everything before the decoder. Returns the decoder's config."""
    checkpoint = plan.checkpoint
    config.expect(**known.FUNASR_NANO.fixed)
    # A class or a hub id.
    if "sensevoice" not in str(config.values.get("audio_encoder") or "sensevoice").lower():
        raise config.refuse("audio_encoder", "only SenseVoiceEncoderSmall can be converted. Correct it.")
    llm = config.section("llm_conf")
    if llm.values.get("use_lora") and llm.section("lora_conf").values.get("init_param_path"):
        raise llm.section("lora_conf").refuse(
            "init_param_path", "that adapter is not read. Save the model with it."
        )
    if plan.naming.embedding not in checkpoint.tensors:  # the trainer can leave a frozen decoder out
        if checkpoint.base is None or plan.naming.embedding not in checkpoint.base.tensors:
            raise ConvertError(
                f"{checkpoint.label} was saved without its language model ({plan.naming.embedding} and the rest). "
                "Name the model.pt that it was tuned from with --base."
            )
        borrowed = {
            name: tensor for name, tensor in checkpoint.base.tensors.items() if name.startswith("llm.")
        }
        checkpoint.tensors = borrowed | checkpoint.tensors
        checkpoint.note("the language model is that of --base")
    if cmvn := checkpoint.cmvn_file():
        raise ConvertError(
            f"funasr would apply {cmvn}, but this layout has no CMVN. If it is a stray, remove it."
        )
    plan.drop(r"ctc(_decoder)?\.")  # they give timestamps only

    inputs, width = sanm.funasr_encoder(plan, config.section("audio_encoder_conf"), "audio_encoder")
    sanm.funasr_frontend(plan, inputs, "none")
    own = config.section("audio_adaptor_conf")
    own.account(known.FUNASR_ADAPTOR)
    sizes = adaptor(plan, "audio_adaptor.linear", "audio_adaptor.blocks", sanm.FUNASR_BLOCK, width)
    own.values.update(encoder_dim=width, llm_dim=sizes["llm_dim"])  # funasr overrides these two as well
    own.size("downsample_rate", sizes["downsample_rate"])
    own.size("ffn_dim", sizes["pre_ffn_dim"])
    own.size("n_layer", sizes["n_blocks"], least=0)
    heads = (
        own.heads("attention_heads", sizes["llm_dim"], default=8) if "attention_heads" in own.values else 8
    )
    plan.put(ADAPTOR, **sizes, n_heads=heads, d_head=sizes["llm_dim"] // heads)
    plan.put(ADAPTOR, use_low_frame_rate=own.flag("use_low_frame_rate", default=False))
    return Settings.of(checkpoint, f"{llm_folder(plan)}/config.json")


def transformers_audio(plan: Plan, config: Settings) -> Settings:
    """Add everything before the decoder. Returns the decoder's config."""
    audio, own = config.section("audio_config"), config.section("adaptor_config")
    root = "model.audio_tower.layers"
    depth = audio.size("num_hidden_layers", plan.depth(root))
    normed = (
        index for index in range(depth) if f"{root}.{index}.final_layernorm.weight" in plan.checkpoint.tensors
    )
    blocks = next(normed, 0) + 1
    audio.size("num_timestamp_prediction_layers", depth - blocks)
    sources = {name: f"{root}.{index}" for index, name in enumerate(sanm.block_names(blocks, depth - blocks))}
    sources |= {
        "after_norm": f"{root}.{blocks - 1}.final_layernorm",
        "tp_norm": f"{root}.{depth - 1}.final_layernorm",
    }
    sizes = sanm.encoder(plan, sources, TRANSFORMERS_BLOCK)
    width, inputs = audio.size("hidden_size", sizes["d_model"]), sizes["d_input"]
    audio.size("intermediate_size", sizes["d_ff"])
    audio.size("fsmn_kernel_size", sizes["kernel_size"])
    config.account(known.NANO)
    audio.account(known.NANO_AUDIO)
    sanm.put_encoder(plan, sizes, heads=audio.heads("num_attention_heads", width, default=4), shift=0)
    mels = audio.size("num_mel_bins", default=80)
    extractor = log_mel.extractor(plan)
    extractor.account(known.NANO_FRONT_END)
    extractor.expect(feature_size=mels, num_frames_lfr=inputs // mels)
    sanm.put_frontend(plan, mels, (audio.size("num_stacked_frames", inputs // mels), 6), (25, 10), "none")

    projector = "model.multi_modal_projector"
    sizes = adaptor(plan, f"{projector}.linear_", f"{projector}.layers", TRANSFORMERS_BLOCK, width)
    own.account(known.NANO_ADAPTOR)
    own.size("projector_hidden_size", sizes["pre_ffn_dim"])
    own.size("intermediate_size", sizes["block_ffn_dim"])
    own.size("num_hidden_layers", sizes["n_blocks"], least=0)
    heads = own.heads("num_attention_heads", own.size("hidden_size", sizes["llm_dim"]), default=8)
    plan.put(ADAPTOR, **sizes, n_heads=heads, d_head=sizes["llm_dim"] // heads, use_low_frame_rate=True)
    plan.checkpoint.note(
        "the file follows funasr, not transformers: adaptor epsilon 1e-12 and the low frame rate"
    )
    return config.section("text_config")


def adaptor(plan: Plan, linear: str, blocks: str, names: Mapping[str, str], inputs: int) -> dict[str, int]:
    """Add two linear layers and the attention blocks after them. Returns their sizes."""
    hidden, joined = plan.shape(f"{linear}1.weight", 2)
    width, depth, rate = plan.shape(plan.naming.embedding, 2)[1], plan.depth(blocks), max(joined // inputs, 1)
    inner = plan.shape(f"{blocks}.0.{names['ffn.fc1']}.weight", 2)[0] if depth else width // 4
    plan.module("adaptor.linear1", f"{linear}1", hidden, inputs * rate)
    plan.module("adaptor.linear2", f"{linear}2", width, hidden)
    for index in range(depth):
        ours, theirs = f"adaptor.blocks.{index}", f"{blocks}.{index}"
        plan.module(f"{ours}.norm_attn", f"{theirs}.{names['norm_attn']}", width)
        for part in ("attn.q", "attn.k", "attn.v", "attn.out"):
            plan.module(f"{ours}.{part}", f"{theirs}.{names[part]}", width, width)
        sanm.feed_forward(plan, ours, theirs, names, (inner, width))
    plan.put(ADAPTOR, layer_norm_eps=1e-12, activation="relu")
    sizes = {"n_blocks": depth, "encoder_dim": inputs, "llm_dim": width, "downsample_rate": rate}
    return sizes | {"pre_ffn_dim": hidden, "block_ffn_dim": inner}


def llm_folder(plan: Plan) -> str:
    return plan.checkpoint.funasr_name("llm_conf", "init_param_path") or LLM_FOLDER


def tokenizer(plan: Plan) -> None:
    vocabulary = qwen3.chat_vocabulary(plan, folder=llm_folder(plan))
    if (bos := vocabulary.find(vocabulary.config.get("bos_token"))) is not None:
        plan.put("tokenizer.ggml", bos_token_id=bos)


def seed(folder: Path, full: bool) -> None:
    with quiet_import():
        from funasr.models.llm_asr.adaptor import Transformer
        from funasr.models.sense_voice.model import SenseVoiceEncoderSmall

    encoder, width = sanm.seed_config(full), 1024 if full else 256
    own = {"downsample_rate": 1, "use_low_frame_rate": True}
    own |= {"ffn_dim": 2048 if full else 320, "llm_dim": width}
    own |= {"encoder_dim": encoder["output_size"], "n_layer": 2}
    text = qwen3.seed_config(hidden_size=width, max_position_embeddings=40960)
    shapes = random_weights.shapes_of(
        lambda: SenseVoiceEncoderSmall(input_size=560, **encoder), "audio_encoder."
    )
    shapes |= random_weights.shapes_of(lambda: Transformer(**own), "audio_adaptor.")
    shapes |= qwen3.seed_shapes(text, "llm.model.")
    gains = {
        r"adaptor.*linear_[qk]\.": random_weights.QUERY_KEY_GAIN,
        "adaptor.*(linear2|linear_out|w_2)": 0.05,
    }
    tensors = {
        name: a.astype(numpy_type("bfloat16"))
        for name, a in sanm.seed_weights(shapes, gains | qwen3.GAINS).items()
    }
    tensors[FUNASR.head] = tensors[FUNASR.embedding]
    random_weights.save_weights(folder / "model.pt", tensors, wrapper="state_dict")

    ids = qwen3.seed_tokenizer(folder / LLM_FOLDER)
    ends = {"bos_token_id": ids[qwen3.END_OF_TEXT], "eos_token_id": ids[qwen3.END]}
    random_weights.save_json(
        folder / LLM_FOLDER / "config.json", {"architectures": ["Qwen3ForCausalLM"], **text, **ends}
    )
    random_weights.save_json(folder / LLM_FOLDER / "generation_config.json", ends)
    config: dict[str, Any] = {"model": "FunASRNano", "model_conf": {"length_normalized_loss": True}}
    config |= {"audio_encoder": "SenseVoiceEncoderSmall", "audio_encoder_conf": encoder}
    config |= {"audio_adaptor": "Transformer", "audio_adaptor_conf": own, "llm": "Qwen3-0.6b"}
    config["llm_conf"] = {"hub": "hf", "llm_dtype": "bf16", "init_param_path": LLM_FOLDER, "use_lora": False}
    config |= {
        "tokenizer": "HuggingfaceTokenizer",
        "tokenizer_conf": {"init_param_path": "${llm_conf.init_param_path}"},
    }
    sanm.save_config(folder, config, {"llm_conf": {"init_param_path": LLM_FOLDER}})


_PUBLISHED, _NEEDS = "FunAudioLLM/Fun-ASR-Nano-2512", ("funasr", "transformers")
CONVERTER = Converter("funasr_nano", _PUBLISHED, (FUNASR, TRANSFORMERS), model, tokenizer, seed, _NEEDS)
