"""Qwen3-ASR's audio tower and projector from transformers, filled from either published layout."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dumps.format import Array
from dumps.front_end import SAMPLE_RATE, FrontEndSpec
from dumps.taps import LAST, Tap, TapTable
from dumps.upstream import Architecture, AudioInput, Option, Options, Site, Upstream, present
from dumps.weights import Weights

if TYPE_CHECKING:
    from torch import Tensor

    from convert.checkpoint import Checkpoint

HEAD_SIZE = 64

TAPS = TapTable(
    Tap("mel_in", "enc.mel.in", transcribe_transposed=True),
    Tap("subsample_out", "enc.subsample.out", axes=3),
    Tap("pos_add_out", "enc.pos_add.out"),
    Tap("block_{n}_out", "enc.block.{n}.out", {"block_last_out": LAST}),
    Tap("ln_post_out", "enc.ln_post.out"),
    Tap("proj_out", "enc.proj.out"),
)


def _forward(model: Any, mel: Tensor, options: Options) -> object:
    import torch

    tower = model.audio_tower
    tower.n_window_infer = tower.config.n_window_infer if options["attention"] == "windowed" else 10**9
    to_whole_chunks = (0, -mel.shape[1] % (2 * tower.n_window))
    features = torch.nn.functional.pad(mel.transpose(1, 2), to_whole_chunks)
    mask = torch.nn.functional.pad(
        torch.ones(mel.shape[:2], dtype=torch.long, device=mel.device), to_whole_chunks
    )
    return model.multi_modal_projector(tower(features, mask).last_hidden_state)


def _to_the_last_row(layer: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Upstream's windows end there anyway. They still do when --allow keeps rows of padding."""
    rows, edges = args[0], args[1].clone()
    edges[-1] = len(rows)
    return rows, edges, *args[2:]


def load(checkpoint: Checkpoint) -> Upstream:
    from torch import nn
    from transformers import Qwen3ASRConfig, Qwen3ASRFeatureExtractor
    from transformers.models.qwen3_asr import modeling_qwen3_asr as modeling

    tower = Weights(checkpoint, r"(?:model\.|thinker\.)*audio_tower\.")
    projector = Weights(checkpoint, r"(?:model\.)*multi_modal_projector\.")
    for name in [name for name in tower if name.startswith("proj")]:  # where the authors' layout keeps it
        projector[name.replace("proj", "linear_")] = tower.pop(name)

    width = len(tower["conv_out.weight"])
    settings = {
        "d_model": width,
        "encoder_layers": tower.blocks("layers"),
        "encoder_attention_heads": width // HEAD_SIZE,
        "encoder_ffn_dim": len(tower["layers.0.fc1.weight"]),
        "downsample_hidden_size": len(tower["conv2d1.weight"]),
        "output_dim": len(projector["linear_2.weight"]),
    }
    stored = (checkpoint.config.get("thinker_config") or checkpoint.config).get("audio_config")
    others = "num_mel_bins", "n_window", "n_window_infer", "activation_function", "max_position_embeddings"
    settings |= present(stored, *settings, *others)
    config = Qwen3ASRConfig(audio_config=settings, attn_implementation="sdpa")
    audio = config.audio_config
    extractor = Qwen3ASRFeatureExtractor(feature_size=audio.num_mel_bins, n_window=audio.n_window)

    def front_end(pcm: Array) -> Any:
        batch = extractor(pcm, sampling_rate=SAMPLE_RATE, padding=True, return_attention_mask=True)
        return batch.input_features[0, :, : int(batch.attention_mask.sum())].numpy().T

    modules = {
        "audio_tower": tower.fill(lambda: modeling.Qwen3ASREncoder(audio)),
        "multi_modal_projector": projector.fill(lambda: modeling.Qwen3ASRMultiModalProjector(config)),
    }
    for layer in modules["audio_tower"].get_submodule("layers").children():
        layer.register_forward_pre_hook(_to_the_last_row)
    sites = {
        "subsample_out": Site("output", "audio_tower.conv_out", axes=3),
        "pos_add_out": Site("input", "audio_tower.layers.0"),
        **{f"block_{n}_out": Site("output", f"audio_tower.layers.{n}") for n in range(audio.encoder_layers)},
        "ln_post_out": Site("output", "audio_tower.ln_post"),
        "proj_out": Site("output", "multi_modal_projector"),
    }
    spec = FrontEndSpec(audio.num_mel_bins, extractor.min_length)
    return Upstream("transformers", nn.ModuleDict(modules), _forward, sites, front_end, spec, 0)


ARCHITECTURE = Architecture(
    "qwen3-asr",
    TAPS,
    load,
    # The shortest unpadded clip; a frame; a row; one and two chunks; one and two attention windows.
    AudioInput((8000, 8160, 9120, 16000, 16160, 32000, 32160, 128000, 128160, 256160)),
    options=(
        Option("attention", ("full", "windowed"), "attend to the whole clip or in windows", "attention"),
    ),
)
