import numpy as np
import pytest
import soundfile
from command_line import seeded, wav

from parity.errors import ParityError
from parity.inputs import audio


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "tolerance"),
    [
        *(("a.wav", subtype, 16000, 1e-4) for subtype in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
        *(("a.wav", subtype, 8000, 2e-2) for subtype in ("PCM_U8", "ULAW", "ALAW")),
        ("a.flac", "PCM_24", 44100, 1e-4),
        ("a.ogg", "VORBIS", 48000, 5e-2),
        ("a.mp3", "MPEG_LAYER_III", 22050, 5e-2),
    ],
)
@pytest.mark.parametrize("gains", [[1.0], [1.5, 0.5]], ids=["mono", "stereo"])
def test_any_format_and_rate_decodes_to_the_same_tone(tmp_path, name, subtype, rate, tolerance, gains):
    soundfile.write(tmp_path / name, np.outer(tone(rate), gains), rate, subtype)
    samples = audio.decode((tmp_path / name).rename(tmp_path / "ünï no suffix"))
    assert (samples.dtype, samples.shape) == (np.float32, (16000,))
    assert np.abs(samples - tone(16000))[1000:-1000].max() < tolerance


def test_long_audio_is_resampled_without_seams(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(44100, 70), 44100, "FLOAT")
    assert np.abs(audio.decode(tmp_path / "a.wav") - tone(16000, 70))[1000:-1000].max() < 1e-4


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "directory"),
        (lambda path: path.touch(), "cannot be decoded"),
        (lambda path: path.write_text("not audio"), "cannot be decoded"),
        (lambda path: wav(path, np.zeros(0)), "no samples"),
        (lambda path: wav(path, np.zeros(399)), "at least 400"),
        (lambda path: soundfile.write(path, np.full(900, np.nan), 16000, "FLOAT"), "NaN"),
        (lambda path: soundfile.write(path, np.zeros(20000), 1), "longer than 3 hours"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_audio_gets_one_message_that_names_it(tmp_path, make, words):
    make(tmp_path / "bad.wav")
    assert seeded("sensevoice", "--audio", tmp_path / "bad.wav").refused("bad.wav", words)


def test_mutated_audio_decodes_or_is_refused(tmp_path):
    random, refusals = np.random.default_rng(0), 0
    for name in ("a.wav", "a.flac", "a.ogg"):
        whole = wav(path := tmp_path / name, tone(16000, 0.1)).read_bytes()
        for _ in range(60):
            data = bytearray(whole)
            data[random.integers(64)] = random.integers(256)
            path.write_bytes(data)
            try:
                assert np.isfinite(audio.decode(path)).all()
            except ParityError:
                refusals += 1
    assert refusals > 20


@pytest.mark.parametrize(("scale", "subtype"), [(1, "PCM_16"), (0.3, "FLOAT")])
def test_a_users_program_gets_the_very_same_samples(tmp_path, speech, scale, subtype):
    audio.write_wav(tmp_path / "a.wav", speech * scale)
    assert soundfile.info(tmp_path / "a.wav").subtype == subtype
    assert np.array_equal(audio.decode(tmp_path / "a.wav"), speech * scale)
