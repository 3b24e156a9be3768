"""A file of other weights fails, and another quantizer's honest file passes."""

import ctypes

import ggml
import gguf
import ml_dtypes
import numpy as np
import pytest

import convert
from convert.formats import weight_types
from convert.formats.weight_check import compare_stored

QUANTIZED = convert.TYPES[3:]
IMPORTANCES = ("none", "even", "mild", "wide", "extreme", "spikes", "dead columns")


@pytest.fixture(scope="module", params=["seeded", "openai/whisper-tiny"])
def weights(request, checkpoint):
    return np.array(
        checkpoint("whisper", request.param).tensor("model.encoder.layers.3.fc2.weight")[:96, :512]
    )


def quantized(values, type, importance="none"):
    random, columns = np.random.default_rng(1), values.shape[1]
    normal, few = random.standard_normal(columns), random.random(columns)
    matrix = {
        "even": np.ones(columns),
        "mild": np.exp(normal),
        "wide": np.exp(2 * normal),
        "extreme": np.exp(4 * normal),
        "spikes": np.where(few < 0.02, 1e4, 1),
        "dead columns": np.where(few < 0.2, 0, np.exp(normal)),
    }.get(importance)
    arrays = [None if each is None else np.ascontiguousarray(each, np.float32) for each in (values, matrix)]
    source, given = (a if a is None else a.ctypes.data_as(ctypes.POINTER(ctypes.c_float)) for a in arrays)
    out = np.empty((len(values), weight_types.stored_size([columns], type)), np.uint8)
    ggml.ggml_quantize_chunk(
        int(weight_types.ggml_type(type)), source, out.ctypes.data, 0, *values.shape, given
    )
    return out


def tuned(values, share):
    """With an update of rank 8, whose size is that share of theirs."""
    random = np.random.default_rng(2)
    update = random.standard_normal((len(values), 8)) @ random.standard_normal((8, values.shape[1]))
    return np.float32(values + update * share * np.linalg.norm(values) / np.linalg.norm(update))


@pytest.mark.parametrize("type", QUANTIZED)
def test_any_importance_matrix_passes(type, weights):
    found = {each: compare_stored(weights, quantized(weights, type, each), type) for each in IMPORTANCES}
    assert {each: finding.fault for each, finding in found.items() if finding.fault} == {}


@pytest.mark.parametrize("type", QUANTIZED)
def test_a_quantizer_that_starts_from_a_narrower_copy_passes(type, weights):
    for narrow in (np.float16, ml_dtypes.bfloat16):
        assert compare_stored(weights, quantized(weights.astype(narrow), type), type).fault is None


@pytest.mark.parametrize("type", QUANTIZED[:5])
def test_the_gguf_package_passes(type, weights):
    assert compare_stored(weights, gguf.quantize(weights, weight_types.ggml_type(type)), type).fault is None


@pytest.mark.parametrize("type", QUANTIZED)
@pytest.mark.parametrize("importance", ["none", "wide"])
def test_the_base_model_does_not_pass_as_a_fine_tune_that_is_1_percent_away(importance, type, weights):
    assert compare_stored(tuned(weights, 0.01), quantized(weights, type, importance), type).fault


@pytest.mark.parametrize("type", QUANTIZED)
def test_an_importance_matrix_does_not_excuse_a_fault_that_keeps_the_order(type, weights):
    row, block = weights.copy(), weights.copy()
    row[5] *= 2
    block[5, :256] = 0
    for wrong in (weights * 1.03, weights * 0.95, row, block):
        assert compare_stored(weights, quantized(wrong, type, "mild"), type).fault


@pytest.mark.parametrize("type", QUANTIZED)
@pytest.mark.parametrize(
    "part", [np.s_[:, -256:], np.s_[:30], np.s_[::3, :256]], ids=["columns", "rows", "blocks"]
)
@pytest.mark.parametrize("gain", [0.1, 0.5])
def test_an_importance_matrix_does_not_excuse_a_part_that_is_too_small(gain, part, type, weights):
    wrong = weights.copy()
    wrong[part] *= gain
    assert compare_stored(weights, quantized(wrong, type, "mild"), type).fault


@pytest.mark.parametrize("type", ["q8_0", "q5_0", "q4_0", "q4_1"])
def test_one_value_that_is_a_step_off_fails_unless_it_was_a_tie(type):
    weights = np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32)
    data = weight_types.encode(weights, type)
    ours, caught = weight_types.decode(data, type), 0
    for row in range(len(weights)):
        flipped = data.copy()
        flipped[row, 12] ^= 1
        theirs = weight_types.decode(flipped, type)
        further = (np.abs(theirs - weights) - np.abs(ours - weights)).max() / np.abs(theirs - ours).max()
        fault = compare_stored(weights, flipped, type).fault
        block = np.abs(weights[row, :32])
        assert fault or further < 0.6 or block[(theirs != ours)[row].argmax()] > 0.9 * block.max()
        caught += bool(fault)
    assert caught >= 45
