"""The SAN-M encoder and its Kaldi front end, which SenseVoice and Fun-ASR-Nano share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from convert.checkpoint.settings import Settings
from convert.models import known, random_weights
from convert.spec import Plan

# The modules of a block: our name -> funasr's.
FUNASR_BLOCK = {
    "norm_attn": "norm1",
    "attn.qkv": "self_attn.linear_q_k_v",
    "attn.out": "self_attn.linear_out",
    "attn.fsmn": "self_attn.fsmn_block",
    "norm_ffn": "norm2",
    "ffn.fc1": "feed_forward.w_1",
    "ffn.fc2": "feed_forward.w_2",
    **{f"attn.{part}": f"self_attn.linear_{part}" for part in "qkv"},
}
RATE = 16000


def block_names(blocks: int, tp_blocks: int) -> list[str]:
    """In execution order. `blocks` counts the first, which alone changes the width."""
    first_tier = ["encoders0.0", *(f"encoders.{index}" for index in range(blocks - 1))]
    return first_tier + [f"tp_encoders.{index}" for index in range(tp_blocks)]


def funasr_encoder(plan: Plan, config: Settings, root: str) -> tuple[int, int]:
    """Add the encoder that funasr keeps under `root`. Returns its input and output widths."""
    config.account(known.SANM)
    blocks = config.size("num_blocks", 1 + plan.depth(f"{root}.encoders"), least=2)
    tp_blocks = config.size("tp_blocks", plan.depth(f"{root}.tp_encoders"), least=0)
    sources = {name: f"{root}.{name}" for name in (*block_names(blocks, tp_blocks), "after_norm", "tp_norm")}
    sizes = encoder(plan, sources, FUNASR_BLOCK)
    config.size("output_size", sizes["d_model"])
    config.size("linear_units", sizes["d_ff"])
    config.size("kernel_size", sizes["kernel_size"])
    shift = config.size("sanm_shfit", default=0, least=0)
    if shift > sizes["kernel_size"] // 2:
        raise config.refuse("sanm_shfit", "that is more than half the kernel. Correct it.")
    put_encoder(plan, sizes, heads=config.heads("attention_heads", sizes["d_model"], default=4), shift=shift)
    return sizes["d_input"], sizes["d_model"]


def encoder(plan: Plan, sources: Mapping[str, str], names: Mapping[str, str]) -> dict[str, int]:
    """Add the blocks and the two norms, given as our name -> the checkpoint's. Returns their sizes."""
    first = sources["encoders0.0"]
    (inputs,) = plan.shape(f"{first}.{names['norm_attn']}.weight", 1)
    inner, width = plan.shape(f"{first}.{names['ffn.fc1']}.weight", 2)
    kernel = plan.shape(f"{first}.{names['attn.fsmn']}.weight", 3)[2]
    fused = ["attn.qkv"] if "attn.qkv" in names else ["attn.q", "attn.k", "attn.v"]
    for name, theirs in sources.items():
        ours, entering = f"enc.{name}", inputs if name == "encoders0.0" else width
        if name.endswith("norm"):
            plan.module(ours, theirs, width)
            continue
        plan.module(f"{ours}.norm_attn", f"{theirs}.{names['norm_attn']}", entering)
        plan.module(f"{ours}.attn.qkv", [f"{theirs}.{names[part]}" for part in fused], 3 * width, entering)
        plan.module(f"{ours}.attn.out", f"{theirs}.{names['attn.out']}", width, width)
        plan.module(f"{ours}.attn.fsmn", f"{theirs}.{names['attn.fsmn']}", width, 1, kernel, bias=False)
        feed_forward(plan, ours, theirs, names, (inner, width))
    tp_blocks = sum(name.startswith("tp_encoders") for name in sources)
    sizes = {"n_blocks": len(sources) - 2 - tp_blocks, "tp_blocks": tp_blocks}
    return sizes | {"d_input": inputs, "d_model": width, "d_ff": inner, "kernel_size": kernel}


def feed_forward(
    plan: Plan, ours: str, theirs: str, names: Mapping[str, str], shape: tuple[int, int]
) -> None:
    inner, width = shape
    plan.module(f"{ours}.norm_ffn", f"{theirs}.{names['norm_ffn']}", width)
    plan.module(f"{ours}.ffn.fc1", f"{theirs}.{names['ffn.fc1']}", inner, width)
    plan.module(f"{ours}.ffn.fc2", f"{theirs}.{names['ffn.fc2']}", width, inner)


