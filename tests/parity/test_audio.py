import av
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
        (lambda path: path.mkdir(), "holds no recordings"),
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


def encode(path, codec, rate, container=None):
    with av.open(str(path), "w", format=container) as file:
        stream = file.add_stream(codec, rate=rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.float32(np.outer([1.5, 0.5], tone(rate))), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.m4a", "aac", 44100),
        ("a.m4a", "alac", 16000),
        ("a.aac", "aac", 16000),
        ("a.mp4", "aac", 32000),
        ("a.opus", "libopus", 48000),
        ("a.webm", "libopus", 48000),
    ],
)
def test_what_phones_and_meetings_record_decodes_to_the_same_tone(tmp_path, name, codec, rate):
    samples = audio.decode(encode(tmp_path / name, codec, rate).rename(tmp_path / "ünï no suffix"))
    late = 1024 if name == "a.aac" else 0  # a bare stream cannot say what its coder added
    assert samples.dtype == np.float32 and 16000 <= len(samples) - late < 16600
    error = samples[late : late + 16000] - tone(16000)
    assert np.sqrt(np.mean(error[1000:-1000] ** 2)) < 0.03


def test_a_cut_recording_a_silent_film_and_a_playlist_are_refused(tmp_path):
    whole = encode(tmp_path / "a.m4a", "aac", 16000).read_bytes()
    (tmp_path / "cut.m4a").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "list").write_text("ffconcat version 1.0\nfile a.m4a\n")
    with av.open(str(tmp_path / "film.mp4"), "w") as file:
        stream = file.add_stream("mpeg4", rate=1, width=16, height=16)
        file.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode(None)])
    for name, words in (
        ("cut.m4a", "cannot be decoded"),
        ("list", "cannot be decoded"),
        ("film.mp4", "has no audio"),
    ):
        with pytest.raises(ParityError, match=f"{name} {words}"):
            audio.decode(tmp_path / name)
