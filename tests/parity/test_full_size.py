"""Opt-in: `make test-slow` and `make test-published`."""

import gc

import pytest
from command_line import ARCHITECTURES, SPEECH_ARCHITECTURES, reported, wav

import convert


@pytest.fixture(autouse=True)
def free_the_last_reference():
    """A hooked model is a cycle of references, and a full-size one holds gigabytes."""
    gc.collect()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "flash"), [("base", "--flash"), ("base", "--no-flash"), ("small", "--flash")]
)
def test_larger_whispers_pass(size, flash):
    outcome = reported("run", "--arch", "whisper", "--model", f"openai/whisper-{size}", flash, "--details")
    assert outcome.status == 0, outcome.out
    assert outcome.rows["final_out"]["accumulated"] < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("arch", SPEECH_ARCHITECTURES[1:])
@pytest.mark.parametrize("seconds", [0.3, 11, 65])
def test_full_size_seeded_encoders_pass(arch, seconds, speech, tmp_path):
    audio = wav(tmp_path / "clip.wav", speech, seconds)
    outcome = reported("run", "--arch", arch, "--model", "seeded-full", "--audio", audio)
    assert outcome.status == 0, outcome.out


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
def test_the_full_size_seeded_text_encoder_passes(engine):
    lengths = (f"--signal=tokens:{length}" for length in (1, 7, 512))
    outcome = reported(
        "run", "--arch", "qwen3-embedding", "--model", "seeded-full", "--engine", engine, *lengths
    )
    assert outcome.status == 0, outcome.out


@pytest.mark.published
@pytest.mark.parametrize("arch", ARCHITECTURES[1:])
def test_the_published_checkpoint_passes(arch):
    try:
        convert.open_source(arch)
    except convert.ConvertError as error:
        if "--model seeded" not in str(error):
            raise
        pytest.skip(f"it cannot be fetched: {error}")
    outcome = reported("run", "--arch", arch)
    assert outcome.status == 0, outcome.out
    assert "seeded" not in outcome.out
