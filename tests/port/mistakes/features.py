"""Mistakes in the front ends, and in options."""

import numpy as np


def unsnipped(signal):
    count = (len(signal) + 80) // 160
    return np.pad(signal, (120, 400), "symmetric")[: (count - 1) * 160 + 400]


def emphasised(signal):
    return np.concatenate([signal[:1], signal[1:] - 0.97 * signal[:-1]])


def dithered(frames):
    return frames + np.random.default_rng(0).standard_normal(frames.shape, np.float32)


def cmvn(form):
    return {"cmvn": lambda honest: form}


def ends(start, end):
    return {"start": start, "end": end}


MISTAKES = {
    "zero-padding": ends((200, "constant"), (200, "constant")),
    "end-padding": {"end": (200, "constant")},
    "edge-padding": ends((200, "symmetric"), (200, "symmetric")),
    "features-padded": {"at least": 0, "output": lambda mel: np.pad(mel, ((0, 3000 - len(mel)), (0, 0)))},
    "audio-not-padded": {"at least": 0},
    "audio-padded": {"at least": 48000},
    "frames-not-centred": ends((0, "constant"), (0, "constant")),
    "frames-centred": {"signal": lambda signal: np.pad(signal, 200, "reflect")},
    "edges-not-snipped": {"signal": unsnipped},
    "frame-offset": ends((120, "reflect"), (280, "reflect")),
    "window-symmetry": {"symmetric": lambda symmetric: not symmetric},
    "window-shape": {"window": {"hann": "hamming", "hamming": "povey"}.get},
    "mel-scale": {"mel scale": {"slaney": "htk", "htk": "slaney"}.get},
    "mel-triangles": {"linear in mel": lambda linear: not linear},
    "filter-area": {"unit area": lambda unit: not unit},
    "lowest-frequency": {"lowest": lambda hertz: 20 - hertz},
    "highest-frequency": {"highest": 7600},
    "fft-size": {"fft": {400: 512, 512: 400}.get},
    "magnitude-spectrum": {"power": np.sqrt},
    "frame-count": {"frame count": lambda count: count + 1},
    "sample-scale": {"sample scale": {1: 32768, 32768: 1}.get},
    "log-floor": {"floor": 1e-5},
    "log-floor-added": {"floor": 0, "energies": lambda energies: energies + 1e-10},
    "logarithm-base": {"base": {10: None, None: 10}.get},
    "rescaling-missing": {"shift": 0, "divisor": 1},
    "clamp-by-pieces": {"peak": lambda honest: lambda mel, every: mel.max(1, keepdims=True)},
    "clamp-before-cut": {"peak": lambda honest: lambda mel, every: every.max()},
    "clamp-missing": {"range": np.inf},
    "clamp-range": {"range": 7},
    "pre-emphasis": {"pre-emphasis": lambda factor: 0.97 - factor},
    "pre-emphasis-of-the-signal": {"pre-emphasis": 0, "signal": emphasised},
    "dc-removal": {"remove dc": lambda removed: not removed},
    "cmvn-skipped": cmvn(lambda x, shift, scale: x),
    "cmvn-twice": cmvn(lambda x, shift, scale: ((x + shift) * scale + shift) * scale),
    "cmvn-form": cmvn(lambda x, shift, scale: x * scale + shift),
    "lfr-edges": {"lfr edges": "constant"},
    "lfr-offset": {"lfr left": 0},
    "lfr-unpadded": {"lfr left": 0, "lfr starts": lambda honest: lambda count: range(0, count - 6, 6)},
    "lfr-order": {"lfr window": np.transpose},
    "dither": {"frames": dithered},
    "attention-option": {"windowed": True},
    "language-option": {"prefix": lambda name: name.replace("lang_auto", "lang_zh")},
    "itn-option": {"prefix": lambda name: name.replace("woitn", "withitn")},
}
