"""What SenseVoice and Fun-ASR-Nano share: funasr's SAN-M encoder and its Kaldi front end."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from convert.checkpoint import Checkpoint
from dumps.format import Array
from dumps.front_end import SAMPLE_RATE, FrontEndSpec
from dumps.loaders import configs
from dumps.taps import FIRST, LAST, MIDDLE, Tap
from dumps.upstream import AudioInput, Site, present, require
from dumps.weights import Weights

# One frame; two; the second and third stacked rows; the first row whose FSMN kernel covers only real rows.
INPUT = AudioInput((400, 560, 1200, 1360, 2320, 10000), shortest=400)
FRONT_END = Tap("frontend_out", "frontend.fbank.lfr.cmvn.out")

_PUBLISHED_FRONT_END = {"window": "hamming", "n_mels": 80, "lfr_m": 7, "lfr_n": 6}


def funasr(module: str) -> Any:
    return require(f"funasr.{module}", "'funasr[knf]'")


def lengths(features: Any) -> Any:
    import torch

    return torch.full(features.shape[:1], features.shape[1], device=features.device)


def taps(*output_aliases: str) -> tuple[Tap, ...]:
    def stack(name: str) -> Tap:
        aliases = {f"{name}_first": FIRST, f"{name}_mid": MIDDLE, f"{name}_last": LAST}
        return Tap(name + "_{n}_out", f"enc.{name}.{{n}}.out", aliases)

    return (
        Tap("embed_out", "enc.embed.out"),
        Tap("encoders0_0_out", "enc.encoders0.0.out", block=True),
        stack("encoders"),
        Tap("after_norm_out", "enc.after_norm.out"),
        stack("tp_encoders"),
        Tap("tp_norm_out", "enc.tp_norm.out", dict.fromkeys(output_aliases, LAST)),
    )


def sites(encoder: str, settings: Mapping[str, Any]) -> dict[str, Site]:
    modules = [
        "embed",
        "encoders0.0",
        *(f"encoders.{n}" for n in range(settings["num_blocks"] - 1)),
        "after_norm",
        *(f"tp_encoders.{n}" for n in range(settings["tp_blocks"])),
        "tp_norm",
    ]
    return {f"{name.replace('.', '_')}_out": Site("output", f"{encoder}.{name}") for name in modules}


def encoder_settings(weights: Weights, prefix: str, stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """The encoder's config; what it leaves out is read from the weights."""
    width, _, kernel = weights[f"{prefix}encoders0.0.self_attn.fsmn_block.weight"].shape
    derived = {
        "output_size": width,
        "kernel_size": kernel,
        "linear_units": len(weights[f"{prefix}encoders0.0.feed_forward.w_1.weight"]),
        "num_blocks": 1 + weights.blocks(f"{prefix}encoders"),
        "tp_blocks": weights.blocks(f"{prefix}tp_encoders"),
    }
    return derived | present(stored, *derived, "attention_heads", "sanm_shfit")


def cmvn_file(checkpoint: Checkpoint) -> Path | None:
    """The one that funasr finds; failing that, one that was copied from elsewhere or is the base's."""
    found = configs.funasr_paths(checkpoint).get("frontend_conf", {}).get("cmvn_file")
    return configs.inside(checkpoint, found) or checkpoint.cmvn_file()


def front_end(
    stored: Mapping[str, Any] | None, cmvn: Path | None
) -> tuple[Callable[[Array], Array], FrontEndSpec]:
    import torch

    settings = _PUBLISHED_FRONT_END | present(stored) | {"dither": 0.0, "cmvn_file": cmvn and str(cmvn)}
    module = funasr("frontends.wav_frontend").WavFrontend(**settings)
    if not funasr("utils.fbank")._HAS_TORCHAUDIO:
        require("kaldi_native_fbank", "kaldi-native-fbank")
    frame = module.frame_length * SAMPLE_RATE // 1000
    spec = FrontEndSpec(
        module.n_mels,
        gain=32768.0 if module.upsacle_samples else 1.0,
        padding=None,
        frame=frame,
        hop=module.frame_shift * SAMPLE_RATE // 1000,
        extra_frames=0,
        remove_dc=True,
        preemphasis=0.97,
        window=module.window,
        periodic=False,
        fft=1 << (frame - 1).bit_length(),
        mel_scale="htk",
        triangles="mel",
        unit_area=False,
        low=20.0,
        log_floor=2.0**-23,
        decades=None,
        stack=module.lfr_m,
        stride=module.lfr_n,
        cmvn=None if module.cmvn is None else module.cmvn.numpy(),
    )
    return lambda pcm: module(torch.tensor(pcm)[None], [len(pcm)])[0][0].numpy(), spec
