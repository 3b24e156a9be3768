import numpy as np
import onnx
import pytest
from command_line import seeded

import convert

ARCH = "qwen3-embedding"


@pytest.fixture
def export(checkpoint, tmp_path):
    convert.convert(ARCH, checkpoint(ARCH), tmp_path / "modèle.onnx")
    return tmp_path / "modèle.onnx"


def test_onnx_runtime_passes_every_tap_and_names_its_provider():
    outcome = seeded(ARCH, "--engine", "onnxruntime", "--text", "Grüße, 世界")
    assert outcome.status == 0, outcome.out
    assert {row["status"] for row in outcome.rows.values()} == {"pass"}
    assert "cpu" in outcome.report["facts"]["device"].lower()
    assert sum("did not run" in note for note in outcome.case["notes"]) == 2


def test_one_export_passes_at_every_length_and_is_left_unchanged(export):
    before = export.read_bytes()
    outcome = seeded(ARCH, "--onnx", export, *(f"--signal=tokens:{length}" for length in (1, 7, 512)))
    assert outcome.status == 0, outcome.out
    assert [case["tensors"][-1]["shape"][0] for case in outcome.report["cases"]] == [1, 7, 512]
    assert export.read_bytes() == before


@pytest.mark.slow
def test_a_wrong_table_fails_and_a_missing_one_is_only_noted(export):
    table = export.with_name("embed_tokens.bin")
    table.write_bytes(table.read_bytes()[:-4] + np.float32(7).tobytes())
    outcome = seeded(ARCH, "--onnx", export)
    assert (outcome.status, outcome.failing) == (1, []) and "embed_tokens.bin" in outcome.out
    table.unlink()
    outcome = seeded(ARCH, "--onnx", export)
    assert outcome.status == 0 and "embed_tokens.bin" in outcome.out


@pytest.mark.slow
def test_an_export_with_other_names_is_judged_on_its_output(export):
    onnx.save(onnx.compose.add_prefix(onnx.load(export), "theirs/"), export)
    outcome = seeded(ARCH, "--onnx", export)
    assert outcome.status == 0, outcome.out
    assert [name for name, row in outcome.rows.items() if row["status"] == "pass"] == [
        "hidden_states",
        "hidden_states (untapped)",
    ]


def test_a_provider_asked_for_by_name_never_falls_back():
    assert seeded(ARCH, "--engine", "onnxruntime", "--provider", "tensorrt").refused("ensor")


def test_text_that_is_empty_or_not_utf8_is_refused():
    assert seeded(ARCH, "--text", "caf\udce9").refused("UTF-8")
    assert seeded(ARCH, "--text", "").refused("--text is empty")
