import importlib.metadata
import os
import subprocess
import sys
import tomllib

import pytest
from gates import CASE

from parity.gates.needs import requirements


def test_the_light_dependencies_are_among_the_projects(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())
    assert set(project["dependency-groups"]["gate"]) < set(project["project"]["dependencies"])


@pytest.mark.parametrize(
    ("keys", "extras", "wanted"),
    [
        ({}, [], set()),
        ({"gguf": None, "dump": "later.safetensors"}, [], set()),
        ({"audio": ["talk.m4a"]}, [], {"av"}),
        ({"engine": "transcribe-cpp"}, [], {"transcribe-cpp"}),
        ({}, ["onnx"], {"onnxruntime"}),
        ({"gguf": None}, [], {"av", "torch"}),
        ({}, ["funasr"], {"av", "torch", "funasr"}),
    ],
)
def test_it_adds_only_what_the_cases_need(project, keys, extras, wanted):
    project.write(CASE | keys)
    found = requirements(str(project.file), extras)
    assert set(found) <= {line.partition(";")[0] for line in importlib.metadata.requires("ggml-parity")}
    watched = ("av", "torch", "transcribe-cpp", "onnxruntime", "funasr")
    assert {name for name in watched if any(each.startswith(name) for each in found)} == wanted


def test_a_command_that_needs_more_says_so(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    (project.folder / "a.wav").write_bytes(b"\0\0\0\x20ftypM4A ")
    outcome = project.gate()
    assert outcome.status == 2 and "needs the Python module av" in outcome.err


def test_make_installs_ggml_into_its_own_environment_whatever_python_it_is_given(tmp_path, pytestconfig):
    for name in (".venv", "scripts"):
        (tmp_path / name).mkdir()
    for name in ("constraints.txt", ".venv/.tools"):
        (tmp_path / name).touch()
    (stub := tmp_path / "scripts/install-ggml").write_text('#!/bin/sh\necho "$PYTHON" > used\n')
    stub.chmod(0o755)
    words = ["make", "-f", pytestconfig.rootpath / "Makefile", ".venv/.ggml-cpu", "PYTHON=/some/python"]
    subprocess.run(words, cwd=tmp_path, env=os.environ | {"MAKEFLAGS": ""}, check=True, capture_output=True)
    assert (tmp_path / "used").read_text() == ".venv/bin/python\n"
