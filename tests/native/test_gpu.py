"""The engine on a device other than the CPU, under the same verdict. scripts/vulkan-ci runs these."""

import os
import subprocess
import sys

import numpy as np
import pytest
from command_line import ARCHITECTURES, edited, seeded
from tiny_models import distance, input_of, tiny

import native

DEVICE = os.environ.get("GGML_PARITY_TEST_DEVICE") or next(
    (device.kind for device in native.devices() if device.kind != "cpu"), None
)
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(DEVICE is None, reason="ggml sees no GPU; scripts/vulkan-ci runs these without one"),
]
vulkan_only = pytest.mark.skipif(
    DEVICE != "vulkan", reason="needs a setting that only ggml's Vulkan backend has"
)
PRECISIONS = ["f16", pytest.param("f32", marks=vulkan_only)]


@pytest.fixture
def precision(request, monkeypatch):
    """What the engine must declare. `parity` runs it in a new process, which reads this environment."""
    if request.param == "f32":
        for feature in ("F16", "COOPMAT", "COOPMAT2"):
            monkeypatch.setenv(f"GGML_VK_DISABLE_{feature}", "1")
    return request.param


def distance_from_cpu(encoder, path, given):
    return distance(*encoder.run(**given).values(), *native.load(path, threads=1).run(**given).values())


def on_device(arch, *flags, inputs=1):
    signals = ["tokens:19", "tokens:45"] if arch == "qwen3-embedding" else ["speech:16000", "noise:36800"]
    return seeded(arch, "--device", DEVICE, *flags, *(f"--signal={each}" for each in signals[:inputs]))


@pytest.mark.parametrize("precision", PRECISIONS, indirect=True)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_each_encoder_passes_singly_and_in_a_batch_with_nothing_left_on_the_cpu(arch, precision):
    outcome = on_device(arch, inputs=2)
    assert outcome.status == 0, outcome.out + outcome.err
    assert outcome.report["facts"]["precision"].startswith(precision)
    assert len(outcome.report["cases"]) == 4
    assert outcome.out.count("note: 0 operations left on the CPU") == 2
    if precision == "f32":
        assert "flash attention" in outcome.report["facts"]["kernels"]
    device = outcome.report["facts"]["device"]
    assert ("software Vulkan" in device) == ("llvmpipe" in device)


def test_the_exact_mode_never_sums_in_f16_and_the_default_says_when_it_does(tmp_path):
    path, given = tiny("qwen3-asr").write(tmp_path / "model.gguf"), input_of("qwen3-asr", 2)
    default, exact = (native.load(path, DEVICE, f16_sums=each) for each in (True, False))
    (expected,) = native.load(path, threads=1).run(**given).values()
    for encoder in (default, exact):
        assert distance(*encoder.run(**given).values(), expected) < 3e-3
    assert exact.precision == "f16" and default.flash
    assert default.precision == ("f16" if exact.flash else "f16+sums")


@pytest.mark.parametrize("flags", [["--type", "f16"], ["--type", "bf16"], ["--type", "q8_0"]], ids=" ".join)
def test_narrow_weights_pass(flags):
    outcome = on_device("funasr-nano", *flags)
    assert outcome.status == 0, outcome.out + outcome.err
    assert "note: 0 operations left on the CPU" in outcome.out


@pytest.mark.parametrize(
    ("precision", "fault"),
    [
        pytest.param("f16", lambda weights: weights * 1.1, id="f16, scaled by 1.1"),
        pytest.param("f16", np.transpose, id="f16, transposed"),
        pytest.param("f32", lambda weights: weights * 1.001, id="f32, scaled by 1.001", marks=vulkan_only),
    ],
    indirect=["precision"],
)
def test_a_fault_that_the_precision_can_see_fails_its_own_block(precision, fault, gguf_of, tmp_path):
    path = edited(gguf_of("qwen3-asr"), tmp_path / "faulty.gguf", "enc.blocks.1.ffn.fc1.weight", fault)
    outcome = on_device("qwen3-asr", "--gguf", path)
    assert (outcome.status, outcome.failing) == (1, ["block_1_out"]), outcome.out + outcome.err
    assert outcome.report["facts"]["precision"].startswith(precision)


