"""Wrong settings and inputs raise EngineError, and leave the encoder usable."""

import subprocess
import sys

import numpy as np
import pytest
from tiny_models import ARCHS, input_of, tiny

import native

SECOND = np.zeros(16000, np.float32)


def spoiled(array, index, value):
    array = array.astype(np.float64)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("arch", "arguments", "cause"),
    [
        ("whisper", {}, "exactly one of"),
        ("whisper", {"samples": SECOND, "features": np.zeros((2, 20))}, "exactly one of"),
        ("whisper", {"samples": []}, "empty"),
        ("whisper", {"samples": np.zeros((16000, 2))}, "mono"),
        ("whisper", {"samples": SECOND.astype(np.int16)}, "not int16"),
        ("whisper", {"samples": [[0.0], [0.0, 1.0]]}, "vector of floats"),
        ("whisper", {"samples": "speech.wav"}, "vector of floats"),
        ("whisper", {"samples": spoiled(SECOND, 7, np.nan)}, "sample 7 is NaN or infinite"),
        ("whisper", {"samples": spoiled(SECOND, 9, 1e300)}, "sample 9 is NaN or infinite"),
        ("whisper", {"samples": spoiled(np.tile(SECOND, 4), 50000, np.nan)}, "sample 50000 is NaN"),
        ("whisper", {"features": spoiled(np.zeros((4, 20)), (3, 5), np.inf)}, "row 3 is NaN or infinite"),
        ("whisper", {"features": np.zeros((20, 4))}, r"shape \[time, 20\], not \[20, 4\]"),
        ("whisper", {"features": np.zeros((3, 20))}, "even number of mel frames"),
        ("whisper", {"features": np.zeros((302, 20))}, "at most 300"),
        ("whisper", {"tokens": [1]}, "not tokens"),
        ("whisper", {"samples": SECOND, "taps": ["block_2_out"]}, "no tap 'block_2_out'.*block_1_out"),
        ("whisper", {"samples": SECOND, "taps": []}, "no tap was asked for"),
        ("whisper", {"samples": SECOND, "attention": "windowed"}, "no option 'attention'"),
        ("funasr-nano", {"samples": SECOND, "language": "en"}, "no option 'language'"),
        ("funasr-nano", {"samples": SECOND, "itn": True}, "no option 'itn'"),
        ("qwen3-asr", {"samples": SECOND, "attention": "causal"}, "full, windowed"),
        ("sensevoice", {"samples": SECOND, "language": "fr"}, "unknown language 'fr'.*yue"),
        ("sensevoice", {"samples": SECOND[:399]}, "too short: 399 samples"),
        ("sensevoice", {"samples": np.zeros(3600 * 16000 + 1, np.float32)}, "at most 57600000"),
        ("qwen3-embedding", {"samples": SECOND}, "takes tokens"),
        ("qwen3-embedding", {"tokens": []}, "empty"),
        ("qwen3-embedding", {"tokens": [1.5]}, "integer ids"),
        ("qwen3-embedding", {"tokens": [-1]}, "id -1 is outside"),
        ("qwen3-embedding", {"tokens": [200]}, "id 200 is outside"),
        ("qwen3-embedding", {"tokens": [2**32]}, "id 4294967296 is outside"),
        ("qwen3-embedding", {"tokens": [0] * 4097}, "at most 4096"),
    ],
)
def test_bad_input_is_refused_and_the_encoder_still_works(encoder_of, arch, arguments, cause):
    encoder = encoder_of(arch)
    before = encoder.run(**input_of(arch, 0.5))
    with pytest.raises(native.EngineError, match=cause):
        encoder.run(**arguments)
    np.testing.assert_equal(encoder.run(**input_of(arch, 0.5)), before)


@pytest.mark.parametrize("batch", [[], [SECOND, SECOND[:0]]])
def test_an_empty_batch_or_member_is_refused(encoder_of, batch):
    with pytest.raises(native.EngineError, match="empty"):
        encoder_of("whisper").run_batch(batch)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"threads": 0}, "threads must be from 1"),
        ({"threads": 2**40}, "threads must be from 1"),
        ({"kernels": "fast"}, "tuned or stock"),
        ({"device": "tpu"}, "unknown device 'tpu'.*CPU"),
        ({"device": "CUDA99"}, "make run BACKEND=cuda"),
    ],
)
def test_bad_settings_are_refused(encoder_of, settings, cause):
    with pytest.raises(native.EngineError, match=cause):
        encoder_of("whisper", **settings)


def test_an_unknown_instruction_set_is_refused(encoder_of, monkeypatch):
    monkeypatch.setenv("GGML_PARITY_ISA", "mmx")
    with pytest.raises(native.EngineError, match="runs only: portable"):
        encoder_of("whisper")


@pytest.mark.parametrize(("type", "kernels"), [("f32", "tuned"), ("q8_0", "tuned"), ("f32", "stock")])
@pytest.mark.parametrize("arch", ARCHS)
def test_a_nan_weight_reaches_the_output_instead_of_vanishing(arch, type, kernels, tmp_path):
    model = tiny(arch)
    name = next(name for name in model.tensors if name.endswith(("fc1.bias", "ffn_norm.weight")))
    model.tensors[name][3] = np.nan
    encoder = native.load(model.write(tmp_path / "nan.gguf", type), threads=1, kernels=kernels)
    (output,) = encoder.run(**input_of(arch, 1)).values()
    assert np.isnan(output).all()


OUT_OF_MEMORY = """
import resource, sys, numpy, native
encoder = native.load(sys.argv[1], threads=1, flash=False)
resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
try:
    encoder.run(features=numpy.zeros((40000, 140), "f"))
except native.EngineError as error:
    print(error)
print(encoder.run(features=numpy.zeros((3, 140), "f"))["adaptor.out"].shape)
"""


def test_running_out_of_memory_is_an_error_that_the_encoder_survives(tmp_path):
    path = tiny("funasr-nano").write(tmp_path / "model.gguf")
    child = subprocess.run(
        [sys.executable, "-c", OUT_OF_MEMORY, path], capture_output=True, text=True, check=True
    )
    assert "CPU is out of memory for this input" in child.stdout
    assert "(3, 64)" in child.stdout
