"""Fun-ASR-Nano: funasr's SAN-M encoder and adaptor, without the language model."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from dumps.architectures import sanm
from dumps.taps import Tap, TapTable
from dumps.upstream import Architecture, Options, Site, Upstream, present
from dumps.weights import Unread, Weights

if TYPE_CHECKING:
    from torch import Tensor

    from convert.checkpoint import Checkpoint

TAPS = TapTable(
    sanm.FRONT_END,
    *sanm.taps("adaptor.enc_in"),
    Tap("adaptor.linear1.out"),
    Tap("adaptor.linear2.out"),
    Tap("adaptor.blocks.{n}.out"),
    Tap("adaptor.out"),
)

_FUNASR_NAMES = {
    "input_layernorm": "norm1",
    "post_attention_layernorm": "norm2",
    r"mlp\.fc(\d)": r"feed_forward.w_\1",
    r"fsmn\.conv": "fsmn_block",
    "o_proj": "linear_out",
    "([qkv])_proj": r"linear_\1",
    r"^linear_(\d)": r"linear\1",
}


def _funasr_name(name: str) -> str:
    for theirs, funasr in _FUNASR_NAMES.items():
        name = re.sub(theirs, funasr, name)
    return name


def _from_transformers(checkpoint: Checkpoint, encoder: Weights, adaptor: Weights) -> dict[str, Any]:
    """Fill funasr's tensors from the transformers layout, and return funasr's config."""
    tower = Weights(checkpoint, r"(?:model\.)*audio_tower\.")
    audio, projector = (present(checkpoint.config.get(key)) for key in ("audio_config", "adaptor_config"))
    # The last block of each tier holds that tier's final norm.
    first_tier = 1 + min(int(name.split(".")[1]) for name in tower if ".final_layernorm." in name)
    for name, value in tower.items():
        _, number, rest = _funasr_name(name).split(".", 2)
        n = int(number)
        if rest.startswith("final_layernorm"):
            encoder[rest.replace("final_layernorm", "after_norm" if n < first_tier else "tp_norm")] = value
        elif n < first_tier:
            encoder[f"encoders.{n - 1}.{rest}" if n else f"encoders0.0.{rest}"] = value
        else:
            encoder[f"tp_encoders.{n - first_tier}.{rest}"] = value
    for name in [name for name in encoder if ".linear_q." in name]:
        parts = [encoder.pop(name.replace("linear_q", f"linear_{part}")) for part in "qkv"]
        encoder[name.replace("linear_q", "linear_q_k_v")] = Unread.joined(parts)
    for name, value in Weights(checkpoint, r"(?:model\.)*multi_modal_projector\.").items():
        adaptor[_funasr_name(name).replace("layers.", "blocks.")] = value
    return {
        "audio_encoder_conf": {"attention_heads": audio.get("num_attention_heads")},
        "audio_adaptor_conf": {"attention_heads": projector.get("num_attention_heads")},
        "frontend_conf": {"n_mels": audio.get("num_mel_bins"), "lfr_m": audio.get("num_stacked_frames")},
    }


def _forward(model: Any, features: Tensor, options: Options) -> object:
    # The encoder scales its input in place.
    return model.audio_adaptor(*model.audio_encoder(features.clone(), sanm.lengths(features)))[0]


def load(checkpoint: Checkpoint) -> Upstream:
    from torch import nn

    encoder, adaptor = (
        Weights(checkpoint, rf"(?:model\.)*audio_{part}\.") for part in ("encoder", "adaptor")
    )
    is_transformers = any(".final_layernorm." in name for name in checkpoint.names)
    config = _from_transformers(checkpoint, encoder, adaptor) if is_transformers else checkpoint.config
    settings = sanm.encoder_settings(encoder, "", config.get("audio_encoder_conf"))
    (llm_dim, ffn_dim), blocks = adaptor["linear2.weight"].shape, adaptor.blocks("blocks")
    adaptor_settings = {
        "encoder_dim": settings["output_size"],
        "downsample_rate": adaptor["linear1.weight"].shape[1] // settings["output_size"],
        "ffn_dim": ffn_dim,
        "llm_dim": llm_dim,
        "n_layer": blocks,
    } | present(config.get("audio_adaptor_conf"), "attention_heads", "n_layer")
    input_size = len(encoder["encoders0.0.norm1.weight"])
    encoder_class = sanm.funasr("models.sense_voice.model").SenseVoiceEncoderSmall
    adaptor_class = sanm.funasr("models.llm_asr.adaptor").Transformer
    modules = {
        "audio_encoder": encoder.fill(lambda: encoder_class(input_size, **settings)),
        "audio_adaptor": adaptor.fill(lambda: adaptor_class(**adaptor_settings)),
    }
    sites = {
        **sanm.sites("audio_encoder", settings),
        "adaptor.linear1.out": Site("output", "audio_adaptor.linear1"),
        "adaptor.linear2.out": Site("output", "audio_adaptor.linear2"),
        **{f"adaptor.blocks.{n}.out": Site("output", f"audio_adaptor.blocks.{n}") for n in range(blocks)},
        "adaptor.out": Site("output", "audio_adaptor"),
    }
    front_end, spec = sanm.front_end(config.get("frontend_conf"), sanm.cmvn_file(checkpoint))
    return Upstream("funasr", nn.ModuleDict(modules), _forward, sites, front_end, spec, 1)


ARCHITECTURE = Architecture("funasr-nano", TAPS, load, sanm.INPUT)
