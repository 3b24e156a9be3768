"""`verify` names whatever in a file is not the checkpoint's, and nothing else."""

import shutil

import checkpoint_variants as variants
import gguf
import ml_dtypes
import numpy as np
import pytest
from command_line import seeded

import convert
from convert.formats import weight_types
from convert.formats.gguf_reader import GgufFile
from convert.spec import encoder_reads
from convert.verify import verify

FC1, FC2 = "enc.blocks.2.ffn.fc1.weight", "enc.blocks.2.ffn.fc2.weight"
FC2_SOURCE = "model.encoder.layers.2.fc2.weight"  # its rows of 512 take every type


def patch(source, target, name, values):
    """A copy of a GGUF in which one tensor holds other values."""
    record = GgufFile(shutil.copy(source, target)).tensors[name]
    with target.open("r+b") as file:
        file.seek(record.offset)
        file.write(weight_types.encode(values.reshape(-1, values.shape[-1]), record.type).tobytes())
    return target


def rewrite(source, target, *, metadata=(), tensors=()):
    """An f32 GGUF written again by the gguf package, with entries replaced, added, or removed by None."""
    file = GgufFile(source)
    writer = gguf.GGUFWriter(target, file.metadata.pop("general.architecture"))
    for key, value in (file.metadata | dict(metadata)).items():
        known = file.value_types.get(
            key, {bool: "bool", int: "uint32", float: "float32"}.get(type(value), "string")
        )
        kind = gguf.GGUFValueType[known.removesuffix("[]").upper()]
        if isinstance(value, np.int32):
            writer.add_int32(key, int(value))
        elif isinstance(value, list):
            writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, kind)
        elif value is not None:
            writer.add_key_value(key, value, kind)
    for name, values in ({name: file.values(name) for name in file.tensors} | dict(tensors)).items():
        if values is not None:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def named(arch, checkpoint, path):
    return [problem.name for problem in verify(arch, checkpoint(arch), path).problems]


@pytest.mark.parametrize("type", ["f32", "f16", "bf16", "q8_0", "q4_k"])
@pytest.mark.parametrize("arch", convert.ARCHITECTURES)
def test_our_own_files_pass(arch, type, checkpoint, gguf_of):
    result = verify(arch, checkpoint(arch), gguf_of(arch, type))
    assert result.problems == []
    assert result.checked == len(convert.plan(arch, checkpoint(arch)).tensors)
    assert type in result.types.values()
    if type != "f16":
        assert result.lossy == (type != "f32" and (type != "bf16" or arch in ("whisper", "sensevoice")))


@pytest.mark.parametrize("type", convert.TYPES)
@pytest.mark.parametrize("fault", ["scaled", "swapped", "one row", "zeros", "transposed"])
def test_a_wrong_tensor_is_named_in_every_type(fault, type, checkpoint, gguf_of, tmp_path):
    values = checkpoint("whisper").tensor(FC2_SOURCE)
    wrong = {
        "scaled": values * np.float32(1.001 if type in ("f32", "f16", "q8_0") else 1.01),
        "swapped": checkpoint("whisper").tensor(FC2_SOURCE.replace(".2.", ".3.")),
        "one row": np.concatenate([values[:-1], values[-2:-1]]),
        "zeros": np.zeros_like(values),
        "transposed": values.T.reshape(values.shape),
    }[fault]
    path = patch(gguf_of("whisper", type), tmp_path / "m.gguf", FC2, wrong)
    result = verify("whisper", checkpoint("whisper"), path)
    assert [problem.name for problem in result.problems] == [FC2]
    # The reference must not inherit the fault.
    own = (
        weight_types.decode(weight_types.encode(values, type), type)
        if type in weight_types.FLOATS
        else values
    )
    np.testing.assert_array_equal(result.stored.tensor(FC2_SOURCE), own)


