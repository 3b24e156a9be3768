"""From samples to features: Whisper's log-mel, and Kaldi's filter bank with LFR and CMVN."""

import numpy as np

RATE, FRAME, HOP = 16000, 400, 160
WINDOWS = {
    "hann": lambda turn: 0.5 - 0.5 * np.cos(turn),
    "hamming": lambda turn: 0.54 - 0.46 * np.cos(turn),
    "povey": lambda turn: (0.5 - 0.5 * np.cos(turn)) ** 0.85,
}
MEL_SCALES = {  # from hertz, and back
    "htk": (lambda f: 1127 * np.log1p(f / 700), lambda m: 700 * np.expm1(m / 1127)),
    "slaney": (
        lambda f: np.minimum(f, 1000) * 0.015 + 27 * np.log(np.maximum(f, 1000) / 1000) / np.log(6.4),
        lambda m: np.minimum(m, 15) / 0.015 * 6.4 ** (np.maximum(m - 15, 0) / 27),
    ),
}
WHISPER = {
    "sample scale": 1,
    "remove dc": False,
    "pre-emphasis": 0,
    "window": "hann",
    "symmetric": False,
    "fft": 400,
    "mel scale": "slaney",
    "linear in mel": False,
    "unit area": True,
    "lowest": 0,
    "highest": 8000,
    "floor": 1e-10,
    "base": 10,
}
KALDI = WHISPER | {
    "sample scale": 32768,
    "remove dc": True,
    "pre-emphasis": 0.97,
    "window": "hamming",
    "symmetric": True,
    "fft": 512,
    "mel scale": "htk",
    "linear in mel": True,
    "unit area": False,
    "lowest": 20,
    "floor": 2.0**-23,
    "base": None,
}


def filters(recipe, count):
    to_mel, to_hertz = MEL_SCALES[recipe["mel scale"]]
    mels = np.linspace(to_mel(recipe["lowest"]), to_mel(recipe["highest"]), count + 2)
    hertz, bins = to_hertz(mels), np.fft.rfftfreq(recipe["fft"], 1 / RATE)
    corners, bins = (mels, to_mel(bins)) if recipe["linear in mel"] else (hertz, bins)
    bank = np.stack([np.interp(bins, corners[i : i + 3], [0, 1, 0]) for i in range(count)], 1)
    return np.float32(bank * 2 / (hertz[2:] - hertz[:-2]) if recipe["unit area"] else bank)


def log_energies(run, signal, recipe):
    recipe = {name: run.let(name, value) for name, value in recipe.items()}
    signal = run.let("signal", signal * recipe["sample scale"])
    frames = run.let("frames", np.lib.stride_tricks.sliding_window_view(signal, FRAME)[::HOP])
    if recipe["remove dc"]:
        frames = frames - run.math.mean(frames)
    frames = frames - recipe["pre-emphasis"] * np.concatenate([frames[:, :1], frames[:, :-1]], 1)
    window = WINDOWS[recipe["window"]](2 * np.pi * np.arange(FRAME) / (FRAME - recipe["symmetric"]))
    power = run.let("power", run.math.power_spectrum(frames * np.float32(window), recipe["fft"]))
    energies = run.math.product(power, filters(recipe, run.model["stt.frontend.num_mels"]))
    floored = np.maximum(run.let("energies", energies), recipe["floor"])
    return np.log10(floored) if recipe["base"] == 10 else np.log(floored)


def log_mel(run, samples, at_least):
    samples = run.let("samples", np.pad(samples, (0, max(0, run.let("at least", at_least) - len(samples)))))
    (before, first), (after, last) = (run.let(end, (FRAME // 2, "reflect")) for end in ("start", "end"))
    signal = np.concatenate([np.pad(samples, (before, 0), first)[:before], np.pad(samples, (0, after), last)])
    every = log_energies(run, signal, WHISPER)
    mel = every[: run.let("frame count", len(samples) // HOP)]
    peak = run.let("peak", lambda mel, every: mel.max())(mel, every)
    return (np.maximum(mel, peak - run.let("range", 8)) + run.let("shift", 4)) / run.let("divisor", 4)


def stacked_fbank(run, samples):
    mel = run.let("fbank", log_energies(run, run.let("samples", samples), KALDI))
    stack, skip = run.model["stt.frontend.lfr_m"], run.model["stt.frontend.lfr_n"]
    left = run.let("lfr left", (stack - 1) // 2)
    padded = np.pad(mel, ((left, stack), (0, 0)), run.let("lfr edges", "edge"))
    starts = run.let("lfr starts", lambda count: range(0, count, skip))(len(mel))
    x = np.stack([run.let("lfr window", padded[start : start + stack]).ravel() for start in starts])
    if (shift := run.weight("frontend.cmvn.shift")) is None:
        return x
    return run.let("cmvn", lambda x, shift, scale: (x + shift) * scale)(
        x, shift, run.weight("frontend.cmvn.scale")
    )
