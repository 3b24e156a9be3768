"""Stored types: the default, the fallbacks, exceptions and recipes."""

import json

import gguf
import numpy as np
import pytest

import convert
from convert.cli import main
from convert.formats.gguf_reader import GgufFile
from convert.formats.recipe import Recipe

FC1, FC2 = "enc.blocks.0.ffn.fc1.weight", "enc.blocks.0.ffn.fc2.weight"  # rows of 128 and of 512


def types(path):
    return {name: record.type for name, record in GgufFile(path).tensors.items()}


@pytest.mark.parametrize(
    ("arch", "type"),
    [
        ("whisper", "f32"),
        ("qwen3-asr", "bf16"),
        ("sensevoice", "f32"),
        ("funasr-nano", "bf16"),
        ("qwen3-embedding", "bf16"),
    ],
)
def test_the_default_is_the_checkpoints_type(arch, type, checkpoint, gguf_of, tmp_path):
    convert.convert(arch, checkpoint(arch), tmp_path / "m.gguf")
    assert (tmp_path / "m.gguf").read_bytes() == gguf_of(arch, type).read_bytes()


@pytest.mark.parametrize(
    ("type", "narrow", "conv"),
    [
        ("f16", "f16", "f16"),
        ("bf16", "bf16", "f32"),
        ("q4_0", "q4_0", "f32"),
        ("q4_k", "q5_0", "f32"),
        ("q5_k", "q5_1", "f32"),
        ("q6_k", "q8_0", "f32"),
    ],
)
def test_each_class_and_row_length_gets_its_stated_type(type, narrow, conv, gguf_of):
    found = types(gguf_of("whisper", type))
    assert (found[FC2], found[FC1], found["enc.conv.0.weight"]) == (type, narrow, conv)
    assert {found[name] for name in found if "norm" in name or "bias" in name or "pos_emb" in name} == {"f32"}


def test_rows_that_no_block_divides_are_f16_and_the_output_says_so(checkpoint, tmp_path):
    done = convert.convert("sensevoice", checkpoint("sensevoice"), tmp_path / "m.gguf", type="q4_k")
    assert types(tmp_path / "m.gguf")["enc.encoders0.0.attn.qkv.weight"] == "f16"
    assert any("stored as f16" in note for note in done.notes)


def test_a_file_is_labelled_with_the_type_that_it_mostly_holds(gguf_of):
    assert (
        GgufFile(gguf_of("whisper", "q4_k")).metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q5_0
    )


@pytest.mark.parametrize(
    ("type", "bits"),
    [("q8_0", 8), ("q6_k", 6), ("q5_0", 5), ("q5_1", 5), ("q5_k", 5), ("q4_0", 4), ("q4_1", 4), ("q4_k", 4)],
)
def test_a_quantized_tensor_has_the_error_of_its_width(type, bits, checkpoint, gguf_of):
    """32 near-normal values span about 4.5 deviations, and a step of s gives an error of s / sqrt(12)."""
    source = checkpoint("whisper").tensor("model.encoder.layers.0.fc2.weight")
    error = np.linalg.norm(GgufFile(gguf_of("whisper", type)).values(FC2) - source) / np.linalg.norm(source)
    assert error == pytest.approx(4.5 / 2**bits / np.sqrt(12), rel=0.25)


def test_the_last_keep_that_matches_wins(tmp_path):
    flags = ["--type", "q4_0", "--keep", "enc.blocks.0.*=q8_0", "--keep", "*.0.ffn.fc2.*=F16"]
    assert main(["whisper", "seeded", str(tmp_path / "m.gguf"), *flags]) == 0
    found = types(tmp_path / "m.gguf")
    assert (found[FC1], found[FC2], found["enc.blocks.1.ffn.fc1.weight"]) == ("q8_0", "f16", "q4_0")
    assert found["enc.blocks.0.norm_ffn.weight"] == "f32"


def test_a_recipe_is_read_as_it_was_written_and_flags_override_it(tmp_path):
    recipe, path, out = (
        Recipe("whisper", "q5_0", {FC1: "q8_0", FC2: "q6_k"}),
        tmp_path / "r.json",
        tmp_path / "m.gguf",
    )
    recipe.write(path)
    assert Recipe.read(path) == recipe
    assert main(["whisper", "seeded", str(out), "--recipe", str(path), "--keep", f"{FC2}=f16"]) == 0
    found = types(out)
    assert (found[FC1], found[FC2], found["dec.token_embd.weight"]) == ("q8_0", "f16", "q5_0")
    with pytest.raises(convert.ConvertError, match="recipe is for whisper"):
        convert.convert("sensevoice", "seeded", out, recipe=path)
    with pytest.raises(convert.ConvertError, match="one of the inputs"):
        convert.convert("whisper", "seeded", path, recipe=path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "Upgrade"),
        ({"type": "q2_k"}, "names the type"),
        ({"keeps": {}}, "not a recipe"),
        ({"keep": []}, "not a recipe"),
    ],
)
def test_a_faulty_recipe_is_refused(change, cause, tmp_path):
    (tmp_path / "r.json").write_text(
        json.dumps({"version": 1, "arch": "whisper", "type": "f16", "keep": {}} | change)
    )
    with pytest.raises(convert.ConvertError, match=cause):
        Recipe.read(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("type", "keep", "notes"),
    [
        (
            "f32",
            "blk.0.attn_q.weight=q4_k",
            ["stored as q5_0, since q4_k needs rows that divide by 256: 1 of the matrices"],
        ),
        ("q4_k", "*=f32", []),
        (
            "f32",
            "output_norm.weight=f16",
            ["stored as f32, since f16 is for matrices alone: 1 of the tensors that --keep names"],
        ),
    ],
)
def test_the_notes_say_what_became_of_a_keep(type, keep, notes, checkpoint, tmp_path):
    done = convert.convert(
        "qwen3-embedding", checkpoint("qwen3-embedding"), tmp_path / "m.gguf", type=type, keep=[keep]
    )
    assert [note for note in done.notes if note.startswith("stored as")] == notes
