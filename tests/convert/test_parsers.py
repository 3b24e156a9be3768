"""Our parsers agree with the formats' own libraries, and meet damaged files with a ConvertError alone."""

import contextlib
import json
import os
import random
import struct

import checkpoint_variants as variants
import gguf
import numpy as np
import pytest
import safetensors.torch
import yaml

import convert
from convert.checkpoint import bounds
from convert.formats.gguf_reader import GgufFile
from convert.formats.recipe import Recipe
from convert.verify import verify

ROUNDS = int(os.environ.get("GGML_PARITY_FUZZ_ROUNDS", "25"))
ODD_VALUES = (
    None,
    -1,
    0,
    1,
    3,
    2**31,
    2**70,
    1.5,
    float("nan"),
    True,
    "",
    "x",
    "../x",
    "\ud800",
    "\0",
    "${a.b}",
)
ODD_VALUES += ([], [[]], ["x"], [-1], [2**62, 2**62], {}, {"a": 1})


def mutated_bytes(data, rng, span):
    data, at = bytearray(data), rng.randrange(min(span, len(data)))
    match rng.randrange(4):
        case 0:
            del data[at:]
        case 1:
            data[at] ^= 1 << rng.randrange(8)
        case 2:
            data[at : at + 8] = struct.pack("<Q", rng.choice([0, 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]))
        case 3:
            data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
    return bytes(data)


def mutated_tree(tree, rng):
    """The same JSON or YAML content with one value, at any depth, replaced or removed."""
    if not isinstance(tree, dict | list) or not tree or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    tree, key = tree.copy(), rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if rng.random() < 0.1:
        del tree[key]
    else:
        tree[key] = mutated_tree(tree[key], rng)
    return tree


def mutated_file(path, data, rng):
    if rng.random() < 0.7:
        if path.suffix == ".json":
            return json.dumps(mutated_tree(json.loads(data), rng)).encode()
        if path.suffix == ".yaml":
            return yaml.safe_dump(mutated_tree(yaml.safe_load(data), rng)).encode()
        if path.suffix == ".safetensors":
            end = 8 + int.from_bytes(data[:8], "little")
            header = json.dumps(mutated_tree(json.loads(data[8:end]), rng)).encode()
            return len(header).to_bytes(8, "little") + header + data[end:]
    return mutated_bytes(data, rng, 12000)


def test_gguf_is_read_as_the_gguf_package_reads_it(gguf_of):
    path = gguf_of("sensevoice", "q4_k")
    ours, theirs = GgufFile(path), gguf.GGUFReader(path)
    assert ours.metadata == {
        key: field.contents() for key, field in theirs.fields.items() if key[:5] != "GGUF."
    }
    assert [
        (name, record.shape, record.type, bytes(ours.raw(name))) for name, record in ours.tensors.items()
    ] == [
        (t.name, tuple(t.shape[::-1]), t.tensor_type.name.lower(), t.data.tobytes()) for t in theirs.tensors
    ]


def test_safetensors_is_read_as_the_safetensors_package_reads_it(checkpoint):
    opened = checkpoint("qwen3-asr")
    theirs = safetensors.torch.load_file(opened.files[0])
    assert sorted(opened.names) == sorted(theirs)
    for name, tensor in theirs.items():
        assert opened.tensor(name).dtype.name == "bfloat16"
        np.testing.assert_array_equal(opened.tensor(name).astype(np.float32), tensor.float().numpy())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"lmgg" + bytes(60), "whisper.cpp"),
        (b"RIFF" + bytes(60), "not a GGUF file"),
        (b"GGUF\3\0", "truncated"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, bounds.TENSORS + 1, 0), "100,001 tensors"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), "metadata keys"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**60), "bytes of header"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**40), "items in 'k'"),
        (b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"t", 1, 2**40, 0, 0), "before the end of 't'"),
        (b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"t", 1, 33, 8, 0), "cannot have shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_way_a_gguf_can_be_wrong_has_its_own_message(content, cause, tmp_path):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(convert.ConvertError, match=cause):
        GgufFile(tmp_path / "m.gguf")


@pytest.mark.filterwarnings("error")
def test_a_mutated_gguf_is_judged_or_refused(checkpoint, gguf_of, tmp_path):
    original, rng, refused = gguf_of("qwen3-embedding", "q4_k"), random.Random(0), 0
    header = next(iter(GgufFile(original).tensors.values())).offset
    for _ in range(4 * ROUNDS):
        (tmp_path / "m.gguf").unlink(missing_ok=True)
        (tmp_path / "m.gguf").write_bytes(mutated_bytes(original.read_bytes(), rng, header + 500))
        try:
            verify("qwen3-embedding", checkpoint("qwen3-embedding"), tmp_path / "m.gguf")
        except convert.ConvertError:
            refused += 1
    assert 0 < refused < 4 * ROUNDS


@pytest.mark.thinned("sharded", "transformers", "rope")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("arch", "name", "files"),
    [
        (
            "whisper",
            "sharded_safetensors",
            ["model.safetensors.index.json", "model-00001-of-00003.safetensors"],
        ),
        (
            "whisper",
            "added_tokens",
            ["config.json", "generation_config.json", "tokenizer.json", "added_tokens.json"],
        ),
        ("whisper", "lora_adapter_alone", ["adapter_config.json", "adapter_model.safetensors"]),
        (
            "qwen3-asr",
            "tied_head_stored_once",
            ["config.json", "vocab.json", "merges.txt", "tokenizer_config.json"],
        ),
        (
            "sensevoice",
            "module_prefix",
            ["config.yaml", "configuration.json", "am.mvn", "*.model", "model.pt"],
        ),
        ("funasr-nano", "sharded_safetensors", ["config.yaml", "Qwen3-0.6B/config.json"]),
        ("funasr-nano", "funasr_nano_transformers_layout", ["config.json"]),
        ("qwen3-embedding", "rope_nested", ["config.json", "tokenizer.json"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mutated_checkpoint_converts_or_is_refused(arch, name, files, tmp_path):
    made, rng, refused = variants.build(arch, name, tmp_path), random.Random(1), 0
    for path in (next(made.folder.glob(pattern)) for pattern in files):
        original = path.read_bytes()
        for content in (*(mutated_file(path, original, rng) for _ in range(ROUNDS)), original):
            path.unlink()  # an earlier round may still map it
            path.write_bytes(content)
            try:
                convert.convert(arch, made.source, tmp_path / "m.gguf", base=made.base)
            except convert.ConvertError:
                assert content != original
                refused += 1
    assert refused


def test_a_mutated_recipe_is_read_or_refused(tmp_path):
    path, rng, read = tmp_path / "r.json", random.Random(2), 0
    Recipe("whisper", "q5_0", {"enc.*": "f16"}).write(path)
    original = path.read_bytes()
    for _ in range(4 * ROUNDS):
        path.write_bytes(mutated_file(path, original, rng))
        with contextlib.suppress(convert.ConvertError):
            assert Recipe.read(path).type in convert.TYPES
            read += 1
    assert 0 < read < 4 * ROUNDS
