"""Sums, products and special functions, each in the ways that honest engines compute them."""

import math

import numpy as np
import scipy.fft
import scipy.special

from .rounding import ROUNDINGS, f32

VARIATIONS = ("sequential-sums", "one-pass-variance", "naive-dft", "fast-functions", "online-softmax")
KEYS_AT_ONCE = 16


class Arithmetic:
    def __init__(self, rounding, stored, variations):
        if unknown := set(variations) - set(VARIATIONS):
            raise ValueError(f"no such variation: {unknown}")
        self.narrow_input, self.narrow_weight, self.narrow, store = ROUNDINGS[rounding]
        self.store, self._variations = store if stored else f32, variations

    def sum(self, x):
        if "sequential-sums" in self._variations:
            return np.cumsum(x, -1, np.float32)[..., -1:]
        return x.sum(-1, keepdims=True)

    def mean(self, x):
        return self.sum(x) / x.shape[-1]

    def variance(self, x):
        if "one-pass-variance" in self._variations:
            return np.maximum(self.mean(x * x) - self.mean(x) ** 2, 0)
        return self.mean((x - self.mean(x)) ** 2)

    def product(self, a, b):
        if "sequential-sums" not in self._variations:
            return a @ b
        b = np.ascontiguousarray(b)
        total = a[..., :1] * b[..., :1, :]
        for k in range(1, a.shape[-1]):
            total += a[..., k : k + 1] * b[..., k : k + 1, :]
        return total

    def exp(self, x):
        if "fast-functions" not in self._variations:
            return np.exp(x)
        n = np.rint(x.clip(-87, 88) * math.log2(math.e))
        r = x.clip(-87, 88) - n * 0.693359375 + n * 2.12194440e-4  # ln 2, in two parts
        series = polynomial(r, [1 / math.factorial(k) for k in range(7)])
        return np.where(x < -87, 0, np.ldexp(series, np.nan_to_num(n).astype(np.int32)))

    def erf(self, x):
        if "fast-functions" not in self._variations:
            return scipy.special.erf(x)
        t = 1 / (1 + 0.3275911 * np.abs(x))  # Abramowitz and Stegun, 7.1.26
        tail = polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
        return np.sign(x) * (1 - tail * self.exp(-x * x))

    def softmax(self, x):
        powers = self.exp(x - x.max(-1, keepdims=True))
        return powers / self.sum(powers)

    def mix(self, scores, values):
        """softmax(scores) @ values"""
        if "online-softmax" not in self._variations:
            return self.product(self.narrow(self.softmax(scores)), values)
        top, total, mixed = np.float32(-1e30), 0, 0
        for start in range(0, scores.shape[-1], KEYS_AT_ONCE):
            keys = slice(start, start + KEYS_AT_ONCE)
            before, top = top, np.maximum(top, scores[..., keys].max(-1, keepdims=True))
            powers, shrink = self.exp(scores[..., keys] - top), self.exp(before - top)
            total = total * shrink + self.sum(powers)
            mixed = mixed * shrink + self.product(self.narrow(powers), values[..., keys, :])
        return mixed / total

    def power_spectrum(self, frames, points):
        if "naive-dft" not in self._variations:
            spectrum = scipy.fft.rfft(frames, points)
            return spectrum.real**2 + spectrum.imag**2
        turns = np.outer(np.arange(frames.shape[1]), np.arange(points // 2 + 1)) % points
        waves = (np.float32(wave(2 * np.pi * turns / points)) for wave in (np.cos, np.sin))
        return sum(self.product(frames, wave) ** 2 for wave in waves)


def polynomial(x, coefficients):
    total = 0
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total
