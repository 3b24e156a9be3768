"""The files that release e19b10f wrote. Those in e19b10f/ are never written again."""

import json
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from command_line import parity, reported

import convert
from parity import reports

STORED = Path(__file__).with_name("e19b10f")
MODEL = ("--arch", "qwen3-embedding", "--model", "seeded", "--signal", "tokens:5")


@pytest.fixture
def project(checkpoint, tmp_path):
    shutil.copytree(STORED.with_name("4eba247"), tmp_path / "4eba247")
    folder = shutil.copytree(STORED, tmp_path / "project")
    convert.convert("qwen3-embedding", checkpoint("qwen3-embedding"), folder / "model.onnx")
    return folder


def test_its_goldens_still_gate_but_for_onnx_weights_that_they_never_hashed(project):
    outcome = reported("gate", project)
    others = {
        case["name"]: case["description"] for case in outcome.report["cases"] if case["verdict"] != "pass"
    }
    assert (
        outcome.status == 2 and list(others) == ["onnx-file"] and "Run parity freeze" in others["onnx-file"]
    )
    frozen = parity("freeze", project)
    assert (
        frozen.status == 0
        and frozen.out.count("upgraded from version 2") == 6
        and "has changed" not in frozen.out
    )
    assert parity("gate", project).status == 0


def test_its_traced_golden_and_dump_now_require_the_second_result(project):
    port = dict(np.load(project / "port.npz"))
    for dump, status in (
        ({"logits": port["output"], "boxes": port["output.boxes"]}, 0),
        ({"output": port["output"]}, 1),
        (port | {"ids": np.arange(12)}, 2),
    ):
        np.savez(project / "port.npz", **dump)
        assert parity("gate", project, "--case", "traced").status == status
        assert parity("compare", project / "traced.safetensors", project / "port.npz").status == status


def test_its_dumps_still_compare_and_replay():
    reference, engine = STORED / "reference.safetensors", STORED / "engine.safetensors"
    assert [parity("compare", reference, engine, *flags).status for flags in ([], ["--precision=q8"])] == [
        0,
        0,
    ]
    assert parity("run", *MODEL, "--dump", engine).status == 0


def test_its_json_report_fits_the_schema_and_every_key_is_still_written():
    old, new = json.loads((STORED / "report.json").read_text()), reported("run", *MODEL).report
    jsonschema.validate(old, json.loads(Path(reports.__file__).with_name("report.schema.json").read_text()))
    for part in (lambda x: x, lambda x: x["cases"][0], lambda x: x["cases"][0]["tensors"][0]):
        assert part(old).keys() <= part(new).keys()