@pytest.mark.parametrize("type", convert.TYPES[3:])
def test_a_quantizer_that_breaks_ties_otherwise_passes(type, checkpoint, gguf_of, tmp_path):
    values = checkpoint("whisper").tensor(FC2_SOURCE)
    nudged = values * (1 + 1e-4 * np.random.default_rng(0).standard_normal(values.shape, np.float32))
    path = patch(gguf_of("whisper", type), tmp_path / "m.gguf", FC2, nudged)
    assert GgufFile(path).raw(FC2) != GgufFile(gguf_of("whisper", type)).raw(FC2)
    result = verify("whisper", checkpoint("whisper"), path)
    assert result.problems == []
    np.testing.assert_array_equal(result.stored.tensor(FC2_SOURCE), GgufFile(path).values(FC2))


@pytest.mark.parametrize("arch", convert.ARCHITECTURES)
def test_one_wrong_value_in_any_tensor_is_found(arch, checkpoint, gguf_of, tmp_path):
    file = GgufFile(gguf_of(arch))
    tensors = {name: file.values(name) for name in file.tensors}
    for name, values in tensors.items():
        last = values.reshape(-1)[-1:]
        last[:] = last + 1e-5 if name.endswith(("window", "filterbank")) else np.nextafter(last, np.inf)
    assert named(arch, checkpoint, rewrite(file.path, tmp_path / "m.gguf", tensors=tensors)) == list(tensors)


@pytest.mark.parametrize("arch", convert.ARCHITECTURES)
def test_any_wrong_metadata_is_found(arch, checkpoint, gguf_of, tmp_path):
    def wrong(value):
        if isinstance(value, list):
            return [*value[:-1], wrong(value[-1])]
        return not value if isinstance(value, bool) else value + ("x" if isinstance(value, str) else 1)

    changed = {key: wrong(value) for key, value in convert.plan(arch, checkpoint(arch)).metadata.items()}
    assert named(arch, checkpoint, rewrite(gguf_of(arch), tmp_path / "m.gguf", metadata=changed)) == list(
        changed
    )


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"dec.final_norm.bias": None}, "is missing"),
        ({"dec.head.weight": np.zeros(4, np.float32)}, "has no place"),
        ({FC1: np.zeros((128, 512), np.float32)}, "has shape [128, 512], not [512, 128]"),
        ({FC1: np.full((512, 128), np.nan, np.float32)}, "holds NaN"),
        ({"frontend.window": np.full(400, np.nan, np.float32)}, "away from its formula"),
        ({"frontend.window": np.hanning(400).astype(np.float32)}, "away from its formula"),
        ({"enc.final_norm.bias": np.zeros(128, np.float16)}, "must be f32"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tensors, message, checkpoint, gguf_of, tmp_path):
    path = rewrite(gguf_of("whisper"), tmp_path / "m.gguf", tensors=tensors)
    (problem,) = verify("whisper", checkpoint("whisper"), path).problems
    assert problem.name in tensors
    assert message in problem.message


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"stt.whisper.encoder.n_heads": None}, "is missing"),
        ({"stt.whisper.encoder.n_heads": np.int32(2)}, "int32, not uint32"),
        ({"general.file_type": 1}, "says f16"),
    ],
)
def test_metadata_that_does_not_fit_is_named(metadata, message, checkpoint, gguf_of, tmp_path):
    path = rewrite(gguf_of("whisper"), tmp_path / "m.gguf", metadata=metadata)
    (problem,) = verify("whisper", checkpoint("whisper"), path).problems
    assert problem.name in metadata
    assert message in problem.message


def test_another_converters_choices_pass(checkpoint, gguf_of, tmp_path):
    import torch
    import whisper

    ours = GgufFile(gguf_of("whisper")).metadata
    metadata = {key: None for key in ours if key.startswith("ggml_parity.")}
    metadata |= {"stt.variant": "whisper-tiny", "general.languages": sorted(ours["general.languages"])}
    computed = {
        "frontend.window": torch.hann_window(400),
        "frontend.mel_filterbank": whisper.audio.mel_filters("cpu", 80),
    }
    tensors = {name: values.numpy() for name, values in computed.items()}
    path = rewrite(gguf_of("whisper"), tmp_path / "m.gguf", metadata=metadata, tensors=tensors)
    assert named("whisper", checkpoint, path) == []


