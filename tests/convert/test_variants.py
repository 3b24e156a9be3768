"""Every form of a checkpoint converts to the same file as the clean one."""

import os
import subprocess
import sys

import checkpoint_variants as variants
import numpy as np
import pytest
import safetensors.torch
import torch

import convert
from convert import seeded
from convert.formats.gguf_reader import GgufFile
from convert.verify import verify
from dumps import loaders
from dumps.loaders import audit


def content(path):
    file = GgufFile(path)
    metadata = {k: v for k, v in file.metadata.items() if not k.startswith(("ggml_parity.", "general.name"))}
    return metadata, {
        name: (record.shape, record.type, bytes(file.raw(name))) for name, record in file.tensors.items()
    }


@pytest.mark.thinned(every=2)
@pytest.mark.parametrize(("arch", "name"), variants.CASES)
def test_a_variant_converts_like_the_clean_checkpoint(arch, name, gguf_of, tmp_path):
    made = variants.build(arch, name, tmp_path)
    opened = convert.open_source("auto", made.source, base=made.base)
    done = convert.convert("auto", opened, tmp_path / "variant.gguf", type="f32")
    clean = gguf_of(arch) if made.clean == seeded.folder(arch, "seeded") else tmp_path / "clean.gguf"
    if not clean.exists():
        convert.convert(arch, made.clean, clean, type="f32")
    assert done.arch == arch
    assert opened.seeded
    (metadata, tensors), (clean_metadata, clean_tensors) = (
        content(done.files[0]),
        content(clean),
    )
    assert tensors.keys() == clean_tensors.keys()
    assert [name for name in tensors if tensors[name] != clean_tensors[name]] == []
    assert metadata == clean_metadata
    assert verify(arch, opened, clean).problems == []
    theirs, plan = loaders.read(opened), convert.plan(arch, opened)
    sources = {tensor.name: tensor.sources for tensor in plan.tensors}
    assert [
        *audit.weights(opened, theirs),
        *audit.decoder_names(sources),
        *audit.settings(theirs, plan.metadata),
    ] == []


@pytest.mark.parametrize(
    ("arch", "name", "note"),
    [
        ("whisper", "no_preprocessor_config", "no preprocessor config"),
        ("whisper", "generation_settings_in_the_config", "no generation config"),
        ("whisper", "null_keys", "d_model: 128, from the weights"),
        ("whisper", "lora_adapter_alone", "merged LoRA"),
        ("qwen3-asr", "tokenizer_from_base", "tokenizer is that of --base"),
        ("funasr-nano", "language_model_from_base", "language model is that of --base"),
    ],
)
def test_what_was_derived_or_borrowed_is_said(arch, name, note, tmp_path):
    made = variants.build(arch, name, tmp_path)
    assert note in "\n".join(convert.convert(arch, made.source, tmp_path / "m.gguf", base=made.base).notes)


@pytest.mark.parametrize("arch", variants.ALL)
def test_a_clean_checkpoint_needs_no_notes(arch, tmp_path):
    assert convert.convert(arch, "seeded", tmp_path / "m.gguf").notes == ()


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("distilled_decoder", "stt.whisper.decoder.n_layers", 1),
        ("mel_bins_128", "stt.frontend.num_mels", 128),
        ("config_names_another_dtype", "general.file_type", 0),
        ("f16_source", "general.file_type", 1),
        ("bf16_source", "general.file_type", 32),
    ],
)
def test_metadata_follows_the_weights(name, key, value, tmp_path):
    made = variants.build("whisper", name, tmp_path)
    convert.convert("whisper", made.source, tmp_path / "m.gguf", base=made.base)
    assert GgufFile(tmp_path / "m.gguf").metadata[key] == value


def test_new_rows_are_named_by_their_added_token_or_as_unused(tmp_path):
    made = variants.build("whisper", "added_tokens", tmp_path)
    variants._resize_vocabulary(made, 1)
    tokens = convert.plan("whisper", convert.open_source("whisper", made.source)).metadata[
        "tokenizer.ggml.tokens"
    ]
    assert tokens[-3:] == ["<|30.00|>", "größe", f"<|unused_{len(tokens) - 1}|>"]


