"""Small random GGUFs of each architecture, with odd sizes, for tests of the engine that need no upstream."""

from dataclasses import dataclass, field

import gguf
import numpy as np

ARCHS = ("whisper", "qwen3-asr", "sensevoice", "funasr-nano", "qwen3-embedding")
SPEECH = ARCHS[:4]


@dataclass
class Model:
    """Keys and tensors that a test may edit before it writes them."""

    architecture: str
    keys: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def set(self, prefix, **keys):
        self.keys |= {f"{prefix}.{key}": value for key, value in keys.items()}

    def add(self, name, *shape, scale=1.0, mean=0.0):
        self.tensors[name] = self.random.standard_normal(shape, np.float32) * np.float32(scale) + np.float32(
            mean
        )

    def linear(self, name, *shape, bias=True):
        self.add(f"{name}.weight", *shape, scale=np.prod(shape[1:]) ** -0.5)
        if bias:
            self.add(f"{name}.bias", shape[0], scale=0.1)

    def norm(self, name, width, bias=True):
        self.add(f"{name}.weight", width, scale=0.1, mean=1.0)
        if bias:
            self.add(f"{name}.bias", width, scale=0.1)

    def feed_forward(self, name, width, hidden):
        self.norm(f"{name}.norm_ffn", width)
        self.linear(f"{name}.ffn.fc1", hidden, width)
        self.linear(f"{name}.ffn.fc2", width, hidden)

    def block(self, name, width, hidden, key_bias=True):
        self.norm(f"{name}.norm_attn", width)
        for part in ("q", "k", "v", "out"):
            self.linear(f"{name}.attn.{part}", width, width, bias=key_bias or part != "k")
        self.feed_forward(name, width, hidden)

    def write(self, path, type="f32", widen=False):
        """Matrices are stored as `type` where their rows allow it; with `widen`, those values as f32."""
        stored = gguf.GGMLQuantizationType[type.upper()]
        writer = gguf.GGUFWriter(path, self.architecture)
        adders = {
            bool: writer.add_bool,
            int: writer.add_uint32,
            float: writer.add_float32,
            str: writer.add_string,
            list: writer.add_array,
        }
        for key, value in self.keys.items():
            adders[value.__class__](key, value)
        for name, values in self.tensors.items():
            fits = values.ndim == 2 and values.shape[1] % gguf.GGML_QUANT_SIZES[stored][0] == 0
            if type == "f32" or not fits or "pos_emb" in name or "enc.embed" in name:
                writer.add_tensor(name, values)
            elif widen:
                writer.add_tensor(name, gguf.dequantize(gguf.quantize(values, stored), stored))
            else:
                writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def _log_mel(model, mels):
    model.set("stt.frontend", num_mels=mels, sample_rate=16000, n_fft=400, win_length=400, hop_length=160)


def whisper(width=96, heads=3, hidden=160, layers=2, mels=20, positions=150):
    model = Model("whisper")
    _log_mel(model, mels)
    model.set("stt.whisper.encoder", n_layers=layers, d_model=width, n_heads=heads, ffn_dim=hidden)
    model.set("stt.whisper.encoder", num_mel_bins=mels, max_source_positions=positions, activation="gelu")
    model.set("tokenizer.ggml", tokens=["a", "b"], token_type=[1, 1])
    model.linear("enc.conv.0", width, mels, 3)
    model.linear("enc.conv.1", width, width, 3)
    model.add("enc.pos_emb.weight", positions, width)
    for i in range(layers):
        model.block(f"enc.blocks.{i}", width, hidden, key_bias=False)
    model.norm("enc.final_norm", width)
    model.add("dec.token_embd.weight", 64, width)
    return model