@pytest.mark.parametrize(
    ("key", "neutral", "wrong"),
    [
        ("qwen3.rope.scaling.type", "none", "yarn"),
        ("qwen3.rope.scaling.factor", 1.0, 4.0),
        ("qwen3.rope.dimension_count", 64, 32),
        ("qwen3.attention.causal", True, False),
        ("qwen3.attention.sliding_window", None, 16),
        ("tokenizer.ggml.add_space_prefix", False, True),
    ],
)
def test_an_extra_key_that_changes_the_model_is_named(key, neutral, wrong, checkpoint, gguf_of, tmp_path):
    for value, expected in ((neutral, []), (wrong, [key])):
        path = rewrite(gguf_of("qwen3-embedding"), tmp_path / "m.gguf", metadata={key: value})
        assert named("qwen3-embedding", checkpoint, path) == expected


@pytest.mark.parametrize("arch", ["qwen3-asr", "funasr-nano", "qwen3-embedding"])
def test_the_chat_template_is_checked(arch, tmp_path):
    made, key, template = (
        variants.Variant.copy(arch, tmp_path / "model"),
        "tokenizer.chat_template",
        "ab" * 99,
    )
    (made.text_folder / "chat_template.jinja").write_text(template)
    opened = convert.open_source(arch, made.source)
    (ours,) = convert.convert(arch, opened, tmp_path / "ours.gguf", type="f32").files
    right = verify(arch, opened, rewrite(ours, tmp_path / "m.gguf", metadata={key: template}))
    assert (right.problems, right.trusted) == ([], [])
    (problem,) = verify(
        arch, opened, rewrite(ours, tmp_path / "m.gguf", metadata={key: template + "c"})
    ).problems
    assert (problem.name, problem.message[:24]) == (key, "has 'c' at character 198")


def test_keys_that_the_checkpoint_does_not_settle_are_listed(gguf_of, tmp_path):
    extra = {"stt.variant": "other", "tokenizer.chat_template": "x", "general.author": "me"}
    path = rewrite(gguf_of("qwen3-asr"), tmp_path / "m.gguf", metadata=extra)
    outcome = seeded("qwen3-asr", "--gguf", path, "--signal", "speech:8000")
    assert outcome.status == 0
    assert any(
        note.endswith("settle them: stt.variant, tokenizer.chat_template") for note in outcome.report["notes"]
    )


def test_stored_values_are_rounded_tensor_by_tensor(checkpoint, tmp_path):
    opened = checkpoint("whisper")
    convert.convert("whisper", opened, tmp_path / "m.gguf", type="f32", keep={FC2: "bf16"})
    result = verify("whisper", opened, tmp_path / "m.gguf")
    changed = [
        name for name in opened.names if not np.array_equal(result.stored.tensor(name), opened.tensor(name))
    ]
    assert (changed, result.lossy) == ([FC2_SOURCE], True)
    rounded = opened.tensor(FC2_SOURCE).astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(result.stored.tensor(FC2_SOURCE), rounded)


def test_rounding_the_decoder_alone_is_not_lossy(checkpoint, tmp_path):
    convert.convert("whisper", checkpoint("whisper"), tmp_path / "m.gguf", type="f32", keep=["dec.*=q4_0"])
    assert not verify("whisper", checkpoint("whisper"), tmp_path / "m.gguf").lossy
    assert encoder_reads(FC1)
    assert not encoder_reads("dec.token_embd.weight")


def test_a_fused_tensor_is_stored_under_each_of_its_sources(gguf_of, tmp_path):
    opened = convert.open_source(
        "auto", variants.build("funasr-nano", "funasr_nano_transformers_layout", tmp_path).source
    )
    path = gguf_of("funasr-nano", "q8_0")
    stored = verify("funasr-nano", opened, path).stored
    parts = [stored.tensor(f"model.audio_tower.layers.1.self_attn.{part}_proj.weight") for part in "qkv"]
    np.testing.assert_array_equal(
        np.concatenate(parts), GgufFile(path).values("enc.encoders.0.attn.qkv.weight")
    )


def test_a_file_of_another_architecture_is_refused(checkpoint, gguf_of):
    with pytest.raises(convert.ConvertError, match="--arch sensevoice"):
        verify("whisper", checkpoint("whisper"), gguf_of("sensevoice"))
