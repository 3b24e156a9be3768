"""An ONNX file's weights are verified and hashed, whatever they are called and wherever they lie."""

import numpy as np
import onnx
import pytest
from command_line import parity, reported
from onnx import numpy_helper

import convert
from convert.formats import onnx_writer

ARCH, UNREAD = "qwen3-embedding", 297  # a row that tokens:5 does not read
FLAGS = ("--model", "seeded", "--signal", "tokens:5")


@pytest.fixture
def exported(checkpoint, tmp_path):
    return convert.convert(ARCH, checkpoint(ARCH), tmp_path / "a.onnx").files[0]


def rewritten(path, change):
    model = onnx.load(path)
    change(model.graph)
    onnx.save(model, path)


def one_row_zeroed(graph):
    table = next(each for each in graph.initializer if tuple(each.dims) == (UNREAD + 1, 128))
    values = numpy_helper.to_array(table) * np.float32(np.arange(UNREAD + 1) != UNREAD)[:, None]
    table.CopyFrom(numpy_helper.from_array(values, table.name))


def as_another_tool_would(graph):
    """With names of its own, and matrices transposed."""
    names = {each.name: f"onnx::{number}" for number, each in enumerate(graph.initializer)}
    for each in graph.initializer:
        values = numpy_helper.to_array(each)
        each.CopyFrom(numpy_helper.from_array(values.T if "blk" in each.name else values, names[each.name]))
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        if node.op_type == "Gemm":
            del node.attribute[:]


def test_a_row_that_no_tap_shows_fails_verify_run_and_gate(exported):
    folder = exported.parent
    assert parity("init", folder / "parity.toml", "--file", exported, *FLAGS).status == 0
    assert [
        parity(*words).status for words in (["freeze", folder], ["gate", folder], ["verify", exported])
    ] == [0] * 3
    rewritten(exported, one_row_zeroed)
    for words in (
        ["verify", exported],
        ["run", "--file", exported, *FLAGS],
        ["gate", folder],
        ["freeze", folder],
    ):
        outcome = parity(*words)
        assert outcome.status == 1 and "token_embd.weight" in outcome.out


def test_external_data_is_verified_too(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writer, "INLINE_BYTES", 0)
    model, _, data = convert.convert(ARCH, checkpoint(ARCH), tmp_path / "a.onnx").files
    assert parity("verify", model).status == 0
    data.write_bytes(data.read_bytes()[:-4] + bytes(4))
    assert parity("verify", model).status == 1
    data.unlink()
    assert parity("verify", model).refused("cannot be read")


@pytest.mark.slow
def test_another_tools_weights_are_found_by_value_or_the_run_is_inconclusive(exported):
    rewritten(exported, as_another_tool_would)
    assert reported("run", "--file", exported, *FLAGS).status == 0
    rewritten(exported, one_row_zeroed)
    outcome = reported("run", "--file", exported, *FLAGS)
    assert outcome.status == 2 and "embed_tokens.weight" in outcome.case["account"]["owed"]["weights"]
    assert parity("run", "--file", exported, *FLAGS, "--leave-out", "weights").out.endswith(
        "left out: weights\n"
    )


def test_another_models_table_is_not_replaced(exported, checkpoint):
    table, opened = exported.with_name("embed_tokens.bin"), checkpoint(ARCH)
    convert.convert(ARCH, opened, exported.with_name("same.onnx"))
    table.write_bytes(other := table.read_bytes()[:-4] + bytes(4))
    with pytest.raises(convert.ConvertError, match="holds the embedding of another model"):
        convert.convert(ARCH, opened, exported.with_name("b.onnx"))
    assert table.read_bytes() == other and not exported.with_name("b.onnx").exists()
