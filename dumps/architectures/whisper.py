"""Whisper's encoder: transformers for Hugging Face checkpoints, openai-whisper for its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dumps.format import Array
from dumps.front_end import SAMPLE_RATE, FrontEndSpec
from dumps.taps import FIRST, LAST, Tap, TapTable
from dumps.upstream import Architecture, AudioInput, Options, Site, Upstream, present, require
from dumps.weights import Weights

if TYPE_CHECKING:
    from torch import Tensor

    from convert.checkpoint import Checkpoint

WINDOW = 30 * SAMPLE_RATE
ROW = 320  # samples for each position
HEAD_SIZE = 64

TAPS = TapTable(
    Tap("mel_in", "enc.mel.in"),
    Tap("conv1_out", "enc.conv1.out"),
    Tap("conv2_out", "enc.conv2.out"),
    Tap("pos_emb", "enc.pos_emb", constant=True),
    Tap("embed_out", "enc.embed.out"),
    Tap("block_{n}_out", "enc.block.{n}.out", {"block0_out": FIRST, "block_last_out": LAST}),
    Tap("final_out", "enc.final"),
)


def _sites(stack: str, blocks: int, norm: str) -> dict[str, Site]:
    return {
        "conv1_out": Site("result", "gelu", nth=0, channels_first=True),
        "conv2_out": Site("result", "gelu", nth=1, channels_first=True),
        "pos_emb": Site("positions"),
        "embed_out": Site("input", f"{stack}.0"),
        **{f"block_{n}_out": Site("output", f"{stack}.{n}") for n in range(blocks)},
        "final_out": Site("output", norm),
    }


def _transformers(checkpoint: Checkpoint, weights: Weights) -> Upstream:
    from transformers import WhisperConfig, WhisperFeatureExtractor
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    width, mels, _ = weights["conv1.weight"].shape
    settings = {
        "d_model": width,
        "num_mel_bins": mels,
        "encoder_layers": weights.blocks("layers"),
        "encoder_attention_heads": width // HEAD_SIZE,
        "encoder_ffn_dim": len(weights["layers.0.fc1.weight"]),
        "max_source_positions": len(weights["embed_positions.weight"]),
        "activation_function": "gelu",
    }
    config = WhisperConfig(**settings | present(checkpoint.config, *settings), attn_implementation="sdpa")
    stored = present(checkpoint.side_json("preprocessor_config.json"), "n_fft", "hop_length")
    extractor, window = WhisperFeatureExtractor(feature_size=mels, **stored), window_of(checkpoint.tensors)

    def forward(encoder: Any, mel: Tensor, options: Options) -> object:
        # Upstream takes one length only; a shorter input reads the first rows of the position table.
        encoder.config.max_source_positions = encoder.embed_positions.num_embeddings = int(mel.shape[1]) // 2
        return encoder(mel.transpose(1, 2)).last_hidden_state

    return Upstream(
        "transformers",
        weights.fill(lambda: WhisperEncoder(config)),
        forward,
        _sites("layers", config.encoder_layers, "layer_norm"),
        front_end=lambda pcm: (
            extractor(pcm, sampling_rate=SAMPLE_RATE, max_length=window).input_features[0].T
        ),
        spec=FrontEndSpec(mels, window, frame=extractor.n_fft, fft=extractor.n_fft, hop=extractor.hop_length),
        first_position=0,
        long_front_end=lambda pcm: (
            extractor(pcm, sampling_rate=SAMPLE_RATE, truncation=False, padding="longest").input_features[0].T
        ),
    )


def _openai(checkpoint: Checkpoint, weights: Weights) -> Upstream:
    whisper = require("whisper", "openai-whisper")
    width, mels, _ = weights["conv1.weight"].shape
    heads = present(checkpoint.config.get("dims")).get("n_audio_head", width // HEAD_SIZE)
    rows, blocks = len(weights["positional_embedding"]), weights.blocks("blocks")

    def front_end(pcm: Array) -> Any:
        return whisper.log_mel_spectrogram(whisper.pad_or_trim(pcm.copy(), ROW * rows), mels).numpy().T

    def forward(encoder: Any, mel: Tensor, options: Options) -> object:
        table = encoder.positional_embedding
        encoder.positional_embedding = table[: mel.shape[1] // 2]
        try:
            return encoder(mel.transpose(1, 2))
        finally:
            encoder.positional_embedding = table

    return Upstream(
        "openai-whisper",
        weights.fill(lambda: whisper.model.AudioEncoder(mels, rows, width, heads, blocks)),
        forward,
        _sites("blocks", blocks, "ln_post"),
        front_end=front_end,
        spec=FrontEndSpec(mels, ROW * rows),
        first_position=0,
        long_front_end=lambda pcm: whisper.log_mel_spectrogram(pcm.copy(), mels).numpy().T,
    )


def window_of(tensors: Mapping[str, Any]) -> int:
    """Some fine-tunes cut the position table short, to 10 or 15 s."""
    tables = ("encoder.embed_positions.weight", "encoder.positional_embedding", "enc.pos_emb.weight")
    return next((ROW * int(tensors[name].shape[0]) for name in tensors if name.endswith(tables)), WINDOW)


def load(checkpoint: Checkpoint) -> Upstream:
    weights = Weights(checkpoint, r"(?:model\.)*encoder\.")
    return (_openai if weights.blocks("blocks") else _transformers)(checkpoint, weights)


_INPUT = AudioInput((160, 320, 400, WINDOW - 200, WINDOW), window=WINDOW, window_of=window_of)
ARCHITECTURE = Architecture("whisper", TAPS, load, _INPUT)
