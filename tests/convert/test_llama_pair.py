"""Qwen3-ASR as llama.cpp's text model and projector."""

import shutil
import subprocess

import checkpoint_variants as variants
import gguf
import numpy as np
import pytest
from command_line import parity, reported, wav
from other_runtimes import changed, needs

import convert
from convert.formats.gguf_reader import GgufFile

UP, DOWN = "a.blk.1.ffn_up.weight", "blk.1.ffn_down.weight"


@pytest.fixture
def pair(checkpoint, tmp_path):
    opened = checkpoint("qwen3-asr")
    return convert.convert("qwen3-asr", opened, tmp_path / "asr.gguf", type="f16", format="llama-cpp").files


def test_each_name_is_the_one_that_llama_cpps_own_map_gives(checkpoint):
    plan = convert.formats.registry.named("llama-cpp", "qwen3-asr").plan("qwen3-asr", checkpoint("qwen3-asr"))
    maps = {True: gguf.MODEL_ARCH.MMPROJ, False: gguf.MODEL_ARCH.QWEN3VL}
    for tensor in (each for each in plan.tensors if each.sources):
        source = tensor.sources[0].removeprefix("thinker.")
        assert (
            gguf.TensorNameMap(maps[tensor.encoder], 4).get_name(source, (".weight", ".bias")) == tensor.name
        )


@pytest.mark.slow
@pytest.mark.parametrize("which", [0, 1], ids=["text", "projector"])
def test_either_file_stands_for_both(which, pair):
    assert [path.name for path in pair] == ["asr.gguf", "mmproj-asr.gguf"]
    assert pair[1 - which].name in parity("inspect", pair[which]).out
    assert parity("run", "--file", pair[which], "--signal", "speech:9000").status == 0
    for path, name in zip(pair, (DOWN, UP), strict=True):
        changed(path, path, name, np.negative)
    outcome = reported("run", "--file", pair[which], "--signal", "speech:9000")
    assert {problem["name"] for problem in outcome.case["problems"]} == {UP, DOWN}
    assert outcome.case["first_bad"] == "block_1_out"


@pytest.mark.slow
def test_a_gate_sees_a_change_in_the_partner(pair, tmp_path):
    (tmp_path / "parity.toml").write_text(
        '[[case]]\nname = "a"\ngguf = "mmproj-asr.gguf"\nsignal = "speech:9000"'
    )
    assert [parity(command, tmp_path).status for command in ("freeze", "gate")] == [0, 0]
    changed(pair[0], pair[0], DOWN, np.negative)
    assert f"{DOWN}: differs from the file that was frozen" in parity("gate", tmp_path).out


def test_a_partner_is_the_one_of_its_name_or_the_only_free_one(pair, tmp_path):
    text, projector = pair
    other = projector.rename(tmp_path / "mmproj-asr-F16.gguf")
    assert f"its partner {other.name}" in parity("verify", text).out
    shutil.copy(other, tmp_path / "mmproj-asr-again.gguf")
    assert parity("verify", text).refused("Pass the projector")
    text.unlink()
    outcome = parity("verify", other)
    assert outcome.status == 0 and "only this projector was checked" in outcome.out


def test_a_wrong_position_table_is_named(pair):
    name = "a.position_embd.weight"
    changed(pair[1], pair[1], name, lambda table: np.roll(table, 1, axis=0))
    assert f"{name}: is up to" in parity("verify", pair[0]).out


def test_what_llama_cpp_cannot_be_told_is_refused(tmp_path):
    made = variants.Variant.copy("qwen3-asr", tmp_path / "model")
    made.edit(lambda config: config["thinker_config"]["audio_config"].update(n_window=100))
    assert parity("convert", "auto", made.source, tmp_path / "m.gguf", "--format", "llama-cpp").refused(
        "n_window"
    )
    assert not list(tmp_path.glob("*.gguf"))


@needs("llama-mtmd-cli")
def test_llama_cpp_loads_the_pair_and_its_quantizers_text_model_passes(pair, speech, tmp_path):
    text, projector = pair
    subprocess.run(["llama-quantize", text, tmp_path / "q", "q8_0"], capture_output=True, check=True)
    (tmp_path / "q").replace(text)
    assert GgufFile(text).tensors[DOWN].type == "q8_0" and parity("verify", text).status == 0
    flags = ["--audio", wav(tmp_path / "a.wav", speech, 2), "-p", "x", "-n", "1", "-c", "512", "-t", "1"]
    done = subprocess.run(["llama-mtmd-cli", "-m", text, "--mmproj", projector, *flags], capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("which", [0, 1], ids=["text", "projector"])
@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"<html>", b"GGUF"]
)
def test_a_damaged_partner_is_refused_by_name(which, content, pair):
    pair[which].write_bytes(content)
    assert parity("verify", pair[1 - which]).refused(pair[which].name)
