"""The layers that the encoders share. Rows are time, and the last axis is channels."""

import math

import numpy as np

from .run import Run, changeable


class Layers(Run):
    epsilon, rms = 1e-5, False
    norms = ("norm_attn", "norm_ffn")

    @changeable
    def biased(self, name, x):
        bias = self.weight(f"{name}.bias")
        return x if bias is None else x + bias

    @changeable
    def linear(self, name, x):
        x = self.math.narrow_input(self.let("product input", x))
        product = self.math.product(x, self.math.narrow_weight(self.weight(f"{name}.weight")).T)
        return self.biased(name, self.let("product", product))

    @changeable
    def padded(self, x, widths):
        return np.pad(x, widths)

    def patches(self, x, kernel, stride):
        """[..., *axes, channels] to [..., *axes, channels, *kernel]"""
        axes = range(x.ndim - 1 - len(kernel), x.ndim - 1)
        widths = [(0, 0)] * axes[0] + [(size // 2, size // 2) for size in kernel] + [(0, 0)]
        x = self.padded(self.math.narrow(self.let("convolution input", x)), widths)
        every = np.lib.stride_tricks.sliding_window_view(x, kernel, tuple(axes))
        return every[(slice(None),) * axes[0] + (slice(None, None, stride),) * len(kernel)]

    def convolution(self, name, x, stride):
        kernel = self.let("kernel", self.weight(f"{name}.weight"))
        patches = self.patches(x, kernel.shape[2:], stride)
        y = self.math.product(patches.reshape(-1, kernel[0].size), kernel.reshape(len(kernel), -1).T)
        return self.biased(name, y.reshape(*patches.shape[: x.ndim - 1], -1))

    @changeable
    def activation(self, kind, x):
        if kind == "gelu":
            return x / 2 * (1 + self.math.erf(x / math.sqrt(2)))
        return x / (1 + self.math.exp(-x)) if kind == "silu" else np.maximum(x, 0)

    @changeable
    def standardised(self, x, epsilon):
        if self.let("rms", self.rms):
            return x / np.sqrt(self.math.mean(x * x) + epsilon)
        return (x - self.math.mean(x)) / np.sqrt(self.math.variance(x) + epsilon)

    @changeable
    def norm(self, name, x):
        x = self.standardised(x, self.let("epsilon", self.epsilon))
        return self.biased(name, x * self.let("gain", self.weight(f"{name}.weight")))

    def sinusoids(self, first, count, width):
        steps = self.let("rate steps", width // 2 - 1)
        rates = self.let("timescale", 10000) ** -(np.arange(width // 2) / steps)
        angles = np.outer(self.let("first position", first) + np.arange(count), rates)
        return np.float32(np.hstack(self.let("waves", [np.sin(angles), np.cos(angles)])))

    @changeable
    def split(self, x, heads):
        return x.reshape(len(x), heads, -1).swapaxes(0, 1)

    @changeable
    def joined(self, x):
        return x.swapaxes(0, 1).reshape(x.shape[1], -1)

    @changeable
    def visible(self, query, key):
        return True

    @changeable
    def mix(self, scores, v):
        return self.math.mix(scores, v)

    @changeable
    def attention(self, q, k, v):
        """Each is [heads, rows, channels]."""
        q, k, v = map(self.math.narrow, (q, k, v))
        scores = self.math.product(q, k.swapaxes(1, 2)) * self.let("scale", q.shape[-1] ** -0.5)
        if (visible := self.visible(*np.ogrid[: q.shape[1], : k.shape[1]])) is not True:
            scores = np.where(visible, scores, -np.inf)
        return self.joined(self.let("heads", self.mix(scores, v)))

    def attend(self, name, x):
        q, k, v = (self.split(self.linear(f"{name}.attn.{part}", x), self.heads) for part in "qkv")
        return self.linear(f"{name}.attn.out", self.attention(q, k, v))

    def feed_forward(self, name, x):
        return self.linear(f"{name}.ffn.fc2", self.activation(self.kind, self.linear(f"{name}.ffn.fc1", x)))

    @changeable
    def residual(self, norm, branch, x):
        y = branch(self.norm(norm, x))
        return x + y if x.shape == y.shape else y

    @changeable
    def block(self, name, x):
        x = self.residual(f"{name}.{self.norms[0]}", lambda h: self.attend(name, h), x)
        return self.residual(f"{name}.{self.norms[1]}", lambda h: self.feed_forward(name, h), x)

    def through_blocks(self, x, prefix=""):
        for tap, name in self.blocks(self.model).items():
            if tap.startswith(prefix):
                x = self.through(tap, self.block, name, x)
        return x

    def through(self, tap, layer, name, x):
        return self.step(tap, lambda x: layer(name, x), x)
