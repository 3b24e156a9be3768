"""Float32 values, rounded to what a narrower type can hold."""

import numpy as np


def f32(x):
    return x


def f16(x):
    with np.errstate(over="ignore"):
        return x.astype(np.float16).astype(np.float32)


def bf16(x):
    bits = np.ascontiguousarray(x, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def int8(x, stored_scale=f32):
    """One scale a row."""
    scale = np.abs(x).max(-1, keepdims=True) / 127
    return np.rint(x / np.where(scale > 0, scale, 1)) * stored_scale(scale)


def q8(x):
    """ggml's Q8_0. Weights whose rows are not whole blocks of 32 are kept in f16, so their input is too."""
    return f16(x) if x.shape[-1] % 32 else int8(x.reshape(-1, 32), f16).reshape(x.shape)


# What each does to: a product's input; its weights; the input of convolutions and attention; a stored tap.
ROUNDINGS = {
    "f32": (f32, f32, f32, f32),
    "f16": (f16, f32, f16, f16),
    "bf16": (bf16, f32, bf16, bf16),
    "q8": (q8, f32, f16, f16),
    "int8": (int8, int8, f32, f16),
}
