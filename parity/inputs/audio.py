"""Decode audio once, to the 16 kHz mono float32 samples that both sides are given."""

from pathlib import Path

import numpy as np
import soundfile
import soxr

from dumps.format import Array
from dumps.front_end import SAMPLE_RATE
from parity.errors import ParityError

SPEECH = Path(__file__).parents[1] / "data" / "speech.flac"
MAX_SECONDS = 3 * 3600
_BLOCK_VALUES = 1 << 20
_PCM16 = 32768


def decode(path: Path) -> Array:
    try:
        with path.open("rb") as handle, soundfile.SoundFile(handle) as file:
            samples = _read(path, file)
    except OSError as error:
        raise ParityError(f"{path}: {error.strerror}.\nPass a WAV, FLAC, MP3 or Ogg file.") from error
    except soundfile.LibsndfileError as error:
        raise ParityError(
            f"{path} cannot be decoded as audio: {error.error_string}\nPass a whole WAV, FLAC, MP3 or Ogg file."
        ) from error
    return _checked(samples, str(path))


def from_array(samples: Array, name: str) -> Array:
    if samples.dtype.kind != "f" or sum(size != 1 for size in samples.shape) > 1:
        raise ParityError(
            f"{name} is {samples.dtype} of shape {list(samples.shape)}.\n"
            "Pass a vector of floats: mono, 16 kHz, full scale at 1."
        )
    with np.errstate(over="ignore"):
        return _checked(samples.astype(np.float32).reshape(-1), name)


def _checked(samples: Array, name: str) -> Array:
    if not len(samples):
        raise ParityError(f"{name} holds no samples.\nPass a recording that is not empty.")
    if not np.isfinite(samples).all():
        raise ParityError(f"{name} holds samples that are NaN or infinite.\nExport the recording again.")
    return samples


def _read(path: Path, file: soundfile.SoundFile) -> Array:
    """Block by block, since a header can promise any length."""
    resampler = (
        soxr.ResampleStream(file.samplerate, SAMPLE_RATE, 1) if file.samplerate != SAMPLE_RATE else None
    )
    frames = max(1, min(_BLOCK_VALUES // file.channels, 60 * file.samplerate))
    too_long = ParityError(f"{path} is longer than {MAX_SECONDS // 3600} hours.\nCut it into shorter files.")
    if MAX_SECONDS * file.samplerate < file.frames < 2**62:  # an unknown length reads as the largest integer
        raise too_long
    blocks, total = [], 0
    while True:
        block = file.read(frames, dtype="float32", always_2d=True).mean(axis=1, dtype=np.float32)
        last, total = not len(block), total + len(block)
        if total > MAX_SECONDS * file.samplerate:
            raise too_long
        blocks.append(resampler.resample_chunk(block, last) if resampler else block)
        if last:
            return np.concatenate(blocks)


def on_pcm16_grid(samples: Array) -> Array:
    return np.asarray(np.clip(np.round(samples * _PCM16), -_PCM16, _PCM16 - 1) / _PCM16, np.float32)


def write_wav(path: Path, samples: Array) -> None:
    """Losslessly: as 16-bit PCM, which every program reads, when that holds the samples, else as float."""
    if np.array_equal(on_pcm16_grid(samples), samples):
        soundfile.write(
            path, (samples * _PCM16).astype(np.int16), SAMPLE_RATE, subtype="PCM_16", format="WAV"
        )
    else:
        soundfile.write(path, samples, SAMPLE_RATE, subtype="FLOAT", format="WAV")