@pytest.mark.parametrize(
    ("arch", "type", "grown"),
    [
        ("sensevoice", "f16", "enc.encoders.0.ffn.fc1.weight"),  # the input of a product
        ("whisper", "f32", "enc.blocks.0.attn.v.weight"),  # the values of flash attention
        ("qwen3-embedding", "f32", "blk.0.attn_v.weight"),  # values that several heads share
    ],
)
def test_activations_past_65504_stay_finite_and_right(arch, type, grown, tmp_path, monkeypatch):
    monkeypatch.setenv("GGML_PARITY_FORCE_FLASH", "1")
    model, given = tiny(arch), input_of(arch, 2)
    model.tensors[grown] *= 1e5
    path = model.write(tmp_path / "grown.gguf", type)
    on_cpu, encoder = native.load(path, threads=1), native.load(path, DEVICE)
    expected = on_cpu.run(**given, taps=on_cpu.taps)
    assert max(np.abs(tensor).max() for tensor in expected.values()) > 65504
    for name, actual in (encoder.run(**given, taps=encoder.taps) | encoder.run(**given)).items():
        assert distance(actual, expected[name]) < 3e-3, name
    assert encoder.cpu_fallbacks == {}


def test_a_head_width_that_flash_attention_lacks_gets_manual_attention(tmp_path, monkeypatch):
    monkeypatch.setenv("GGML_PARITY_FORCE_FLASH", "1")
    path, given = tiny("funasr-nano", heads=8).write(tmp_path / "narrow.gguf"), input_of("funasr-nano", 2)
    encoder = native.load(path, DEVICE)
    assert distance_from_cpu(encoder, path, given) < 3e-3
    assert (encoder.flash, encoder.cpu_fallbacks) == (False, {})


def test_the_tuned_kernels_are_refused_off_the_cpu(tmp_path):
    with pytest.raises(native.EngineError, match="CPU only"):
        native.load(tiny("whisper").write(tmp_path / "model.gguf"), DEVICE, kernels="tuned")


def test_operations_that_the_device_lacks_are_named_as_left_on_the_cpu(tmp_path):
    path = tiny("qwen3-embedding", width=256, layers=1).write(tmp_path / "ternary.gguf", "tq2_0")
    encoder, given = native.load(path, DEVICE, threads=1), input_of("qwen3-embedding", 1)
    assert distance_from_cpu(encoder, path, given) < 2e-2
    assert encoder.cpu_fallbacks == {"GET_ROWS": 1, "MUL_MAT": 3}  # Q, K and V are one


@pytest.mark.parametrize(
    ("arch", "sizes", "seconds"),
    [
        ("qwen3-embedding", {"vocabulary": 360_000}, 1),
        ("sensevoice", {"classes": 360_000}, 1),
        ("sensevoice", {"classes": 25_055, "blocks": 1, "tp_blocks": 1}, 90),
    ],
)
def test_a_weight_or_result_too_large_for_the_device_to_address_stays_on_the_cpu(
    arch, sizes, seconds, tmp_path
):
    """Each is over 128 MiB, the least that a Vulkan driver may offer, and all that the software one does."""
    path, given = tiny(arch, **sizes).write(tmp_path / "large.gguf"), input_of(arch, seconds)
    encoder = native.load(path, DEVICE)
    assert distance_from_cpu(encoder, path, given) < 3e-3
    assert encoder.cpu_fallbacks.get("MUL_MAT", 0) <= 1  # the head's, and none of the blocks'


OVERSIZED = """
import sys, numpy, native
encoder = native.load(sys.argv[1], "vulkan")
try:
    encoder.run(features=numpy.zeros((3000, 140), "f"))
except native.EngineError as error:
    print(error)
print(encoder.run(features=numpy.zeros((33, 140), "f"))["adaptor.out"].shape)
"""


@vulkan_only
def test_running_out_of_device_memory_is_an_error_that_the_encoder_survives(tmp_path, monkeypatch):
    monkeypatch.setenv("GGML_VK_FORCE_MAX_BUFFER_SIZE", "3000000")
    command = [sys.executable, "-c", OVERSIZED, tiny("funasr-nano").write(tmp_path / "model.gguf")]
    child = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Vulkan0 is out of memory for this input" in child.stdout
    assert "(33, 64)" in child.stdout
