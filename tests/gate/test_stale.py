"""A golden goes stale with any file that its reference was built from."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from gates import CASE, Project

from parity.cli import main

LAYERS = (
    "from torch import nn\ndef net(): return nn.Sequential(nn.Linear(16, 32), nn.{}(), nn.Linear(32, 8))\n"
)
MODEL = """
import json, pathlib, sys, safetensors, torch
HERE = pathlib.Path(__file__).parent

class Scaled(torch.nn.Module):
    def __init__(self, inner, gain):
        super().__init__()
        self.inner, self.gain = inner, gain

    def forward(self, x):
        import late
        return self.inner(x * late.FACTOR) * self.gain

def build():
    sys.path.insert(0, str(HERE / "src"))
    import layers
    torch.manual_seed(0)
    with safetensors.safe_open(f"{HERE}/data/gain.safetensors", "pt") as file:
        gain = file.get_tensor("gain") * len(json.loads((HERE / "vocab.json").read_text()))
    return Scaled(layers.net(), gain), torch.randn(40, 16)
"""
PORT = "import model, numpy; m, x = model.build(); numpy.savez('port.npz', output=m(x).detach())"


def model_in(folder, activation):
    for name in ("src", "data"):
        (folder / name).mkdir(parents=True)
    files = {"model.py": MODEL, "src/layers.py": LAYERS.format(activation), "late.py": "FACTOR = 2"}
    for name, text in (files | {"vocab.json": '["a"]', "notes.txt": ""}).items():
        (folder / name).write_text(text)
    safetensors.numpy.save_file({"gain": np.ones(8, "f")}, folder / "data/gain.safetensors")
    return {"name": folder.name, "arch": f"{folder.name}/model.py:build", "dump": "a/port.npz"}


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    Project(folder, None).write(model_in(folder / "a", "ReLU"), model_in(folder / "b", "Sigmoid"))
    subprocess.run([sys.executable, "-c", PORT], cwd=folder / "a", check=True)
    assert main(["freeze", str(folder)]) == 0
    return folder


@pytest.fixture
def own(two_models, tmp_path, capsys):
    return Project(shutil.copytree(two_models, tmp_path / "moved"), capsys)


@pytest.mark.slow
def test_two_models_each_get_their_own_modules(own):
    assert [case["verdict"] for case in own.gate().report["cases"]] == ["pass", "fail"]


@pytest.mark.parametrize("name", ["src/layers.py", "late.py", "vocab.json", "data/gain.safetensors"])
def test_each_file_that_it_reads_makes_it_stale(own, name):
    with (own.folder / "a" / name).open("ab") as file:
        file.write(b" ")
    assert (outcome := own.gate("--case", "a")).status == 2 and f"a/{name}" in outcome.err


def test_other_files_do_not_and_its_weights_need_not_be_there(own):
    (own.folder / "a/notes.txt").write_text("more")
    (own.folder / "a/data/gain.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    (own.folder / "a/vocab.json").unlink()
    shutil.rmtree(own.folder / "b")
    assert own.gate("--case", "a").status == 0


@pytest.mark.slow
def test_a_file_is_stale_when_its_checkpoint_is_at_hand_and_has_changed(project, checkpoint):
    folder = shutil.copytree(checkpoint("qwen3-asr").weight_files[0].parent, project.folder / "tuned")
    project.write(CASE | {"model": "tuned"})
    assert project.freeze().status == 0
    (weights,) = folder.glob("*.safetensors")
    tensors = safetensors.numpy.load_file(weights)
    safetensors.numpy.save_file(tensors, weights, {"saved": "again"})
    assert project.gate().status == 0

    safetensors.numpy.save_file({name: 2 * each for name, each in tensors.items()}, weights)
    assert (outcome := project.gate()).status == 2 and f"has changed, in tuned/{weights.name}" in outcome.err
    shutil.rmtree(folder)
    assert project.gate().status == 0
