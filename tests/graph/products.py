"""Heavy nodes at real types and sizes, on inputs that are hard on rounding."""

import numpy as np
from graph.real_ggml import call

QUANTIZED = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q4_k", "q6_k", "iq4_nl", "mxfp4")
TYPES = ("f32", "f16", "bf16", *QUANTIZED)
INPUTS = ("normal", "outliers", "constant", "silence", "positive", "tiny", "alike", "waves")


def hard(g, kind, *shape):
    values = g.rng.normal(size=shape)
    if kind == "outliers":
        values[..., g.rng.integers(0, shape[-1], 2)] *= 300
        values[..., 0, :] *= 8
    elif kind == "constant":
        values = values[..., :1] * np.ones(shape[-1])
    elif kind == "silence":
        values[..., ::2, :] = 0
        values[..., 1::4, :] = -1.5
    elif kind == "positive":
        values = 3 + np.abs(values) / 30
    elif kind == "tiny":
        values *= 10.0 ** g.rng.uniform(-12, -3, (*shape[:-1], 1))
    elif kind == "alike":  # nearly of rank one
        values = values[..., :1, :] * (1 + values[..., :1] / 10) + values / 100
    elif kind == "waves":  # long runs of one sign, which cancel
        values = np.sin(np.arange(shape[-1]) * 2 * np.pi / shape[-1] * g.rng.integers(1, 3, (*shape[:-1], 1)))
    return values


def product(g, type, kind="normal", rows=70, width=512, outputs=96, weights="normal", repacked=False):
    weight = g.holding(hard(g, weights, outputs, width) / 16, type, repacked)
    return g.mul_mat(weight, g.holding(hard(g, kind, rows, width)))


def attention(g, type, kind="normal", queries=40, keys=256, scale=0.125, masked=False, sinks=False):
    q = g.holding(hard(g, "normal" if kind == "outliers" else kind, 4, queries, 64))
    k, v = (g.holding(hard(g, kind, 2, keys, 64), type) for _ in range(2))
    seen = np.tri(-(-queries // 64) * 64, keys, keys - queries - 9, dtype=bool)
    mask = g.holding(np.where(seen, 0, -np.inf), "f16") if masked else None
    result = g.flash_attn_ext(q, k, v, mask, scale, 0.0, 0.0)
    call("flash_attn_ext_add_sinks", result, g.normal(4) if sinks else None)
    return result
