"""Whisper as other programs save it, and checkpoints that are intact but cannot be converted."""

import json
import shutil

import checkpoint_variants as variants
import numpy as np
import pytest
import torch
import whisper
from checkpoint_variants import Variant
from command_line import parity, reported

import convert
from convert.verify import verify


def as_mlx(made, name):
    """As mlx-whisper's Whisper lists its parameters."""
    content = torch.load(variants.write_openai_pt(made.folder, made.folder / "m.pt"))
    state = variants.renamed(content["model_state_dict"], {r"mlp\.0": "mlp1", r"mlp\.2": "mlp2"})
    state = {key: value.transpose(1, 2) if value.ndim == 3 else value for key, value in state.items()}
    del state["encoder.positional_embedding"]
    state["alignment_heads"] = torch.ones(2, 2, dtype=torch.int64)
    made.remove("m.pt", "model.safetensors")
    (made.folder / "config.json").write_text(json.dumps(content["dims"] | {"model_type": "whisper"}))
    if name.endswith(".npz"):
        np.savez(made.folder / name, **{key: value.numpy() for key, value in state.items()})
    else:
        made.put(state, name)


def as_ctranslate2(made, quantization=None):
    import ctranslate2

    copied = ["tokenizer.json", "preprocessor_config.json"]
    converter = ctranslate2.converters.TransformersConverter(str(made.folder), copy_files=copied)
    made.source = made.folder.with_name("ct2")
    converter.convert(str(made.source), quantization=quantization)


def as_speechbrain(made):
    made.put(made.take() | {"_mel_filters": whisper.audio.mel_filters("cpu", 80)}, "whisper.ckpt")
    (made.folder / "config.json").write_text('{"speechbrain_interface": "WhisperASR"}')


def as_espnet(made):
    state = variants.renamed(made.take(), variants.OPENAI_NAMES | {"^(..coder)": r"\1.\1s"})
    made.put(state | {"ctc.ctc_lo.weight": torch.ones(3, 128)}, "valid.acc.ave.pth")
    (made.folder / "config.json").unlink()
    (made.folder / "config.yaml").write_text("token_list:\n" + "- token\n" * 51865)


SAVERS = {
    "MLX npz": lambda made: as_mlx(made, "weights.npz"),
    "MLX safetensors": lambda made: as_mlx(made, "weights.safetensors"),
    "CTranslate2": as_ctranslate2,
    "SpeechBrain": as_speechbrain,
    "ESPnet": as_espnet,
}


@pytest.fixture
def made(tmp_path):
    return Variant.copy("whisper", tmp_path / "model")


def run(source, *flags):
    return reported("run", "--arch", "whisper", "--model", source, "--threads", 1, *flags)


@pytest.mark.parametrize("saver", SAVERS)
def test_it_converts_to_the_same_model(saver, made, gguf_of):
    SAVERS[saver](made)
    opened = convert.open_source("auto", made.source)
    differing = [problem.name for problem in verify("whisper", opened, gguf_of("whisper")).problems]
    assert opened.maker == saver.split()[0]
    assert differing == ["enc.pos_emb.weight"] * ("MLX" in saver)  # MLX computes it; the seeded one is scaled
    if differing:
        table = whisper.model.sinusoids(1500, 128).numpy()
        np.testing.assert_allclose(opened.tensor("encoder.positional_embedding"), table, atol=2e-4)


@pytest.mark.thinned("CTranslate2")
@pytest.mark.parametrize("saver", SAVERS)
def test_it_is_judged_and_the_report_says_what_was_trusted(saver, made):
    SAVERS[saver](made)
    outcome = run(made.source, "--signal", "speech:8000")
    assert outcome.status == 0
    assert f"the converter's reading of {saver.split()[0]}'s layout" in outcome.out


@pytest.mark.parametrize("saver", ["MLX npz", "CTranslate2"])
def test_a_damaged_file_of_theirs_converts_or_is_refused(saver, made):
    SAVERS[saver](made)
    (path,), random = convert.open_source("auto", made.source).weight_files, np.random.default_rng(0)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(convert.ConvertError, match="truncated or damaged"):
        convert.open_source("auto", made.source)
    refusals = 0
    for at in random.integers(200, size=20):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            convert.open_source("auto", made.source).digest()
        except convert.ConvertError:
            refusals += 1
    assert refusals >= 5


def test_ctranslate2s_int8_is_recognised(made):
    as_ctranslate2(made, "int8")
    with pytest.raises(convert.ConvertError, match="already quantized, by CTranslate2 into int8"):
        convert.open_source("auto", made.source)


@pytest.mark.parametrize(
    ("beside", "tool"),
    [
        ("weight.absmax", "bitsandbytes"),
        ("SCB", "bitsandbytes"),
        ("scales", "MLX"),
        ("qweight", "GPTQ or AWQ"),
    ],
)
def test_packed_weights_are_recognised(beside, tool, made):
    module = "model.encoder.layers.0.fc1"
    packed = {
        f"{module}.weight": torch.zeros(32768, 1, dtype=torch.uint8),
        f"{module}.{beside}": torch.ones(8),
    }
    made.put(made.take() | packed)
    with pytest.raises(convert.ConvertError, match=f"already quantized, by {tool}"):
        convert.open_source("auto", made.source)


def test_forced_aligner_in_transformers_layout_is_recognised(tmp_path):
    made = variants.build("qwen3-asr", "qwen3_asr_transformers_layout", tmp_path)
    made.put(made.take() | {"score.weight": torch.zeros(50, 96)})
    with pytest.raises(convert.ConvertError, match="is Qwen3-ForcedAligner"):
        convert.open_source("auto", made.source)


def test_the_file_that_was_taken_from_a_trainers_folder_is_named(made):
    (made.folder / "checkpoint-500").mkdir()
    shutil.copy(made.weights, made.folder / "best.pt")
    (note,) = convert.open_source("auto", made.source).notes
    assert note.startswith("took model.safetensors and left best.pt, checkpoint-500;")


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "layout"), [(100, "transformers"), (750, "openai")])
def test_a_short_context_is_judged_and_gated_in_its_own_windows(rows, layout, made, tmp_path):
    state, table = made.take(), "model.encoder.embed_positions.weight"
    made.put(state | {table: state[table][:rows]})
    made.edit(lambda config: config.update(max_source_positions=rows))
    source = (
        variants.write_openai_pt(made.folder, made.folder / "m.pt") if layout == "openai" else made.folder
    )
    signal = f"speech:{rows * 320 + 8000}"
    outcome = run(source, "--signal", signal)
    assert outcome.status == 0
    assert [case["name"] for case in outcome.report["cases"]] == [
        f"{signal} [0-{rows / 50:g} s]",
        f"{signal} [{rows / 50:g}-{rows / 50 + 0.5:g} s]",
    ]
    convert.convert("whisper", source, tmp_path / "m.gguf")
    (project := tmp_path / "parity.toml").write_text(
        f'version = 1\n[[case]]\nname = "short"\narch = "whisper"\nmodel = "{source}"\ngguf = "m.gguf"\nsignal = ["{signal}"]\n'
    )
    assert parity("freeze", project).status == 0
    shutil.rmtree(made.folder)
    assert parity("gate", project).status == 0
