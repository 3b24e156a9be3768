"""What is missing, damaged or unrepresentable gets one message, with its cause and its fix."""

import json
import os
import subprocess
import sys

import checkpoint_variants as variants
import pytest
import torch
from checkpoint_variants import Variant

import convert
from convert.checkpoint import bounds
from convert.cli import main

FC1 = "model.encoder.layers.2.fc1.weight"


@pytest.fixture
def whisper(tmp_path):
    return Variant.copy("whisper", tmp_path / "model")


@pytest.fixture
def refusal(tmp_path, capsys):
    """Runs the command, which must fail cleanly and leave an earlier output as it was."""

    def run(source, *flags, arch="auto"):
        out = tmp_path / "out" / "m.gguf"
        out.parent.mkdir(exist_ok=True)
        out.write_bytes(b"earlier")
        capsys.readouterr()
        status = main([arch, str(getattr(source, "source", source)), str(out), *map(str, flags)])
        printed = capsys.readouterr()
        assert (status, printed.out) == (2, "")
        assert printed.err.startswith("error: ")
        assert printed.err.count("\n") == 1
        assert [(path.name, path.read_bytes()) for path in out.parent.iterdir()] == [("m.gguf", b"earlier")]
        return printed.err

    return run


def with_value(made, name, value):
    state = made.take()
    state[name].view(-1)[77] = value
    made.put(state)
    return made


def test_a_missing_shard_is_named(whisper, refusal):
    whisper.shard()
    whisper.remove("model-00002-*")
    assert "model-00002-of-00003.safetensors is listed in model.safetensors.index.json" in refusal(whisper)
    whisper.remove("*.index.json")
    assert "all 3 shards" in refusal(whisper)


