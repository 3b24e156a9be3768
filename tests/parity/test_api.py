import json
import os
import pkgutil
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from command_line import TINY, reported, wav

import native
import parity

MODEL = {"arch": "qwen3-asr", "model": "seeded"}


@pytest.fixture(scope="module")
def samples(speech):
    return speech[16000:40000]


@pytest.fixture(scope="module")
def taps(gguf_of, samples):
    encoder = native.load(gguf_of("qwen3-asr"), threads=1)
    return encoder.run(samples, taps=encoder.taps)


@pytest.mark.slow
def test_the_manuals_example_runs(pytestconfig, gguf_of, speech, tmp_path, monkeypatch, capsys):
    page = (pytestconfig.rootpath / "docs/reference/python.md").read_text()
    (code,) = re.findall(r"## An example\n\n```python\n(.*?)```", page, re.S)
    (tmp_path / "tiny.gguf").symlink_to(gguf_of("whisper", model=TINY))
    wav(tmp_path / "speech.wav", speech)
    monkeypatch.chdir(tmp_path)
    exec(code, scope := {})
    assert "PASS: parity holds" in capsys.readouterr().out
    assert scope["report"].first_bad == "final_out" and "scaled by 1.001" in scope["report"].cause


@pytest.mark.parametrize(
    "kind", [np.asarray, lambda x: torch.tensor(x, requires_grad=True)], ids=["numpy", "torch"]
)
def test_arrays_pass_and_a_scaled_one_fails_at_its_tap(taps, samples, kind, capsys):
    dump = {name: kind(value) for name, value in taps.items()}
    report = parity.run(**MODEL, audio=kind(samples), dump=dump)
    assert (report.passed, bool(report), report.first_bad, report.cause) == (True, True, None, None)
    report = parity.run(**MODEL, audio=[kind(samples)], dump=dump | {"proj_out": dump["proj_out"] * 1.001})
    assert (report.passed, bool(report), report.first_bad) == (False, False, "proj_out")
    assert "scaled by 1.001" in report.cause
    assert capsys.readouterr() == ("", "")


def test_half_precision_tensors_are_read(taps):
    rounded = {name: torch.tensor(value).bfloat16() for name, value in taps.items()}
    assert [parity.compare(taps, rounded, limit).passed for limit in (1e-2, 1e-4)] == [True, False]


def test_the_report_is_the_commands(tmp_path):
    outcome = reported(
        "run", "--arch", "qwen3-asr", "--model", "seeded", "--signal", "speech:9000", "--no-flash"
    )
    report = parity.run(**MODEL, signal="speech:9000", flash=False, json=tmp_path / "r.json")
    assert f"{report}\n" == outcome.out
    assert report.to_dict() == outcome.report == json.loads((tmp_path / "r.json").read_text())
    assert report._repr_html_().count("<") == 2 and "PASS: parity holds" in report._repr_html_()


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"precision": "f8"}, "precision is 'f8'.\nWrite one of f32"),
        ({"arch": "nope"}, "arch is 'nope'"),
        ({"arch": None}, "no arch"),
        ({"engine": "mine"}, "engine is 'mine'"),
        ({"threads": -3}, "from 1 to 4096"),
        ({"threads": "2"}, "whole number"),
        ({"audoi": "a.wav"}, "nearest valid key is 'audio'"),
        ({"audio": "absent.wav"}, "absent.wav"),
        ({"audio": []}, "empty list"),
        ({"audio": (np.zeros(900), 16000)}, "audio is 16000"),
        ({"audio": np.zeros(900, np.int16)}, "vector of floats"),
        ({"audio": np.zeros((900, 2))}, "mono"),
        ({"audio": np.full(900, np.nan)}, "NaN"),
        ({"language": "zh"}, "language does not apply to qwen3-asr"),
        ({"model": "/no/such/folder"}, "does not exist"),
        ({"dump": {}}, "no named tensors"),
        ({"dump": {"proj_out": "text"}}, "not numbers"),
        ({"dump": {"proj_out": [[1], [1, 2]]}}, "not an array"),
        ({"dump": {"other": np.ones(3)}}, "no known tap"),
        ({"html": "no/such/folder/r.html"}, "no folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_exit_2_raises(keywords, words):
    with pytest.raises(parity.ParityError, match=re.escape(words)):
        parity.run(**MODEL | keywords)


def test_a_keyword_a_flag_and_a_key_get_one_message(tmp_path):
    (tmp_path / "parity.toml").write_text('[[case]]\nname = "a"\narch = "whisper"\nthreads = 0')
    said = re.escape("threads is 0.\nWrite a whole number from 1 to 4096.")
    for call in (lambda: parity.run(arch="whisper", threads=0), lambda: parity.gate(tmp_path)):
        with pytest.raises(parity.ParityError, match=said):
            call()
    assert reported("run", "--arch", "whisper", "--threads", 0).refused("--threads is 0.", "from 1 to 4096")


def test_compare_refuses_what_is_no_dump(taps):
    for arguments in ((taps, 3), (taps, "absent.npz"), (taps, taps), (taps, taps, -1.0)):
        with pytest.raises(parity.ParityError):
            parity.compare(*arguments)


def test_a_gate_elsewhere_never_changes_the_working_directory(pytestconfig, monkeypatch):
    monkeypatch.delattr(os, "chdir")
    file = pytestconfig.rootpath / "tests/released/4eba247/parity.toml"
    try:
        assert parity.gate(file, case=["file", "dump"]).passed
    finally:
        monkeypatch.undo()


def test_importing_it_is_light_and_no_module_takes_a_name_of_the_api():
    code = "import sys, parity; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert "parity" in imported and not {"numpy", "torch", "convert", "dumps"} & set(imported)
    modules = {module.name for module in pkgutil.iter_modules(parity.__path__)}
    assert not modules & {*parity.__all__, "judge"}