def test_a_merge_that_starts_with_a_hash_is_kept(gguf_of):
    merges = GgufFile(gguf_of("qwen3-asr")).metadata["tokenizer.ggml.merges"]
    assert merges[0] == "s y"
    assert "# #" in merges


def test_the_locale_does_not_decide_how_text_is_read(gguf_of, tmp_path):
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    strict = ["-X", "warn_default_encoding", "-W", "error::EncodingWarning"]
    command = [
        sys.executable,
        *strict,
        "-m",
        "convert",
        "qwen3-asr",
        "seeded",
        tmp_path / "m.gguf",
        "--type",
        "f32",
    ]
    expected = gguf_of("qwen3-asr").read_bytes()
    subprocess.run(command, env=environment, check=True)
    assert (tmp_path / "m.gguf").read_bytes() == expected


def test_the_digest_follows_content_and_not_container_or_place(checkpoint, tmp_path):
    digest = checkpoint("whisper").digest()
    made = variants.build("whisper", "pytorch_model_bin", tmp_path)
    assert convert.open_source("whisper", made.source).digest() == digest
    made.edit(lambda config: config.update(suppress_tokens=[1]), "generation_config.json")
    assert convert.open_source("whisper", made.source).digest() != digest

    other = variants.Variant.copy("whisper", tmp_path / "other")
    state = other.take()
    state["model.decoder.layer_norm.bias"][3] += 1
    other.put(state)
    assert convert.open_source("whisper", other.source).digest() != digest


def test_dora_embedding_and_retrained_modules_of_an_adapter_are_applied(checkpoint, tmp_path):
    base, made = checkpoint("whisper"), variants.build("whisper", "lora_adapter_alone", tmp_path)
    linear, table = variants.LINEAR["whisper"], "model.decoder.embed_tokens"
    state = variants.renamed(
        safetensors.torch.load_file(made.folder / "adapter_model.safetensors"), {r"^base_model\.model\.": ""}
    )
    rows, width = base.shape(f"{table}.weight")
    a, b = (
        torch.arange(4.0 * rows).reshape(4, rows) / rows,
        torch.arange(4.0 * width).reshape(width, 4) / width,
    )
    state |= {f"{table}.lora_embedding_A": a, f"{table}.lora_embedding_B": b}
    state |= {f"{linear}.lora_magnitude_vector": torch.full([width], 3.0)}
    made.put(state | {"model.encoder.layer_norm.bias": torch.ones(width)}, "adapter_model.safetensors")

    merged = convert.open_source("whisper", made.source, base=made.base)
    plain = convert.open_source("whisper", made.clean).tensor(f"{linear}.weight")
    expected = 3 * plain / np.linalg.norm(plain, axis=1, keepdims=True)
    np.testing.assert_allclose(merged.tensor(f"{linear}.weight"), expected, rtol=1e-5)
    expected = base.tensor(f"{table}.weight") + 2 * (b @ a).T.numpy()
    np.testing.assert_allclose(merged.tensor(f"{table}.weight"), expected, rtol=1e-5, atol=1e-6)
    assert (merged.tensor("model.encoder.layer_norm.bias") == 1).all()


@pytest.mark.parametrize(
    "kept",
    [
        ["tokenizer.json"],
        ["vocab.json", "merges.txt"],
        ["vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"],
        ["vocab.json", "merges.txt", "tokenizer_config.json"],
        [],
    ],
    ids=",".join,
)
def test_published_whisper_needs_only_some_of_its_side_files(kept, tmp_path):
    published = convert.open_source("whisper")
    for name in ("model.safetensors", *kept):
        (tmp_path / name).symlink_to(published.side_file(name))
    expected = convert.plan("whisper", published).metadata
    found = convert.plan("whisper", convert.open_source("whisper", tmp_path)).metadata
    for metadata in (expected, found):  # <|nocaptions|> there, and <|nospeech|> in openai-whisper
        del metadata["tokenizer.ggml.tokens"][50362]
    assert [key for key in expected if found[key] != expected[key]] == []
