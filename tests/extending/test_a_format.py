"""A new file format is this file, and a line in convert/formats/registry.py."""

import json

import numpy as np
import pytest
from command_line import parity, seeded

from convert.formats.base import Format
from convert.formats.gguf_writer import encoded_chunks
from convert.formats.registry import FORMATS
from convert.formats.stored import StoredModel, TensorRecord
from convert.system.files import head_of

MAGIC = b"TOY\n"
TYPES = {bool: "bool", int: "uint32", float: "float32", str: "string"}


class ToyFile(StoredModel):
    def __init__(self, path):
        super().__init__(path)
        _, header, data = path.read_bytes().split(b"\n", 2)
        self._data, (self.metadata, records) = np.frombuffer(data, np.uint8), json.loads(header)
        self.tensors = {name: TensorRecord(tuple(shape), *rest) for name, (shape, *rest) in records.items()}
        for key, value in self.metadata.items():
            many = isinstance(value, list)
            self.value_types[key] = TYPES[type(value[0])].lstrip("u") + "[]" if many else TYPES[type(value)]

    def stored_bytes(self, record):
        return self._data[record.offset : record.offset + record.nbytes]


class Toy(Format):
    """A line of JSON, and then the tensors."""

    name, kind, suffix = "toy", "toy file", ".toy"

    def holds(self, arch):
        return arch == "qwen3-embedding"

    def recognises(self, path):
        return head_of(path).startswith(MAGIC)

    def write(self, plan, types, path):
        records, data = {}, b""
        for tensor in plan.tensors:
            stored = np.concatenate(list(encoded_chunks(plan, tensor, types[tensor.name]))).tobytes()
            records[tensor.name] = tensor.shape, types[tensor.name], len(stored), len(data)
            data += stored
        metadata = {k: float(np.float32(v)) if isinstance(v, float) else v for k, v in plan.metadata.items()}
        path.write_bytes(MAGIC + json.dumps([metadata, records]).encode() + b"\n" + data)

    def open(self, path):
        return ToyFile(path)


@pytest.fixture
def toy(tmp_path):
    FORMATS.append(format := Toy())
    path = tmp_path / "model.anything"
    assert (
        parity("convert", "qwen3-embedding", "seeded", path, "--format", "toy", "--type", "q8_0").status == 0
    )
    yield path
    FORMATS.remove(format)


@pytest.fixture
def taps(gguf_of, tmp_path):
    """What an engine gives on the same weights."""
    flags = (
        "--arch",
        "qwen3-embedding",
        "--model",
        "seeded",
        "--kernels",
        "stock",
        "--out",
        tmp_path / "taps",
    )
    assert parity("dump", *flags, "--gguf", gguf_of("qwen3-embedding", "q8_0")).status == 0
    return tmp_path / "taps"


def damage(path):
    path.write_bytes(path.read_bytes()[:-4] + np.float32(7).tobytes())


def test_it_is_written_recognised_and_checked_weight_by_weight(toy, taps):
    assert "a model in the toy format" in parity("inspect", toy).out
    flags = ("qwen3-embedding", "--file", toy, "--dump", taps, "--precision", "q8")
    outcome = seeded(*flags)
    assert outcome.status == 0 and "q8_0; 46 tensors, all match" in outcome.out
    damage(toy)
    assert [problem["name"] for problem in seeded(*flags).case["problems"]] == ["output_norm.weight"]


def test_what_does_not_go_with_it_is_refused(toy):
    assert seeded("qwen3-embedding", "--file", toy).refused("native does not read", "toy file")
    assert parity("convert", "whisper", "seeded", toy, "--format", "toy").refused("only qwen3-embedding")


def test_it_is_gated(toy, taps, tmp_path):
    keys = {"name": "a", "arch": "qwen3-embedding", "model": "seeded", "file": toy.name, "dump": taps.name}
    lines = [f'{key} = "{value}"' for key, value in (keys | {"precision": "q8"}).items()]
    (tmp_path / "parity.toml").write_text("\n".join(["[[case]]", *lines]))
    assert [parity(command, tmp_path).status for command in ("freeze", "gate")] == [0, 0]
    damage(toy)
    assert "output_norm.weight: differs from the file that was frozen" in parity("gate", tmp_path).out
