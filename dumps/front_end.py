"""Our own front end: one function of many settings, which runs in float64.

Upstream's front ends run in float32 only and stay the judge. Ours gives their floor, and each of its
settings is something that a port can get wrong.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dumps.format import Array

SAMPLE_RATE = 16000


@dataclass(frozen=True)
class FrontEndSpec:
    """The defaults are Whisper's log-mel."""

    mels: int
    at_least: int = 0  # shorter input is zero-padded to this many samples
    gain: float = 1.0
    padding: str | None = "reflect"  # how centred frames are padded; None does not centre them
    frame: int = 400
    hop: int = 160
    extra_frames: int = -1
    dither: float = 0.0
    remove_dc: bool = False
    preemphasis: float = 0.0
    window: str = "hann"
    periodic: bool = True
    fft: int = 400
    power: float = 2.0
    mel_scale: str = "slaney"
    triangles: str = "Hz"
    unit_area: bool = True
    low: float = 0.0
    log_floor: float = 1e-10
    decades: float | None = 8.0  # log10 clamped to this range and rescaled; None is the natural log
    stack: int = 1
    stride: int = 1
    stack_edges: str = "edge"
    stack_centred: bool = True
    cmvn: Any = field(default=None, compare=False)  # [2, channels]: shift, then scale
    cmvn_times: int = 1

    def __call__(self, samples: Array, dtype: type[np.floating[Any]] = np.float64) -> Array:
        frames = self._frames(samples.astype(dtype))
        spectrum = np.abs(np.fft.rfft(frames * self._window().astype(dtype), self.fft)) ** self.power
        energy = np.maximum(spectrum @ self._filters().astype(dtype), self.log_floor)
        if self.decades is None:
            features = np.log(energy)
        else:
            log = np.log10(energy)
            features = (np.maximum(log, log.max() - self.decades) + 4) / 4
        features = self._stacked(features)
        for _ in range(self.cmvn_times if self.cmvn is not None else 0):
            features = (features + self.cmvn[0].astype(dtype)) * self.cmvn[1].astype(dtype)
        return features

    def _frames(self, x: Array) -> Array:
        x = np.pad(x, (0, max(self.at_least - len(x), 0))) * self.gain
        if self.padding:
            x = np.pad(x, self.frame // 2, self.padding)  # type: ignore[call-overload]
        frames: Array = sliding_window_view(x, self.frame)[:: self.hop]
        frames = frames[: max(len(frames) + self.extra_frames, 1)]
        if self.dither:
            frames = frames + self.dither * np.random.default_rng(0).normal(size=frames.shape).astype(x.dtype)
        if self.remove_dc:
            frames = frames - frames.mean(axis=1, keepdims=True)
        if self.preemphasis:
            frames = frames - self.preemphasis * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
        return frames

    def _window(self) -> Array:
        cosine = np.cos(2 * np.pi * np.arange(self.frame) / (self.frame - (not self.periodic)))
        hann = 0.5 - 0.5 * cosine
        return np.asarray({"hann": hann, "hamming": 0.54 - 0.46 * cosine, "povey": hann**0.85}[self.window])

    def _filters(self) -> Array:
        """[FFT bins, mels]"""
        to_mel, to_hz = (_slaney, _from_slaney) if self.mel_scale == "slaney" else (_htk, _from_htk)
        bins = np.fft.rfftfreq(self.fft, 1 / SAMPLE_RATE)[:, None]
        low, high = to_mel(np.array([self.low, SAMPLE_RATE / 2]))
        corners = np.linspace(low, high, self.mels + 2)
        hz = to_hz(corners)
        x, at = (bins, hz) if self.triangles == "Hz" else (to_mel(bins), corners)
        rising, falling = (x - at[:-2]) / (at[1:-1] - at[:-2]), (at[2:] - x) / (at[2:] - at[1:-1])
        filters: Array = np.maximum(np.minimum(rising, falling), 0)
        return filters * 2 / (hz[2:] - hz[:-2]) if self.unit_area else filters

    def _stacked(self, features: Array) -> Array:
        """Low frame rate: every `stride` frames, one row that joins `stack` neighbours."""
        before = (self.stack - 1) // 2 if self.stack_centred else 0
        padded = np.pad(features, ((before, self.stack), (0, 0)), self.stack_edges)  # type: ignore[call-overload]
        rows = np.arange(0, len(features), self.stride)[:, None] + np.arange(self.stack)
        return np.asarray(padded[rows].reshape(len(rows), -1))


_SLANEY_STEP = np.log(6.4) / 27


def _slaney(hz: Array) -> Array:
    return np.where(hz < 1000, hz * 0.015, 15 + np.log(np.maximum(hz, 1000) / 1000) / _SLANEY_STEP)


def _from_slaney(mel: Array) -> Array:
    return np.where(mel < 15, mel / 0.015, 1000 * np.exp((mel - 15) * _SLANEY_STEP))


def _htk(hz: Array) -> Array:
    return np.asarray(1127 * np.log1p(hz / 700))


def _from_htk(mel: Array) -> Array:
    return np.asarray(700 * np.expm1(mel / 1127))
