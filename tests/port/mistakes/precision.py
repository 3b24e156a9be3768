"""Rounding that the engine does not declare."""

import gguf
import numpy as np

from ..rounding import bf16, f16, q8
from .formulas import activation, tanh_gelu
from .layout import matrix


def matrices_in_bf16(run, honest, name):
    weight = honest(name)
    return bf16(weight) if np.ndim(weight) == 2 else weight


def gelu_table(x):
    return np.where(x <= -10, 0, np.where(x >= 10, x, f16(tanh_gelu(f16(x)))))


def squares_in_f16(run, honest, x, epsilon):
    x = x if run.rms else x - x.mean(-1, keepdims=True)
    return x / np.sqrt(f16(f16(x) ** 2).mean(-1, keepdims=True) + epsilon)


def mixed_in_f16(run, honest, scores, values):
    top, total, mixed = np.float32(-1e30), 0, 0
    for key in range(scores.shape[-1]):
        score = scores[..., key, None]
        before, top = top, np.maximum(top, score)
        power, shrink = np.exp(score - top), np.exp(before - top)
        total, mixed = total * shrink + power, f16(mixed * shrink + power * values[:, key, None])
    return mixed / total


Q8_0 = gguf.GGMLQuantizationType.Q8_0
ATTENTION = {"attention": lambda run, honest, q, k, v: honest(f16(q), f16(k), f16(v))}

MISTAKES = {
    "weight-quantized": matrix(lambda w: gguf.dequantize(gguf.quantize(w, Q8_0), Q8_0)),
    "weights-rounded": {"weight": matrices_in_bf16},
    "tap-rounded": {"output": f16},
    "convolution-input-rounded": {"convolution input": f16},
    "convolution-in-f16": {"convolution input": f16, "kernel": f16},
    "product-input-in-f16": {"product input": f16},
    "product-input-in-bf16": {"product input": bf16},
    "product-input-in-q8": {"product input": q8},
    "keys-and-values-rounded": {"attention": lambda run, honest, q, k, v: honest(q, f16(k), f16(v))},
    "attention-rounded": ATTENTION,
    "attention-sums-in-f16": ATTENTION | {"mix": mixed_in_f16},
    "activations-rounded": ATTENTION | {"product input": f16, "convolution input": f16},
    "gelu-table": activation(gelu_table),
    "f16-accumulation": {"product": f16},
    "f16-norm": {"standardised": squares_in_f16},
}