def put_encoder(plan: Plan, sizes: Mapping[str, int], *, heads: int, shift: int) -> None:
    prefix = f"stt.{plan.arch.replace('-', '_')}.encoder"
    plan.put(prefix, **sizes, n_heads=heads, sanm_shift=shift, attention_type="sanm", normalize_before=True)


def funasr_frontend(plan: Plan, inputs: int, normalize: str) -> None:
    config = Settings.of(plan.checkpoint).section("frontend_conf")
    config.account(known.KALDI)
    mels = config.size("n_mels", default=80)
    stacked = config.size("lfr_m", inputs // mels)
    if stacked * mels != inputs:
        raise config.refuse("n_mels", f"that does not divide the encoder's {inputs} inputs. Correct it.")
    milliseconds = (config.size("frame_length", default=25), config.size("frame_shift", default=10))
    put_frontend(plan, mels, (stacked, config.size("lfr_n")), milliseconds, normalize)


def put_frontend(
    plan: Plan, mels: int, lfr: tuple[int, int], milliseconds: tuple[int, int], normalize: str
) -> None:
    window, hop = (RATE // 1000 * length for length in milliseconds)
    plan.put("stt.frontend", type="kaldi_fbank_lfr", window="hamming", fbank_style="kaldi_htk")
    plan.put("stt.frontend", normalize=normalize, num_mels=mels, sample_rate=RATE, lfr_m=lfr[0], lfr_n=lfr[1])
    plan.put("stt.frontend", n_fft=window, win_length=window, hop_length=hop)
    plan.put("stt.frontend", dither=0.0, upscale_samples=True, snip_edges=True)


def seed_config(full: bool) -> dict[str, Any]:
    keys = ("output_size", "linear_units", "num_blocks", "tp_blocks")
    sizes = dict(zip(keys, (512, 2048, 50, 20) if full else (128, 256, 5, 4), strict=True))
    rates = dict.fromkeys(("dropout_rate", "positional_dropout_rate", "attention_dropout_rate"), 0.1)
    layers = {"input_layer": "pe", "pos_enc_class": "SinusoidalPositionEncoder", "normalize_before": True}
    attention = {"attention_heads": 4, "kernel_size": 11, "sanm_shfit": 0, "selfattention_layer_type": "sanm"}
    return sizes | rates | layers | attention


def seed_weights(shapes: random_weights.Shapes, gains: Mapping[str, float]) -> dict[str, Any]:
    """The values are small, since the FSMN branch writes them straight into the residual stream."""
    own = {r"encoders.*w_2": 0.03, r"encoders.*linear_out.weight": 0.7, "after_norm": 0.1}
    own[r"encoders.*linear_out.bias"] = 0.03
    tensors = random_weights.weights(
        shapes, own | dict(gains), outliers=r"(encoders\.2|blocks\.0)\.feed_forward\.w_2"
    )
    for name, values in tensors.items():
        if "linear_q_k_v" in name:
            values[: len(values) // 3 * 2] *= random_weights.QUERY_KEY_GAIN
            values[len(values) // 3 * 2 :] *= 0.03
        # V + conv(v) then passes what changes in time, and little of what is constant.
        if "fsmn_block" in name:
            values -= random_weights.row_means(values) + 0.8 / values.shape[-1]
    return tensors


def save_config(folder: Path, config: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    """funasr's config.yaml, and the configuration.json that points to `files`."""
    import yaml

    frontend = {"fs": RATE, "window": "hamming", "n_mels": 80, "frame_length": 25, "frame_shift": 10}
    frontend |= {"lfr_m": 7, "lfr_n": 6, "cmvn_file": None}
    whole = {**config, "frontend": "WavFrontend", "frontend_conf": frontend}
    random_weights.save_text(folder / "config.yaml", yaml.safe_dump(whole, sort_keys=False))
    paths = {"init_param": "model.pt", "config": "config.yaml", **files}
    random_weights.save_json(
        folder / "configuration.json", {"framework": "pytorch", "file_path_metas": paths}
    )
