"""The five architectures. `blocks` maps the tap of each block that keeps its width to its name in the file."""

import math

import numpy as np

from .front_ends import log_mel, stacked_fbank
from .layers import Layers
from .run import changeable


def numbered(tap, name, count):
    return {tap.format(n): f"{name}.{n}" for n in range(count)}


class Whisper(Layers):
    kind = "gelu"

    @staticmethod
    def blocks(model):
        return numbered("block_{}_out", "enc.blocks", model.encoder("n_layers"))

    def encode(self, samples):
        self.heads, window = self.model.encoder("n_heads"), self.model["stt.frontend.n_samples"]
        if len(samples) > window:
            raise ValueError("the port takes one window of audio")
        x = self.step("mel_in", lambda x: log_mel(self, x, window), np.float32(samples))
        x = self.step("conv1_out", lambda x: self.activation("gelu", self.convolution("enc.conv.0", x, 1)), x)
        x = self.step("conv2_out", lambda x: self.activation("gelu", self.convolution("enc.conv.1", x, 2)), x)
        table = self.step("pos_emb", self.position_table, x)
        x = self.step("embed_out", lambda x: x[: len(table)] + self.let("positions", table), x)
        self.through("final_out", self.norm, "enc.final_norm", self.through_blocks(x))

    @changeable
    def position_table(self, x):
        return self.weight("enc.pos_emb.weight")[: len(x)]


class Qwen3Asr(Layers):
    kind, blocks = "gelu", staticmethod(Whisper.blocks)

    def encode(self, samples, attention="full"):
        self.heads, self.chunk = self.model.encoder("n_heads"), 2 * self.model.encoder("n_window")
        self.windowed = attention == "windowed"
        mel = self.step("mel_in", lambda x: log_mel(self, x, 8000), np.float32(samples))
        x = self.step("subsample_out", self.subsample, mel)
        x = self.step("pos_add_out", lambda x: self.positioned(x, len(mel)), x)
        x = self.through("ln_post_out", self.norm, "enc.ln_post", self.through_blocks(x))
        self.step("proj_out", self.projection, x)

    @changeable
    def chunks(self, mel, size):
        return np.pad(mel, ((0, -len(mel) % size), (0, 0))).reshape(-1, size, mel.shape[1])

    def convolved(self, chunks):
        x = chunks.swapaxes(1, 2)[..., None]  # [chunk, frequency, time, channel]
        for n in range(3):
            x = self.activation("gelu", self.convolution(f"enc.conv.{n}", x, 2))
        x = x.transpose(self.let("flatten", (0, 2, 3, 1)))
        return self.linear("enc.conv_out", x.reshape(*x.shape[:2], -1))

    @changeable
    def subsample(self, mel):
        return self.convolved(self.chunks(mel, self.chunk))

    def positioned(self, x, frames):
        kept = frames // self.chunk * x.shape[1] + math.ceil(frames % self.chunk / 8)
        x = x + self.let("positions", self.chunk_positions(*x.shape))
        return x.reshape(-1, x.shape[-1])[: self.let("kept rows", kept)]

    @changeable
    def chunk_positions(self, chunks, rows, width):
        return self.sinusoids(0, rows, width)

    @changeable
    def visible(self, query, key):
        rows = self.model.encoder("n_window_infer") // self.chunk * math.ceil(self.chunk / 8)
        return query // rows == key // rows if self.let("windowed", self.windowed) else True

    def projection(self, x):
        return self.linear("enc.proj2", self.activation("gelu", self.linear("enc.proj1", x)))


class Sanm(Layers):
    kind = "relu"

    @staticmethod
    def blocks(model):
        first = numbered("encoders_{}_out", "enc.encoders", model.encoder("n_blocks") - 1)
        return first | numbered("tp_encoders_{}_out", "enc.tp_encoders", model.encoder("tp_blocks"))

    def features(self, samples):
        return self.step("frontend_out", lambda x: stacked_fbank(self, x), np.float32(samples))

    def encoded(self, x):
        self.heads = self.model.encoder("n_heads")
        x = self.through(
            "encoders0_0_out", self.block, "enc.encoders0.0", self.step("embed_out", self.embed, x)
        )
        x = self.through("after_norm_out", self.norm, "enc.after_norm", self.through_blocks(x, "encoders"))
        return self.through("tp_norm_out", self.norm, "enc.tp_norm", self.through_blocks(x, "tp_encoders"))

    def embed(self, x):
        scale = self.let("input scale", math.sqrt(self.model.encoder("d_model")))
        return x * scale + self.let("positions", self.sinusoids(1, *x.shape))

    @changeable
    def memory(self, name, v):
        kernel = self.let("kernel", self.weight(f"{name}.weight"))[:, 0]
        return v + self.math.sum(self.patches(v, kernel.shape[1:], 1) * kernel)[..., 0]

    def attend(self, name, x):
        if name.startswith("adaptor"):
            return super().attend(name, x)
        q, k, v = np.split(self.linear(f"{name}.attn.qkv", x), 3, 1)
        mixed = self.attention(*(self.split(part, self.heads) for part in (q, k, v)))
        return self.linear(f"{name}.attn.out", mixed) + self.memory(f"{name}.attn.fsmn", v)


