import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml
from gates import CASE, GOLDEN, scale_tensor, tensor_named
from junitparser import JUnitXml

from parity.errors import ParityError
from parity.gates import config


@pytest.mark.slow
def test_pytest_collects_cases_and_its_fixture_asserts(project):
    project.write(CASE, CASE | {"name": "broken", "gguf": "broken.gguf"}, CASE | {"name": "unfrozen"})
    shutil.copy(project.folder / GOLDEN, project.folder / "parity.goldens/broken.safetensors")
    broken = shutil.copy(project.folder / "model.gguf", project.folder / "broken.gguf")
    scale_tensor(broken, tensor_named(broken, "enc.blocks.1.", "fc2.weight"), 2)
    (project.folder / "test_own.py").write_text(
        "import sys, pytest\n"
        "def test_fixture(parity):\n"
        "    assert not {'convert', 'numpy'} & set(sys.modules)\n"
        "    assert parity.gate(case='asr')['verdict'] == 'pass'\n"
        "    with pytest.raises(AssertionError, match='block_1_out'):\n"
        "        parity.gate(case=['broken'])\n"
    )

    def outcomes(*flags):
        plugins = ["-p", "parity.pytest_plugin", "-p", "xdist.plugin"]
        command = [sys.executable, "-m", "pytest", *plugins, "--junitxml=out.xml", *flags]
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        subprocess.run(command, cwd=project.folder, env=environment, capture_output=True)
        (suite,) = JUnitXml.fromfile(str(project.folder / "out.xml"))
        return {test.name: "".join(result.text for result in test.result) for test in suite}

    found = outcomes("-n", "2")
    assert (found["asr"], found["test_fixture"]) == ("", "")
    assert "first bad tap: block_1_out" in found["broken"]
    assert "Run parity freeze" in found["unfrozen"]


def test_the_action_passes_its_inputs_to_the_shell_as_text(project, tmp_path, pytestconfig):
    steps = yaml.safe_load((pytestconfig.rootpath / "action.yml").read_text())["runs"]["steps"]
    assert not any("${{" in step.get("run", "") for step in steps)
    name = "a b; $(touch ran) *"
    project.write(CASE | {"name": name}, CASE | {"name": "unfrozen"})
    (project.folder / GOLDEN).rename(config.select(project.file, {}).entries[0].golden)
    (tmp_path / "ggml-parity").symlink_to(sys.prefix)
    inputs = {
        "RUNNER_TEMP": str(tmp_path),
        "PYTHON": sys.executable,
        "CONFIG": "parity.toml",
        "CASES": name + "\n",
        "REPORTS": "my out",
    }
    (script,) = (step["run"] for step in steps if step.get("name") == "Gate")
    subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script], cwd=project.folder, env=os.environ | inputs, check=True
    )
    assert json.loads((project.folder / "my out/report.json").read_text())["cases"][0]["name"] == name
    assert not (project.folder / "ran").exists()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_the_example_workflow_and_its_use_of_the_action_pass_actionlint(tmp_path, pytestconfig):
    workflow = (pytestconfig.rootpath / "examples/ci/github.yml").read_text()
    (tmp_path / ".git").mkdir()
    (tmp_path / ".github/workflows").mkdir(parents=True)
    (tmp_path / ".github/workflows/parity.yml").write_text(workflow.replace("OWNER/ggml-parity@main", "./"))
    shutil.copy(pytestconfig.rootpath / "action.yml", tmp_path)
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_fixture_asserts_on_two_dumps(parity, tmp_path):
    for name, value in {"expected": 1.0, "near": 1.00001, "far": 1.1}.items():
        np.savez(tmp_path / name, out=np.full((3, 4), value))
    assert parity.compare(tmp_path / "expected.npz", tmp_path / "near.npz", limit=1e-4)["verdict"] == "pass"
    with pytest.raises(AssertionError, match="first bad tap: out"):
        parity.compare(tmp_path / "expected.npz", tmp_path / "far.npz", limit=1e-4)
    with pytest.raises(ParityError, match="unrecognized arguments: --no-limits"):
        parity.run(arch="whisper", limits=False)
