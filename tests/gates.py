"""Helpers for tests of gates."""

import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from convert.formats.gguf_reader import GgufFile
from parity.cli import main

CASE = {"name": "asr", "arch": "qwen3-asr", "model": "seeded", "gguf": "model.gguf", "audio": ["a.wav"]}
GOLDEN = "parity.goldens/asr.safetensors"
# An engine whose dump is ours, after the statement in edit.txt has had its way with `taps`.
ENGINE = """
import os, sys, native, safetensors.numpy, soundfile
encoder = native.load(sys.argv[1], threads=1)
taps = dict(encoder.run(soundfile.read(sys.argv[2], dtype="float32")[0], taps=encoder.taps))
exec(open("edit.txt").read())
safetensors.numpy.save_file(taps, sys.argv[3])
"""
COMMAND = f"{shlex.quote(sys.executable)} engine.py {{gguf}} {{audio}} {{out}}"
PORT = "port {file} {audio} {out}"  # see the fixture `engine`


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    report: dict | None

    @property
    def case(self):
        return next((c for c in self.report["cases"] if c["verdict"] == "fail"), self.report["cases"][0])

    @property
    def problems(self):
        return {problem["name"]: problem["message"] for problem in self.case["problems"]}


class Project:
    """A folder with a parity.toml, driven through the command line from elsewhere."""

    def __init__(self, folder: Path, capsys):
        self.folder, self.file, self._capsys = folder, folder / "parity.toml", capsys

    def write(self, *cases):
        def spelled(value):
            if isinstance(value, dict):
                return "{" + ", ".join(f"{key} = {spelled(each)}" for key, each in value.items()) + "}"
            return json.dumps(value)

        tables = (
            "[[case]]\n" + "".join(f"{key} = {spelled(v)}\n" for key, v in case.items() if v is not None)
            for case in cases
        )
        self.file.write_text("\n".join(tables))

    def _parity(self, *words, report=None):
        self._capsys.readouterr()
        status = main([*words, str(self.file)])
        content = json.loads(report.read_text()) if report and report.exists() else None
        return Outcome(status, *self._capsys.readouterr(), content)

    def freeze(self, *flags):
        return self._parity("freeze", *flags)

    def gate(self, *flags):
        report = self.folder / "report.json"
        report.unlink(missing_ok=True)
        return self._parity("gate", "--json", str(report), *flags, report=report)

    def goldens(self):
        return {path.name: path.read_bytes() for path in (self.folder / "parity.goldens").iterdir()}


def scale_tensor(path, name, factor, rows=slice(None)):
    """Scale rows of an f32 tensor in place."""
    record = GgufFile(path).tensors[name]
    values = np.memmap(path, np.float32, "r+", record.offset, record.shape)
    values[rows] *= factor
    values.flush()


def rewrite(path, metadata=None, drop=()):
    """Write the GGUF again with other metadata values, or without some tensors."""
    reader, changed = gguf.GGUFReader(path), dict(metadata or {})
    writer = gguf.GGUFWriter(path.with_suffix(".new"), reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, changed.pop(key, field.contents()), *field.types)
    for key, value in changed.items():
        writer.add_string(key, value)
    for tensor in reader.tensors:
        if tensor.name not in drop:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.with_suffix(".new").replace(path)


def tensor_named(path, *parts):
    return next(name for name in GgufFile(path).tensors if all(part in name for part in parts))


def edit_engine(project, statement):
    (project.folder / "edit.txt").write_text(statement)
