"""Decode audio once, to the 16 kHz mono float32 samples that both sides are given."""

import io
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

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
_FORMATS = "WAV, FLAC, MP3, Ogg, Opus, m4a, AAC, WebM or MP4"
_CONTAINERS = "mov,matroska,aac,ogg,amr,asf,caf,mpegts,avi"  # FFmpeg's names; mov is also m4a, MP4 and 3GP


def decode(path: Path) -> Array:
    """libsndfile reads the formats that it knows, so their samples never change. FFmpeg reads the rest."""
    try:
        with path.open("rb") as handle:
            try:
                file = soundfile.SoundFile(handle)
            except soundfile.LibsndfileError:
                handle.seek(0)
                return _checked(_read_container(path, handle), str(path))
            with file:
                return _checked(_read(path, file), str(path))
    except OSError as error:
        raise ParityError(f"{path}: {error.strerror}.\nPass a {_FORMATS} file.") from error
    except soundfile.LibsndfileError as error:
        raise _undecodable(path, error.error_string) from error


def _undecodable(path: Path, reason: object) -> ParityError:
    return ParityError(f"{path} cannot be decoded as audio: {reason}\nPass a whole {_FORMATS} file.")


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
    if MAX_SECONDS * file.samplerate < file.frames < 2**62:  # an unknown length reads as the largest integer
        raise _too_long(path)
    frames = max(1, min(_BLOCK_VALUES // file.channels, 60 * file.samplerate))
    blocks = (file.read(frames, dtype="float32", always_2d=True) for _ in itertools.count())
    return _mono(path, file.samplerate, itertools.takewhile(len, blocks))


def _read_container(path: Path, handle: BinaryIO) -> Array:
    """The first audio track. Playlists are not among the containers, so nothing but this file is opened."""
    import av

    try:
        with av.open(
            handle, "r", options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore"
        ) as container:
            if not container.streams.audio:
                raise ParityError(f"{path} has no audio track.\nPass a recording with sound.")
            frames = container.decode(container.streams.audio[0])
            if (first := next(frames, None)) is None:
                return np.empty(0, np.float32)
            floats = av.AudioResampler("fltp")  # this leaves the rate and the channels as they are
            converted = (
                each for frame in itertools.chain([first], frames) for each in floats.resample(frame)
            )
            return _mono(path, first.sample_rate, (frame.to_ndarray().T for frame in converted))
    except (av.FFmpegError, ValueError, OSError) as error:
        raise _undecodable(path, f"{getattr(error, 'strerror', None) or error}.") from error


def _mono(path: Path, rate: int, blocks: Iterable[Array]) -> Array:
    """Blocks of [samples, channels], mixed and brought to 16 kHz."""
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1) if rate != SAMPLE_RATE else None
    mixed = (block.mean(axis=1, dtype=np.float32) for block in blocks)
    pieces, total = [], 0
    for block in itertools.chain(filter(len, mixed), [np.empty(0, np.float32)]):
        if (total := total + len(block)) > MAX_SECONDS * rate:
            raise _too_long(path)
        pieces.append(resampler.resample_chunk(block, not len(block)) if resampler else block)
    return np.concatenate(pieces)


def _too_long(path: Path) -> ParityError:
    return ParityError(f"{path} is longer than {MAX_SECONDS // 3600} hours.\nCut it into shorter files.")


def on_pcm16_grid(samples: Array) -> Array:
    return np.asarray(np.clip(np.round(samples * _PCM16), -_PCM16, _PCM16 - 1) / _PCM16, np.float32)


def write_wav(path: Path, samples: Array) -> None:
    """Losslessly: as 16-bit PCM, which every program reads, when that holds the samples, else as float."""
    data = io.BytesIO()  # libsndfile would not say why a write failed
    if np.array_equal(on_pcm16_grid(samples), samples):
        soundfile.write(
            data, (samples * _PCM16).astype(np.int16), SAMPLE_RATE, subtype="PCM_16", format="WAV"
        )
    else:
        soundfile.write(data, samples, SAMPLE_RATE, subtype="FLOAT", format="WAV")
    try:
        path.write_bytes(data.getvalue())
    except OSError as error:
        raise ParityError(
            f"cannot write {path} for the engine: {error.strerror}.\nFree some space there, or set TMPDIR."
        ) from error