class SenseVoice(Sanm):
    def encode(self, samples, language="auto", itn=False):
        features = self.features(samples)
        prefixes = [
            self.step("prefix_lid", self.prefix, [f"lang_{language}"]),
            self.step("prefix_event_emo", self.prefix, ["event_speech", "emotion_neutral"]),
            self.step("prefix_textnorm", self.prefix, ["withitn" if itn else "woitn"]),
        ]
        x = self.step("input_with_prefix", lambda x: np.vstack([*prefixes, x]), features)
        x = self.through("ctc_logits", self.linear, "ctc.head", self.encoded(x))
        self.step("ctc_log_probs", self.log_softmax, x)

    def prefix(self, names):
        rows = [self.model[f"stt.sensevoice.special.{self.let('prefix', name)}"] for name in names]
        return self.weight("enc.embed.weight")[rows]

    @changeable
    def log_softmax(self, x):
        x = x - x.max(-1, keepdims=True)
        return x - np.log(self.math.sum(self.math.exp(x)))


class FunAsrNano(Sanm):
    @staticmethod
    def blocks(model):
        count = model["stt.funasr_nano.adaptor.n_blocks"]
        return Sanm.blocks(model) | numbered("adaptor.blocks.{}.out", "adaptor.blocks", count)

    def encode(self, samples):
        x = self.encoded(self.features(samples))
        self.heads, self.epsilon, joined = (
            self.model[f"stt.funasr_nano.adaptor.{key}"]
            for key in ("n_heads", "layer_norm_eps", "downsample_rate")
        )
        x = np.pad(x, ((0, -len(x) % joined), (0, 0))).reshape(-1, joined * x.shape[1])
        x = self.through("adaptor.linear1.out", self.linear, "adaptor.linear1", x)
        x = self.step(
            "adaptor.linear2.out", lambda x: self.linear("adaptor.linear2", self.activation("relu", x)), x
        )
        self.step("adaptor.out", np.copy, self.through_blocks(x, "adaptor"))


class Qwen3Embedding(Layers):
    rms, norms = True, ("attn_norm", "ffn_norm")

    @staticmethod
    def blocks(model):
        return numbered("block_{}_out", "blk", model["qwen3.block_count"])

    def encode(self, ids):
        self.epsilon = self.model["qwen3.attention.layer_norm_rms_epsilon"]
        x = self.step("embed_out", lambda ids: self.weight("token_embd.weight")[ids], np.asarray(ids))
        self.through("hidden_states", self.norm, "output_norm", self.through_blocks(x))

    @changeable
    def rope(self, x):
        half, base = x.shape[-1] // 2, self.let("rope base", self.model["qwen3.rope.freq_base"])
        angles = np.outer(np.arange(x.shape[1]), base ** -(np.arange(half) / half))
        cos, sin, y = np.float32(np.cos(angles)), np.float32(np.sin(angles)), np.empty_like(x)
        a, b = self.let("rope pairs", (np.s_[..., :half], np.s_[..., half:]))
        y[a], y[b] = x[a] * cos - x[b] * sin, x[b] * cos + x[a] * sin
        return y

    @changeable
    def normed_and_turned(self, name, x):
        return self.rope(self.norm(name, x))

    @changeable
    def shared(self, x, heads):
        return x.repeat(heads // len(x), 0)

    @changeable
    def visible(self, query, key):
        return key <= query

    def attend(self, name, x):
        heads, fewer = self.model["qwen3.attention.head_count"], self.model["qwen3.attention.head_count_kv"]
        q, k, v = (
            self.split(self.linear(f"{name}.attn_{p}", x), heads if p == "q" else fewer) for p in "qkv"
        )
        q, k = (
            self.normed_and_turned(f"{name}.attn_q_norm", q),
            self.normed_and_turned(f"{name}.attn_k_norm", k),
        )
        return self.linear(
            f"{name}.attn_output", self.attention(q, self.shared(k, heads), self.shared(v, heads))
        )

    def feed_forward(self, name, x):
        gate = self.activation("silu", self.linear(f"{name}.ffn_gate", x))
        return self.linear(f"{name}.ffn_down", gate * self.linear(f"{name}.ffn_up", x))


ENCODERS = {
    "whisper": Whisper,
    "qwen3_asr": Qwen3Asr,
    "sensevoice": SenseVoice,
    "funasr_nano": FunAsrNano,
    "qwen3": Qwen3Embedding,
}
