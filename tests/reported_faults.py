# ruff: noqa: E501
"""Faults from public reports, made in stand-in ports: transformers' own classes and functions, changed.

Run as a script, it prints the table in docs/results/any-model.md.
"""

import copy
import re

import numpy as np
import torch
import transformers as hf
from torch import nn
from transformers import audio_utils

import parity
from parity.inputs import audio

SMALL = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
SMALL |= {"initializer_range": 0.15, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
LLAMA3 |= {"original_max_position_embeddings": 64}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}
GEMMA3 = {
    "sliding_attention": PLAIN,
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
}
FAMILIES = {
    "mistral": GROUPED | {"sliding_window": 16},
    "modernbert": {"local_attention": 16, "cls_token_id": 2, "sep_token_id": 3},
    "phi": {"partial_rotary_factor": 0.5},
    "llama": GROUPED | {"rope_parameters": LLAMA3},
    "qwen2": GROUPED
    | {"rope_parameters": PLAIN | {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    "gemma2": GROUPED
    | {
        "attn_logit_softcapping": 5.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 42,
        "hidden_size": 96,
    },
    "gemma3_text": GROUPED | {"layer_types": list(GEMMA3), "rope_parameters": GEMMA3},
    "roberta": {},
    "bert": {},
    "wav2vec2": {"conv_dim": [32] * 7},
}
TAPPED = r".*(layers?\.\d|embeddings|embed_tokens|encoder\.layer_norm|^norm|\.norm)"


def seeded(family, **changes):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **copy.deepcopy(SMALL | FAMILIES[family] | changes))
    kind = hf.AutoModelForCausalLM if family == "gemma2" else hf.AutoModel
    more = {"add_pooling_layer": False} if family in ("bert", "roberta") else {}
    model = kind.from_config(config, attn_implementation="eager", **more).eval().requires_grad_(False)
    for vector in (each for each in model.parameters() if each.ndim == 1):
        vector += 0.2 * torch.randn_like(vector)
    model.config.use_cache = False
    return model


def taps_of(port, given):
    taps = {}
    for name, module in port.named_modules():
        if re.fullmatch(TAPPED, name) and not name.endswith("_embeddings"):
            module.register_forward_hook(
                lambda _, __, y, name=name: taps.update({name: (y[0] if type(y) is tuple else y).clone()})
            )
    result = port(**given)
    return taps | {"output": result}


def judged(family, change=None, given=None, **settings):
    """The port has other settings, is changed by a function, or is given other arguments."""
    model, port = seeded(family), seeded(family, **settings)
    random = torch.Generator().manual_seed(1)
    inputs = {"input_ids": torch.randint(4, 128, (1, 48), generator=random)}
    inputs = {"input_values": torch.randn(1, 8000, generator=random)} if family == "wav2vec2" else inputs
    if change:
        change(port)
    return parity.judge(model, inputs, taps_of(port, given(inputs) if given else inputs), details=False)


def rotating(turn):
    """A change by which each attention's queries and keys get `turn` in place of the model's own rotation."""

    def change(port):
        port.rotary_emb.inv_freq.zero_()
        for layer in port.layers:
            for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
                projection.register_forward_hook(lambda _, __, y: turn(y.unflatten(-1, (-1, 32))).flatten(-2))

    return change


def pairs(rates, first, second):
    def turn(x):
        angles = torch.arange(x.shape[1])[:, None, None] * rates
        a, b, x = x[..., first], x[..., second], x.clone()
        x[..., first], x[..., second] = (
            a * angles.cos() - b * angles.sin(),
            b * angles.cos() + a * angles.sin(),
        )
        return x

    return rotating(turn)


def falling(count, over, base=1e4):
    return base ** (-2 * torch.arange(count) / over)


def half_tables(port):
    port.rotary_emb.register_forward_hook(lambda _, __, tables: tuple(each.half().float() for each in tables))


def one_base(port):
    port.rotary_emb.sliding_attention_inv_freq = port.rotary_emb.full_attention_inv_freq


def rounded_scale(port):
    port.model.embed_tokens.embed_scale = port.model.embed_tokens.embed_scale.bfloat16().float()


def across_channels(port):
    norm = port.feature_extractor.conv_layers[0].layer_norm
    norm.forward = lambda x: nn.functional.layer_norm(x.mT, [32], norm.weight, norm.bias).mT


def norm_last(port):
    port.encoder.__class__ = hf.models.wav2vec2.modeling_wav2vec2.Wav2Vec2EncoderStableLayerNorm


def over_everything(port):
    norm = port.feature_projection.layer_norm
    norm.forward = lambda x: nn.functional.layer_norm(x, x.shape) * norm.weight + norm.bias


def first_norm_twice(port):
    for layer in port.encoder.layer:
        layer.output.LayerNorm = copy.deepcopy(layer.attention.output.LayerNorm)


class Projector(nn.Module):
    def __init__(self, late=False):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.linear, self.late = nn.RMSNorm(64, 1e-6, False), nn.Linear(64, 64, bias=False), late

    def forward(self, x):
        return self.norm(self.linear(x)) if self.late else self.linear(self.norm(x))


def projected_first():
    x = torch.randn(40, 64, generator=torch.Generator().manual_seed(1))
    return parity.judge(Projector(), x, {"output": Projector(late=True)(x)}, details=False)


def padding_in_the_convolution():
    torch.manual_seed(0)
    sizes = {name: SMALL[name] for name in list(SMALL)[1:6]}
    model = (
        hf.ParakeetEncoder(hf.ParakeetEncoderConfig(**sizes, subsampling_conv_channels=8))
        .eval()
        .requires_grad_(False)
    )
    inputs = {
        "input_features": torch.randn(1, 200, 80),
        "attention_mask": (torch.arange(200) < 150).long()[None],
    }
    port = copy.deepcopy(model)
    for layer in port.layers:
        layer.conv.forward = lambda x, own=layer.conv.forward, **unused: own(x)
    return parity.judge(model, inputs, taps_of(port, inputs), details=False)


def log_mel(scale="slaney", norm="slaney", periodic=True, fft=400, early=0):
    samples = audio.decode(audio.SPEECH)[16_000:48_000]
    bank = audio_utils.mel_filter_bank(fft // 2 + 1, 128, 0, 8000, 16000, norm, scale)
    window = audio_utils.window_function(400, "hann", periodic)
    padded = np.pad(samples, 200 + early, "reflect")[: len(samples) + 400]
    mel = audio_utils.spectrogram(
        padded, window, 400, 160, fft, 2.0, center=False, mel_filters=bank, log_mel="log10"
    )[:, :-1]
    dump = {"mel_in": (np.maximum(mel, mel.max() - 8).T + 4) / 4}
    return parity.run(
        arch="qwen3-asr", model="seeded", audio=samples, dump=dump, until="mel_in", details=False
    )


HALVES = slice(0, 8), slice(16, 24)
# The report, the fault, how it is made, and what a right cause says.
FAULTS = [
    ("microsoft/onnxruntime#25927", "a window one too wide", lambda: judged("mistral", sliding_window=17), "with 16 before it; upstream"),
    ("keras-team/keras-hub#2518", "a window's width taken for its radius", lambda: judged("modernbert", local_attention=32), "16 before it and 16 after it; up"),
    ("keras-team/keras-hub#2518", "one RoPE base for local and global layers", lambda: judged("modernbert", one_base), "base is 160000, not 10000"),
    ("vllm-project/vllm#44040", "a window one too narrow", lambda: judged("modernbert", local_attention=14), "7 before it and 7 after it; up"),
    ("vllm-project/vllm#44040", "RoPE's tables in f16", lambda: judged("modernbert", half_tables), "RoPE.*f16"),
    ("pie-project/pie#602", "partial RoPE with the whole head's rates and pairs", lambda: judged("phi", pairs(falling(8, 32), *HALVES)), "RoPE pairs.*whole head"),
    ("labscommunity/cascadia#69", "partial RoPE with the whole head's pairs", lambda: judged("phi", pairs(falling(8, 16), *HALVES)), "RoPE pairs.*whole head"),
    ("AI-Hypercomputer/maxtext#4615", "the partial rotary factor ignored", lambda: judged("phi", partial_rotary_factor=1.0), "RoPE turns 32 of"),
    ("apple/coreai-models#66", "proportional RoPE paired within its part", lambda: judged("qwen2", pairs(falling(4, 32), slice(0, 4), slice(4, 8))), "RoPE pairs.*within"),
    ("Blaizzy/mlx-vlm#1709", "no linear scaling in global layers", lambda: judged("gemma3_text", rope_parameters=GEMMA3 | {"full_attention": PLAIN | {"rope_theta": 1e6}}), "not scaled.* 8 times"),
    ("antonellof/ferrox#40", "the head's size as attention's scale", lambda: judged("gemma2", query_pre_attn_scalar=32), "scores are scaled by 1.145|q_proj is scaled by 1.145"),
    ("ml-explore/mlx-swift-examples#99", "no soft cap on attention", lambda: judged("gemma2", attn_logit_softcapping=None), "soft cap.*missing"),
    ("ggml-org/llama.cpp#8197", "no soft cap on the logits", lambda: judged("gemma2", final_logit_softcapping=None), "soft cap|activation is left out"),
    ("Lightning-AI/litgpt#1031", "no start token", lambda: judged("gemma2", given=lambda own: {"input_ids": own["input_ids"][:, 1:]}), "other tokens: the first is missing"),
    ("huggingface/transformers#29402", "the embedding's scale in bf16", lambda: judged("gemma2", rounded_scale), "output is scaled by 1.001"),
    ("Lightning-AI/litgpt#1031", "exact GELU for the tanh form", lambda: judged("gemma2", hidden_activation="gelu"), "erf form, not the tanh"),
    ("TransformerLensOrg/TransformerLens#910", "Llama 3's scaling by another factor", lambda: judged("llama", rope_parameters=LLAMA3 | {"factor": 8.0}), "RoPE.* 8 times, not 32"),
    ("NeuraLegion/shainet#111", "adjacent pairs, and no scaling", lambda: judged("llama", pairs(falling(16, 32, 5e5), slice(0, 32, 2), slice(1, 32, 2))), "(?=.*adjacent)(?=.*not scaled)"),
    ("Blaizzy/mlx-audio#959", "the last norm left out", lambda: judged("mistral", lambda port: setattr(port, "norm", nn.Identity())), "norm is left out|step is skipped"),
    ("CrispStrobe/CrispASR#246", "GroupNorm over the channels", lambda: judged("wav2vec2", across_channels), "sums over the channels of each frame"),
    ("CrispStrobe/CrispASR#246", "the encoder's norm after its layers", lambda: judged("wav2vec2", norm_last), "norm is left out|norm.* after the"),
    ("ml-explore/mlx#1636", "the first norm in the second's place", lambda: judged("bert", first_norm_twice), "has the weights of attention.output.LayerNorm"),
    ("speechbrain/speechbrain#1569", "LayerNorm over frames too", lambda: judged("wav2vec2", over_everything), "all frames and channels"),
    ("sbryngelson/ANEForge#257", "RoBERTa's positions from 0", lambda: judged("roberta", given=lambda own: own | {"position_ids": torch.arange(48)[None]}), "start at 0, not 2"),
    ("vllm-project/vllm#40095", "the norm after the projection", projected_first, "norm comes after"),
    ("pytorch/audio#4205", "padding in a Conformer's convolution", padding_in_the_convolution, "padding.*convolution"),
    ("Blaizzy/mlx-audio-swift#247", "HTK's scale and a symmetric window", lambda: log_mel("htk", periodic=False), "(?=.*HTK)(?=.*symmetric)"),
    ("second-state/cohere_transcribe_rs#4", "HTK's scale and frames 56 samples early", lambda: log_mel("htk", early=56), "(?=.*HTK)(?=.*56 samples early)"),
    ("paiml/whisper.apr#7", "a filter bank made afresh: HTK's, and not normalised", lambda: log_mel("htk", None), "(?=.*HTK)(?=.*not normalised)"),
    ("vade/OpenAI-Whisper-CoreML#1", "an FFT of 512", lambda: log_mel(fft=512), "FFT has 512"),
]  # fmt: skip


def outcome(make, right):
    report = make()
    if report.passed or not report.cause:
        return ("missed" if report.passed else "not named"), report.first_bad
    return ("named" if re.search(right, report.cause) else "wrongly named"), report.cause


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    print("| report | fault | outcome |\n| --- | --- | --- |")
    for source, fault, make, right in FAULTS:
        print(f"| {source} | {fault} | {': '.join(map(str, outcome(make, right)))} |", flush=True)
