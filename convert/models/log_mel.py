"""The log-mel front end that Whisper and Qwen3-ASR share."""

import numpy as np

from convert.checkpoint.containers import Array
from convert.checkpoint.settings import Settings
from convert.models import known
from convert.spec import Plan

RATE, FFT, HOP = 16000, 400, 160


def filterbank(mels: int) -> Array:
    """[mels, 201] triangles of equal area on Slaney's scale, which is linear up to 1 kHz (mel 15)."""
    octave = np.log(6.4) / 27
    scale = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / octave, mels + 2)
    edges = np.where(scale < 15, scale * 1000 / 15, 1000 * np.exp((scale - 15) * octave))[:, None]
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, RATE / 2, FFT // 2 + 1)
    triangles: Array = np.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre)).clip(0)
    return triangles * 2 / (high - low)  # type: ignore[no-any-return]


def extractor(plan: Plan) -> Settings:
    """The feature extractor's settings. Like transformers, prefer those that the processor's config holds."""
    for side in plan.checkpoint.sides:
        nested = side.json("processor_config.json") or {}
        if key := next((key for key in ("feature_extractor", "audio_processor") if nested.get(key)), None):
            return Settings.of(plan.checkpoint, "processor_config.json").section(key)
        if side.file("preprocessor_config.json"):
            break
    return Settings.of(plan.checkpoint, "preprocessor_config.json")


def describe(plan: Plan, mels: int, normalize: str, *, optional: bool) -> None:
    """`optional` says whether a file may leave the filterbank and the window out."""
    checkpoint = plan.checkpoint
    settings = extractor(plan)
    if plan.naming.name != "openai":  # that package's front end reads no file
        if not settings.values:
            checkpoint.note(
                f"no preprocessor config: the standard front end, with the weights' {mels} mel bins"
            )
        elif settings.values.get("feature_size") is not None:
            settings.size("feature_size", mels)
        settings.account(known.LOG_MEL)
    plan.put("stt.frontend", type="mel", window="hann_periodic", normalize=normalize, num_mels=mels)
    plan.put("stt.frontend", sample_rate=RATE, n_fft=FFT, win_length=FFT, hop_length=HOP, center=True)
    plan.put("stt.frontend", pad_mode="reflect", mel_norm="slaney", f_min=0.0, f_max=RATE / 2)
    plan.put("stt.frontend", dither=0.0, pre_emphasis=0.0)
    window = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(FFT) / FFT)
    plan.give("frontend.mel_filterbank", filterbank(mels), optional=optional)
    plan.give("frontend.window", window, optional=optional)


def put_span(plan: Plan, frames: int) -> None:
    """How much audio one window holds."""
    plan.put("stt.frontend", chunk_length=frames * HOP // RATE, n_samples=frames * HOP, nb_max_frames=frames)


def sinusoids(rows: int, width: int) -> Array:
    """Both models' position table: sines, then cosines."""
    angles = np.arange(rows)[:, None] * np.exp(-np.log(10000) * np.arange(width // 2) / (width // 2 - 1))
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


def preprocessor_config(mels: int) -> dict[str, object]:
    """What a seeded checkpoint's preprocessor_config.json holds."""
    return {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": mels,
        "n_fft": FFT,
        "hop_length": HOP,
        "chunk_length": 30,
        "n_samples": 480000,
        "nb_max_frames": 3000,
        "dither": 0.0,
    }