def qwen3_asr(width=96, heads=2, hidden=160, layers=2, mels=28, channels=8, output=50):
    model = Model("qwen3_asr")
    _log_mel(model, mels)
    prefix = "stt.qwen3_asr.encoder"
    model.set(prefix, n_layers=layers, d_model=width, n_heads=heads, ffn_dim=hidden, num_mel_bins=mels)
    model.set(prefix, downsample_hidden=channels, output_dim=output, n_window=50, n_window_infer=800)
    for i in range(3):
        model.linear(f"enc.conv.{i}", channels, channels if i else 1, 3, 3)
    model.linear("enc.conv_out", width, channels * -(-mels // 8), bias=False)
    for i in range(layers):
        model.block(f"enc.blocks.{i}", width, hidden)
    model.norm("enc.ln_post", width)
    model.linear("enc.proj1", width, width)
    model.linear("enc.proj2", output, width)
    return model


def _sanm(architecture, width=96, heads=4, hidden=160, blocks=4, tp_blocks=2, mels=20):
    model = Model(architecture)
    model.set("stt.frontend", num_mels=mels, sample_rate=16000, win_length=400, hop_length=160)
    model.set("stt.frontend", lfr_m=7, lfr_n=6, normalize="none")
    prefix = f"stt.{architecture}.encoder"
    model.set(prefix, n_blocks=blocks, tp_blocks=tp_blocks, d_model=width, d_input=7 * mels)
    model.set(prefix, n_heads=heads, d_ff=hidden, kernel_size=11, sanm_shift=0)
    tiers = {"encoders0": 1, "encoders": blocks - 1, "tp_encoders": tp_blocks}
    for tier, count in tiers.items():
        for name in (f"enc.{tier}.{i}" for i in range(count)):
            source = 7 * mels if tier == "encoders0" else width
            model.norm(f"{name}.norm_attn", source)
            model.linear(f"{name}.attn.qkv", 3 * width, source)
            model.linear(f"{name}.attn.out", width, width)
            model.linear(f"{name}.attn.fsmn", width, 1, 11, bias=False)
            model.feed_forward(name, width, hidden)
    model.norm("enc.after_norm", width)
    model.norm("enc.tp_norm", width)
    return model


def sensevoice(width=96, mels=20, classes=101, **sizes):
    model = _sanm("sensevoice", width, mels=mels, **sizes)
    model.set("stt.frontend", normalize="per_feature")
    model.set("stt.sensevoice.special", lang_auto=0, lang_zh=3, lang_en=4, lang_yue=7, lang_ja=11)
    model.set("stt.sensevoice.special", lang_ko=12, lang_nospeech=13, withitn=14, woitn=15)
    model.add("frontend.cmvn.shift", 7 * mels, mean=-12.0)
    model.add("frontend.cmvn.scale", 7 * mels, scale=0.005, mean=0.15)
    model.add("enc.embed.weight", 16, 7 * mels)
    model.linear("ctc.head", classes, width)
    return model


def funasr_nano(width=96, output=64, output_heads=2, projector=128, joined=1, **sizes):
    model = _sanm("funasr_nano", width, **sizes)
    prefix = "stt.funasr_nano.adaptor"
    model.set(prefix, n_blocks=2, llm_dim=output, n_heads=output_heads, downsample_rate=joined)
    model.set(prefix, pre_ffn_dim=projector, block_ffn_dim=output // 4, layer_norm_eps=1e-12)
    model.linear("adaptor.linear1", projector, width * joined)
    model.linear("adaptor.linear2", output, projector)
    for i in range(2):
        model.block(f"adaptor.blocks.{i}", output, output // 4)
    return model


def qwen3_embedding(width=96, heads=4, head_width=32, hidden=160, layers=2, vocabulary=200):
    model = Model("qwen3")
    model.set(
        "qwen3", block_count=layers, context_length=4096, embedding_length=width, feed_forward_length=hidden
    )
    model.set("qwen3.attention", head_count=heads, head_count_kv=heads // 2, key_length=head_width)
    model.keys |= {"qwen3.attention.layer_norm_rms_epsilon": 1e-6, "qwen3.rope.freq_base": 1e6}
    model.add("token_embd.weight", vocabulary, width)
    queries, keys = heads * head_width, heads // 2 * head_width
    matrices = {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    matrices |= {"attn_output": (width, queries), "ffn_down": (width, hidden)}
    matrices |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width)}
    norms = {"attn_norm": width, "ffn_norm": width, "attn_q_norm": head_width, "attn_k_norm": head_width}
    for i in range(layers):
        for name, shape in matrices.items():
            model.linear(f"blk.{i}.{name}", *shape, bias=False)
        for name, size in norms.items():
            model.norm(f"blk.{i}.{name}", size, bias=False)
    model.norm("output_norm", width, bias=False)
    return model


def tiny(arch, **sizes):
    return globals()[arch.replace("-", "_")](**sizes)


def card_sized(arch, **sizes):
    """With the published models' head widths, 64 and 128, which a card has flash attention for."""
    heads = {"qwen3-embedding": {"head_width": 128}, "whisper": {"heads": 2}, "qwen3-asr": {"heads": 2}}
    adaptor = {"output": 128, "output_heads": 1} if arch == "funasr-nano" else {}
    return tiny(arch, width=128, hidden=256, **heads.get(arch, {"heads": 1}), **adaptor, **sizes)


def input_of(arch, seconds, seed=0):
    """Keyword arguments for `run`: noise of that length, or 20 tokens a second."""
    random = np.random.default_rng(seed)
    if arch == "qwen3-embedding":
        return {"tokens": random.integers(0, 200, max(1, round(20 * seconds)))}
    return {"samples": 0.1 * random.standard_normal(round(16000 * seconds), np.float32)}


def batch_of(arch, lengths):
    """Keyword arguments for `run_batch`; item i is `input_of(arch, lengths[i], seed=i)`."""
    inputs = [input_of(arch, seconds, seed) for seed, seconds in enumerate(lengths)]
    return {kind: [each[kind] for each in inputs] for kind in inputs[0]}


def distance(actual, expected):
    """Relative L2 error."""
    assert actual.shape == expected.shape
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64))
