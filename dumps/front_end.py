"""Our own front end: one function of many settings, which runs in float64.

Upstream's front ends run in float32 only and stay the judge. Ours gives their floor, and each of its
settings is something that a port can get wrong.
"""

from collections.abc import Callable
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
    fill: float | None = None  # the features are padded with this value, in place of the input with zeros
    gain: float = 1.0
    padding: str | None = "reflect"  # how centred frames are padded; None does not centre them
    end_padding: str | None = None  # where the end is padded otherwise than the start
    offset: int = 0  # samples by which every frame starts late
    snip_edges: bool = True  # Kaldi's; without it, frames are centred between hops
    frame: int = 400
    hop: int = 160
    extra_frames: int = -1
    dither: float = 0.0
    remove_dc: bool = False
    preemphasis: float = 0.0
    preemphasis_by_frame: bool = True
    window: str = "hann"
    periodic: bool = True
    fft: int = 400
    fft_angles_rounded: bool = False  # to float32, in a transform that halves its size as far as it can
    power: float = 2.0
    mel_scale: str = "slaney"
    triangles: str = "Hz"
    unit_area: bool = True
    low: float = 0.0
    high: float = SAMPLE_RATE / 2
    log_floor: float = 1e-10
    floor_added: bool = False
    other_logarithm: bool = False  # natural for base 10, or the reverse
    decades: float | None = 8.0  # log10 clamped to this range and rescaled; None is the natural log
    clamp_frames: int | None = None  # the maximum is that of so many frames, and not of all
    clamp_before_cut: bool = False
    rescaled: bool = True
    stack: int = 1
    stride: int = 1
    stack_edges: str = "edge"
    stack_centred: bool = True
    stack_whole: bool = False  # only rows whose frames are all there
    stack_by_channel: bool = False
    cmvn: Any = field(default=None, compare=False)  # [2, channels]: shift, then scale
    cmvn_times: int = 1
    cmvn_form: str = "shift-scale"

    def __call__(self, samples: Array, dtype: type[np.floating[Any]] = np.float64) -> Array:
        frames = self._frames(samples.astype(dtype))
        spectrum = np.abs(self._transform(frames * self._window().astype(dtype))) ** self.power
        features = self._logarithm(spectrum @ self._filters().astype(dtype))
        if self.fill is not None:
            missing = max(self.at_least // self.hop - len(features), 0)
            features = np.pad(features, ((0, missing), (0, 0)), constant_values=self.fill)
        features = self._stacked(features)
        for _ in range(self.cmvn_times if self.cmvn is not None else 0):
            features = _CMVN[self.cmvn_form](features, *self.cmvn.astype(dtype))
        return features

    def _transform(self, frames: Array) -> Array:
        if not self.fft_angles_rounded:
            return np.fft.rfft(frames, self.fft)
        matrix = _with_rounded_angles(self.fft)[: frames.shape[1], : self.fft // 2 + 1]
        return np.asarray(frames[:, : self.fft] @ matrix.astype(np.result_type(frames, np.complex64)))

    def _logarithm(self, energy: Array) -> Array:
        kept = max(len(energy) + self.extra_frames, 1)
        energy = energy if self.clamp_before_cut else energy[:kept]
        energy = energy + self.log_floor if self.floor_added else np.maximum(energy, self.log_floor)
        log: Array = np.log(energy) if (self.decades is None) != self.other_logarithm else np.log10(energy)
        if self.decades is None:
            return log[:kept]
        size = self.clamp_frames or len(log)
        parts = np.split(log, range(size, len(log), size))
        log = np.concatenate([np.maximum(part, part.max() - self.decades) for part in parts])[:kept]
        return (log + 4) / 4 if self.rescaled else log

    def _padded(self, x: Array) -> Array:
        x = np.pad(x, (0, max(self.at_least - len(x), 0) if self.fill is None else 0)) * self.gain
        if not self.preemphasis_by_frame:
            x = x - self.preemphasis * np.pad(x[:-1], (1, 0))
        before = after = self.frame // 2 if self.padding else 0
        start: Any = self.padding or "constant"
        if not self.snip_edges:
            before, start = (self.frame - self.hop) // 2, "symmetric"
            after = ((len(x) + self.hop // 2) // self.hop - 1) * self.hop + self.frame - before - len(x)
        before, after = before - self.offset, after + self.offset
        end: Any = self.end_padding or start
        head = np.pad(x, (max(before, 0), 0), start)[: max(before, 0)]
        x = np.concatenate([head, np.pad(x, (0, max(after, 0)), end)])
        return x[max(-before, 0) : len(x) + min(after, 0)]

    def _frames(self, x: Array) -> Array:
        x = self._padded(x)
        frames: Array = sliding_window_view(x, self.frame)[:: self.hop]
        if self.dither:
            frames = frames + self.dither * np.random.default_rng(0).normal(size=frames.shape).astype(x.dtype)
        if self.remove_dc:
            frames = frames - frames.mean(axis=1, keepdims=True)
        if self.preemphasis and self.preemphasis_by_frame:
            frames = frames - self.preemphasis * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
        return frames

    def _window(self) -> Array:
        cosine = np.cos(2 * np.pi * np.arange(self.frame) / (self.frame - (not self.periodic)))
        hann = 0.5 - 0.5 * cosine
        shapes = {"hann": hann, "hamming": 0.54 - 0.46 * cosine, "povey": hann**0.85, "flat": hann**0}
        return np.asarray(shapes[self.window])

    def _filters(self) -> Array:
        """[FFT bins, mels]"""
        to_mel, to_hz = (_slaney, _from_slaney) if self.mel_scale == "slaney" else (_htk, _from_htk)
        bins = np.fft.rfftfreq(self.fft, 1 / SAMPLE_RATE)[:, None]
        low, high = to_mel(np.array([self.low, self.high]))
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
        if self.stack_whole:
            rows = rows[: max(np.count_nonzero(rows[:, -1] < before + len(features)), 1)]
        stacked = padded[rows].swapaxes(1, 2) if self.stack_by_channel else padded[rows]
        return np.asarray(stacked.reshape(len(rows), -1))


_CMVN: dict[str, Callable[[Array, Array, Array], Array]] = {
    "shift-scale": lambda x, shift, scale: (x + shift) * scale,
    "scale-shift": lambda x, shift, scale: x * scale + shift,
    "subtract": lambda x, shift, scale: (x - shift) * scale,
    "divide": lambda x, shift, scale: (x + shift) / scale,
    "own": lambda x, shift, scale: (x - x.mean(axis=0)) / np.maximum(x.std(axis=0), 1e-5),
}
_SLANEY_STEP = np.log(6.4) / 27


def _with_rounded_angles(size: int) -> Array:
    """The transform as a [samples, bins] matrix. At an odd size its angles reach many turns, and lose digits."""
    steps = np.arange(size, dtype=np.float32)
    turns = np.float32(-2 * np.pi) * steps
    if size % 2:
        return np.asarray(np.exp(1j * (turns * steps[:, None] / size).astype(np.float64)))
    half = _with_rounded_angles(size // 2)
    odd = half * np.exp(1j * (turns[: size // 2] / size).astype(np.float64))
    return np.stack([np.hstack([half, half]), np.hstack([odd, -odd])], axis=1).reshape(size, size)


def _slaney(hz: Array) -> Array:
    return np.where(hz < 1000, hz * 0.015, 15 + np.log(np.maximum(hz, 1000) / 1000) / _SLANEY_STEP)


def _from_slaney(mel: Array) -> Array:
    return np.where(mel < 15, mel / 0.015, 1000 * np.exp((mel - 15) * _SLANEY_STEP))


def _htk(hz: Array) -> Array:
    return np.asarray(1127 * np.log1p(hz / 700))


def _from_htk(mel: Array) -> Array:
    return np.asarray(700 * np.expm1(mel / 1127))
