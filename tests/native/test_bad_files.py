"""Every way a GGUF can be wrong ends in an EngineError that names the file and the cause."""

import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tiny_models import ARCHS, input_of, tiny

import native


def refusal(path):
    with pytest.raises(native.EngineError) as raised:
        native.load(path)
    assert str(path) in str(raised.value)
    return str(raised.value)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle.gguf"


def test_a_missing_file_or_a_folder_cannot_be_opened(path):
    assert "No such file" in refusal(path)
    assert "cannot open" in refusal(path.parent)


@pytest.mark.parametrize("content", [b"", b"GG", b"lmgg" + bytes(100), b'{"a": 1}' * 10])
def test_another_format_is_not_a_gguf(path, content):
    path.write_bytes(content)
    assert "not a GGUF" in refusal(path)


@pytest.mark.parametrize("keep", [6, 20, 300, 2000, 20000, -1000, -1])
def test_a_file_cut_anywhere_is_truncated_even_inside_the_decoder(path, keep):
    path.write_bytes(tiny("whisper").write(path).read_bytes()[:keep])
    assert "truncated" in refusal(path)


def test_the_decoder_is_neither_checked_nor_needed(path):
    model = tiny("whisper")
    expected = native.load(model.write(path)).run(**input_of("whisper", 1))
    model.tensors["dec.token_embd.weight"] = np.zeros(3, np.int32)
    np.testing.assert_equal(native.load(model.write(path)).run(**input_of("whisper", 1)), expected)


def test_another_architecture_is_named_beside_those_that_run(path):
    model = tiny("whisper")
    model.architecture = "llama"
    message = refusal(model.write(path))
    assert "'llama'" in message
    assert "sensevoice" in message


@pytest.mark.parametrize("arch", ARCHS)
def test_each_missing_or_misshapen_tensor_is_named(arch, path):
    model = tiny(arch)
    whole = model.tensors
    for name in (name for name in whole if not name.startswith("dec.")):
        model.tensors = {key: value for key, value in whole.items() if key != name}
        assert f"'{name}' is missing" in refusal(model.write(path))
        model.tensors = whole | {name: whole[name][..., :-1].copy()}
        assert f"'{name}' has shape" in refusal(model.write(path))


def test_integer_weights_are_refused(path):
    model = tiny("whisper")
    model.tensors["enc.blocks.1.ffn.fc1.weight"] = np.zeros((160, 96), np.int32)
    assert "'enc.blocks.1.ffn.fc1.weight' has type i32" in refusal(model.write(path))


def test_blocks_that_the_metadata_leaves_out_are_not_skipped(path):
    model = tiny("whisper")
    model.set("stt.whisper.encoder", n_layers=1)
    assert "'enc.blocks.1." in refusal(model.write(path))


@pytest.mark.parametrize(
    ("arch", "key", "value", "cause"),
    [
        ("whisper", "stt.whisper.encoder.n_heads", None, "is missing"),
        ("whisper", "stt.whisper.encoder.n_heads", 0, "must be from 1"),
        ("whisper", "stt.whisper.encoder.n_heads", 5, "does not divide 96"),
        ("whisper", "stt.whisper.encoder.n_heads", "three", "is not an integer"),
        ("whisper", "stt.whisper.encoder.n_layers", 2**32 - 1, "must be from 1"),
        ("whisper", "stt.whisper.encoder.activation", "relu", "runs only 'gelu'"),
        ("whisper", "stt.frontend.sample_rate", 8000, "must be 16000"),
        ("whisper", "stt.frontend.pre_emphasis", 0.97, "must be 0"),
        ("qwen3-embedding", "qwen3.rope.dimension_count", 16, "must be 32"),
        ("whisper", "general.alignment", "wide", "is not an integer"),
        ("qwen3-asr", "stt.qwen3_asr.encoder.n_window_infer", 10, "must be from 100"),
        ("sensevoice", "stt.sensevoice.special.lang_en", 16, "must be from 0 to 15"),
        ("sensevoice", "stt.sensevoice.encoder.sanm_shift", 6, "must be from 0 to 5"),
        ("sensevoice", "stt.frontend.snip_edges", False, "must be true"),
        ("funasr-nano", "stt.funasr_nano.adaptor.layer_norm_eps", float("nan"), "positive and finite"),
        ("qwen3-embedding", "qwen3.attention.head_count_kv", 3, "does not divide 4"),
        ("qwen3-embedding", "qwen3.rope.scaling.type", "yarn", "runs only 'none'"),
    ],
)
def test_a_bad_key_is_named(arch, key, value, cause, path):
    model = tiny(arch)
    model.keys[key] = value
    if value is None:
        del model.keys[key]
    message = refusal(model.write(path))
    assert key in message
    assert cause in message


def header(tensors, keys, body=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + body + bytes(256)


def tensor_entry(name, shape, type=0, offset=0):
    return struct.pack(f"<Q1sI{len(shape)}QIQ", 1, name, len(shape), *shape, type, offset)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"GGUF" + struct.pack(">IQQ", 3, 1, 1), "little-endian"),
        (header(2**60, 0), "the limit is 65536"),
        (header(0, 1, struct.pack("<Q", 2**62)), "truncated or damaged"),
        (header(0, 1, struct.pack("<Q1sIIQ", 1, b"k", 9, 8, 2**61)), "impossible type or length"),
        (header(0, 1, struct.pack("<QII", 0, 4, 1)), "'general.architecture' is missing"),
        (header(1, 0, tensor_entry(b"w", [4, 0])), "impossible shape"),
        (header(1, 0, tensor_entry(b"w", [2**32, 2**32])), "impossible shape"),
        (header(1, 0, tensor_entry(b"\xff", [4], type=4)), "tensor '?' has an unknown type"),
        (header(1, 0, tensor_entry(b"w", [4], offset=2**64 - 32)), "truncated"),
        (header(2, 0, tensor_entry(b"a", [16]) + tensor_entry(b"b", [4], offset=32)), "overlaps"),
        (header(2, 0, tensor_entry(b"a", [8]) + tensor_entry(b"a", [8], offset=32)), "appears twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_header_is_refused(content, cause, path):
    path.write_bytes(content)
    assert cause in refusal(path)


def test_mutated_files_run_or_are_refused_within_two_gigabytes(tmp_path):
    command = [sys.executable, Path(__file__).with_name("fuzz_loader.py"), tmp_path, "400"]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr
    ran, refused = map(int, child.stdout.split())
    assert ran + refused == 400 * len(ARCHS)
    assert min(ran, refused) > 20
