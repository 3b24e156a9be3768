"""`--file` with no other flag, a file of another model, and `parity verify`."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from command_line import TINY, edited, parity, reported, with_setting
from gates import rewrite
from safetensors.numpy import load_file, save_file

import convert
import parity as api
from convert import seeded
from convert.checkpoint import hub
from convert.models import REGISTRY

ARCH, FC1 = "qwen3-embedding", "blk.1.ffn_up.weight"


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """A local checkpoint, and its file in another folder."""
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(seeded.folder(ARCH, "seeded"), tmp_path / "tuned")
    (tmp_path / "out").mkdir()
    convert.convert(ARCH, "tuned", "out/m.gguf", type="f32")
    return folder


def change(folder, edit, **settings):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


@pytest.mark.slow
def test_run_the_api_and_a_gate_need_only_the_file(gguf_of, tmp_path):
    path = shutil.copy(gguf_of(ARCH), tmp_path / "m.gguf")
    outcome = reported("run", "--file", path)
    assert (outcome.status, outcome.report["facts"]["model"]) == (0, f"{ARCH}, seeded")
    assert api.run(file=path).passed
    assert parity("init", tmp_path / "first.toml", "--file", path).status == 0
    assert f'arch = "{ARCH}"' in (tmp_path / "first.toml").read_text()
    (tmp_path / "parity.toml").write_text('[[case]]\nname = "a"\nfile = "m.gguf"')
    assert [parity(command, tmp_path).status for command in ("freeze", "gate")] == [0, 0]
    edited(gguf_of(ARCH), path, FC1, np.negative)
    assert parity("gate", tmp_path).status == 1


def test_an_onnx_file_names_its_model_too(tmp_path):
    convert.convert(ARCH, "seeded", path := tmp_path / "m.onnx")
    assert reported("run", "--file", path).report["facts"]["model"] == f"{ARCH}, seeded"
    assert parity("verify", path).status == 0


def test_a_local_source_is_found_here_or_beside_the_file_and_else_refused(tuned, monkeypatch):
    monkeypatch.setitem(REGISTRY, ARCH, replace(REGISTRY[ARCH], published="no/such"))
    monkeypatch.setattr(hub, "fetch", lambda *_: hub.Fetched(seeded.folder("whisper", "seeded"), "0" * 40))
    assert f"{ARCH}, tuned" in parity("verify", "out/m.gguf").out
    shutil.move(tuned, "out")
    assert f"{ARCH}, out/tuned" in parity("verify", "out/m.gguf").out
    shutil.rmtree("out/tuned")
    assert parity("verify", "out/m.gguf").refused("converted from tuned", "--model")


def test_a_lost_source_that_was_the_published_model_is_found_by_its_hash(checkpoint, tmp_path):
    (link := tmp_path / "copy").symlink_to(checkpoint("whisper", TINY).weight_files[0].parent)
    convert.convert("whisper", link, tmp_path / "m.gguf")
    link.unlink()
    outcome = parity("verify", tmp_path / "m.gguf")
    assert outcome.status == 0 and f"whisper, {TINY}" in outcome.out


def test_other_weights_of_the_same_shape_fail(tuned):
    change(tuned, lambda tensors: {name: -values for name, values in tensors.items()})
    outcome = parity("verify", "out/m.gguf")
    assert outcome.status == 1 and "tuned has changed since" in outcome.out
    assert "and 26 more" in outcome.out


def test_another_width_or_depth_is_one_sentence(tuned, gguf_of):
    outcome = parity("run", "--file", gguf_of("whisper"), "--model", TINY)
    assert outcome.refused("another width", "is 128, not 384", "records as seeded", "--model")
    change(tuned, lambda all: {k: v for k, v in all.items() if "layers.3." not in k}, num_hidden_layers=3)
    assert parity("verify", "out/m.gguf").refused("another depth", "is 4, not 3")


@pytest.mark.parametrize("key", ["qwen3.block_count", "qwen3.embedding_length"])
def test_a_size_that_the_tensors_contradict_is_a_failure(key, gguf_of, tmp_path):
    outcome = parity("verify", with_setting(gguf_of(ARCH), tmp_path / "m.gguf", key, 3))
    assert outcome.status == 1 and f"{key}: is 3" in outcome.out


def test_a_lost_block_is_a_failure(gguf_of, checkpoint, tmp_path):
    lost = [each.name for each in convert.plan(ARCH, checkpoint(ARCH)).tensors if "blk.3." in each.name]
    rewrite(path := shutil.copy(gguf_of(ARCH), tmp_path / "m.gguf"), drop=lost)
    outcome = parity("verify", path)
    assert outcome.status == 1 and outcome.out.count("is missing") == len(lost)


def test_what_is_no_model_of_ours_is_refused(tmp_path):
    (path := tmp_path / "notes.txt").write_text("hello")
    assert parity("verify", path).refused(path, "not a GGUF")
    assert parity("run", "--file", tmp_path / "absent").refused("absent")


def test_verify_imports_no_torch_once_upstream_has_read_the_tokenizer(gguf_of):
    assert parity("verify", gguf_of("whisper", "q8_0")).status == 0
    done = subprocess.run(
        [sys.executable, "-m", "parity", "verify", gguf_of("whisper", "q8_0")],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and done.stdout.splitlines()[-1].startswith("PASS") and "numpy" in imported
    assert not imported & {"torch", "transformers"}