@pytest.mark.parametrize("arch", ["whisper", "sensevoice"])
@pytest.mark.parametrize("kept", [0, 5, 300, -1000])
def test_a_truncated_download_is_named(arch, kept, tmp_path, refusal):
    made = Variant.copy(arch, tmp_path / "model")
    made.weights.write_bytes(made.weights.read_bytes()[:kept])
    message = refusal(made)
    assert str(made.weights) in message
    assert "truncated" in message or "empty" in message


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer_is_named(name, whisper, refusal):
    (whisper.folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert f"{name} is a Git LFS pointer" in refusal(whisper)


def test_a_dangling_link_is_not_taken_for_an_absent_file(whisper, refusal):
    whisper.remove("generation_config.json")
    (whisper.folder / "generation_config.json").symlink_to("gone")
    assert "generation_config.json is a link to a file that is gone" in refusal(whisper)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_an_index_cannot_name_a_file_outside_its_folder(how, whisper, tmp_path, refusal):
    whisper.shard()
    name = "model-00001-of-00003.safetensors"
    outside = (whisper.folder / name).rename(tmp_path / name)
    if how == "link":
        (whisper.folder / name).symlink_to(outside)
    else:
        index = whisper.folder / "model.safetensors.index.json"
        index.write_text(index.read_text().replace(name, f"../{name}" if how == "relative" else str(outside)))
    assert "outside its folder" in refusal(whisper)


def test_a_config_cannot_name_a_file_outside_its_folder(tmp_path, refusal):
    made = Variant.copy("sensevoice", tmp_path / "model")
    outside = (made.folder / "am.mvn").rename(tmp_path / "am.mvn")
    made.edit(lambda c: c["frontend_conf"].update(cmvn_file=str(outside)))
    made.edit(
        lambda c: c["file_path_metas"]["frontend_conf"].update(cmvn_file="../am.mvn"), "configuration.json"
    )
    assert "no am.mvn" in refusal(made)


def test_code_in_a_pickle_or_in_yaml_is_not_run(tmp_path, refusal):
    made, marker = Variant.copy("sensevoice", tmp_path / "model"), tmp_path / "ran"

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    state = made.take()
    made.put({"state_dict": state, "extra": MakesAFolder()})
    assert "never run" in refusal(made)
    made.put(state)
    (made.folder / "config.yaml").write_text(f"a: !!python/object/apply:os.mkdir ['{marker}']")
    assert "not plain YAML" in refusal(made)
    assert not marker.exists()


@pytest.mark.parametrize("arch", variants.ALL)
def test_a_missing_an_extra_and_a_misshapen_tensor_are_named(arch, tmp_path, refusal):
    made, name = Variant.copy(arch, tmp_path / "model"), f"{variants.LINEAR[arch]}.weight"
    state = made.take()
    made.put({key: value for key, value in state.items() if key != name})
    assert f"lacks the tensor {name}" in refusal(made)
    made.put(state | {"classifier.weight": torch.zeros(2)})
    assert "holds classifier.weight" in refusal(made)
    made.put(state | {name: state[name][:-1]})
    assert f"{name} has shape" in refusal(made)
    made.put(state | {name: state[name].to(torch.int8)})
    assert f"{name} holds int8" in refusal(made)


@pytest.mark.parametrize("arch", variants.ALL)
def test_a_wrong_architecture_names_the_right_one(arch, checkpoint, refusal):
    folder = checkpoint(arch).files[0].parent
    for wrong in set(variants.ALL) - {arch}:
        assert f"Use {arch} as ARCH" in refusal(folder, arch=wrong)


def test_a_base_of_another_architecture_is_refused(whisper, checkpoint, refusal):
    assert "is a sensevoice checkpoint" in refusal(
        whisper, "--base", checkpoint("sensevoice").files[0].parent
    )


def test_an_untied_head_is_refused(whisper, refusal):
    state, (embedding, head) = whisper.take(), variants.TIED["whisper"]
    whisper.put(state | {head: state[embedding] * 1.001})
    assert f"{head} differs from {embedding}" in refusal(whisper)
    whisper.put(state)
    whisper.edit(lambda config: config.update(tie_word_embeddings=False))
    assert f"lacks the tensor {head}" in refusal(whisper)


@pytest.mark.parametrize("type", ["f32", "bf16", "q8_0"])
@pytest.mark.parametrize(("value", "word"), [(float("nan"), "NaN"), (float("-inf"), "Inf")])
def test_weights_that_are_not_finite_are_named(value, word, type, whisper, refusal):
    assert f"{FC1} holds {word}" in refusal(with_value(whisper, FC1, value), "--type", type)


@pytest.mark.filterwarnings("error")
def test_a_signalling_nan_is_named_without_a_warning(whisper, refusal):
    state = whisper.take()
    state[FC1].view(torch.int32)[0, 0] = 0x7F800001
    whisper.put(state)
    assert f"{FC1} holds NaN" in refusal(whisper)


def test_a_nan_is_found_in_weights_that_are_only_copied(tmp_path, refusal):
    made, name = Variant.copy("qwen3-embedding", tmp_path / "model"), "layers.3.mlp.up_proj.weight"
    assert f"{name} holds NaN" in refusal(with_value(made, name, float("nan")))


@pytest.mark.parametrize(
    ("type", "value"), [("f16", 65520.0), ("bf16", 3.4e38), ("q8_0", 1e7), ("q4_1", -7e4), ("q5_0", 1e30)]
)
def test_a_value_that_the_type_cannot_hold_is_refused_with_a_fix_that_works(type, value, whisper, refusal):
    rule = "enc.blocks.2.ffn.fc1.weight=f32"
    message = refusal(with_value(whisper, FC1, value), "--type", type)
    assert f"{FC1} holds {value:g}, which {type} cannot hold" in message
    assert f"--keep '{rule}'" in message
    convert.convert("whisper", whisper.source, whisper.folder / "m.gguf", type=type, keep=[rule])


def test_the_largest_f16_is_held(whisper):
    done = convert.convert(
        "whisper", with_value(whisper, FC1, 65519.0).source, whisper.folder / "m.gguf", type="f16"
    )
    assert done.types["enc.blocks.2.ffn.fc1.weight"] == "f16"


@pytest.mark.parametrize(
    ("arch", "name", "cause"),
    [
        ("whisper", "lora_adapter_alone", "LoRA adapter alone"),
        ("whisper", "tokenizer_from_base", "no tokenizer"),
        ("qwen3-asr", "tokenizer_from_base", "no tokenizer"),
        ("sensevoice", "tokenizer_from_base", "no SentencePiece model"),
        ("sensevoice", "funasr_training_folder", "no am.mvn"),
        ("funasr-nano", "language_model_from_base", "without its language model"),
        ("qwen3-embedding", "every_side_file_from_base", "rope_theta"),
    ],
)
def test_what_only_a_base_can_supply_asks_for_one(arch, name, cause, tmp_path, refusal):
    message = refusal(variants.build(arch, name, tmp_path))
    assert cause in message
    assert "--base" in message


def test_lora_factors_with_no_scale_are_refused(tmp_path, refusal):
    made = variants.build("whisper", "lora_unmerged", tmp_path)
    made.remove("adapter_config.json")
    assert "no adapter_config.json" in refusal(made)


@pytest.mark.parametrize(
    ("arch", "file", "change", "cause"),
    [
        ("whisper", None, {"encoder_layers": 3}, "encoder_layers = 3, but the weights have 4"),
        ("whisper", None, {"encoder_attention_heads": 3}, "does not divide"),
        ("whisper", None, {"d_model": "128"}, "whole number"),
        ("whisper", None, {"activation_function": "relu"}, "only 'gelu'"),
        ("whisper", "preprocessor_config.json", {"feature_size": 128}, "the weights have 80"),
        ("whisper", "preprocessor_config.json", {"sampling_rate": 8000}, "only 16000"),
        ("whisper", "generation_config.json", {"suppress_tokens": [10**6]}, "token ids below"),
        ("qwen3-embedding", None, {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "plain RoPE"),
        ("sensevoice", None, {"frontend_conf": {"window": "povey"}}, "only 'hamming'"),
    ],
)
def test_a_config_that_contradicts_the_weights_or_the_format_is_refused(
    arch, file, change, cause, tmp_path, refusal
):
    made = Variant.copy(arch, tmp_path / "model")
    made.edit(lambda config: config.update(change), file)
    assert cause in refusal(made)


def test_a_tokenizer_larger_than_the_embedding_is_refused(whisper, refusal):
    (whisper.folder / "added_tokens.json").write_text(json.dumps({"<new>": 5000}))
    assert "ids up to 5000" in refusal(whisper)


def test_text_saved_in_a_code_page_is_refused(whisper, refusal):
    path = whisper.folder / "tokenizer.json"
    path.write_bytes(path.read_text(encoding="utf-8").encode("cp1252", errors="replace"))
    assert "tokenizer.json is not UTF-8" in refusal(whisper)


def test_several_candidates_are_not_chosen_between(whisper, refusal):
    state = whisper.take()
    whisper.put(state, "a.pt"), whisper.put(state, "b.pt")
    assert "several weight files (a.pt, b.pt)" in refusal(whisper)


def test_a_gguf_as_the_source_is_recognised(gguf_of, refusal):
    assert "already a ggml model" in refusal(gguf_of("whisper"))


def test_claims_past_the_limits_are_refused(whisper, refusal):
    whisper.weights.write_bytes((bounds.SAFETENSORS_HEADER_BYTES + 1).to_bytes(8, "little") + b"{}")
    assert "the limit is" in refusal(whisper)
    header = json.dumps(dict.fromkeys(map(str, range(bounds.TENSORS + 1)))).encode()
    whisper.weights.write_bytes(len(header).to_bytes(8, "little") + header)
    assert "100,001 tensors" in refusal(whisper)


def test_a_side_file_past_the_limit_is_refused(whisper, refusal):
    os.truncate(whisper.folder / "config.json", bounds.SIDE_FILE_BYTES + 1)
    assert "config.json is over the limit" in refusal(whisper)


def test_a_tensor_labelled_with_a_type_it_does_not_hold_is_named(whisper, refusal):
    whisper.weights.write_bytes(whisper.weights.read_bytes().replace(b'"F32"', b'"F16"', 1))
    assert "is labelled F16" in refusal(whisper)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--keep", "enc.blocks.9.*=f16"], "matches no tensor"),
        (["--keep", "f16"], "PATTERN=TYPE"),
        (["--keep", "enc.*=q3"], "no type 'q3'"),
        (["--keep", "*.gate.*=q8_0"], "Give both the same type"),
        (["--recipe", "absent.json"], "cannot read absent.json"),
    ],
)
def test_a_mistaken_choice_of_types_is_refused(flags, cause, checkpoint, refusal):
    assert cause in refusal(checkpoint("qwen3-asr").files[0].parent, *flags)


def yaml_that_multiplies():
    levels = (f"k{n}: &k{n} {{<<: [{', '.join([f'*k{n - 1}'] * 50)}]}}" for n in range(1, 9))
    return "\n".join(["k0: &k0 {a: 1}", *levels]).encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.yaml", yaml_that_multiplies),
        ("config.yaml", lambda: b"[" * 100_000),
        ("configuration.json", lambda: b"[" * 1_000_000),
        ("model.pt", lambda: (2**62).to_bytes(8, "little") + b"{"),
        pytest.param(
            "configuration.json",
            lambda: b"[" + b"{}," * (bounds.SIDE_FILE_BYTES // 3 - 2) + b"0]",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_file_that_would_expand_is_refused_within_2_gb(name, content, tmp_path):
    made = variants.build("sensevoice", "sharded_safetensors", tmp_path)
    (made.folder / name).write_bytes(content())
    code = "import resource, runpy; resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2); runpy.run_module('convert')"
    source = made.folder / name if name == "model.pt" else made.folder
    command = [sys.executable, "-c", code, "auto", source, tmp_path / "m.gguf"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert done.stderr.startswith(f"error: {made.folder}")
