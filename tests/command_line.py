"""Run `parity` in this process, which spares each test the import of torch."""

import contextlib
import io
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from convert.formats.gguf_reader import GgufFile
from parity.cli import main

SPEECH_ARCHITECTURES = ("whisper", "qwen3-asr", "sensevoice", "funasr-nano")
ARCHITECTURES = (*SPEECH_ARCHITECTURES, "qwen3-embedding")
TINY = "openai/whisper-tiny"


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    report: dict | None = None

    @property
    def case(self):
        return self.report["cases"][0]

    @property
    def rows(self):
        return {row["name"]: row for row in self.case["tensors"]}

    @property
    def failing(self):
        return [name for name, row in self.rows.items() if row["status"] == "fail"]

    def refused(self, *words):
        """Exit 2, one message that holds all the words, and no verdict."""
        assert (self.status, self.out) == (2, ""), self.out + self.err
        assert "Traceback" not in self.err and self.err.count("error:") == 1, self.err
        return all(str(word) in self.err for word in words)


def parity(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, out.getvalue(), err.getvalue())


def reported(*words):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        outcome = parity(*words, "--json", path)
        outcome.report = json.loads(path.read_text()) if path.exists() else None
    return outcome


def seeded(arch, *flags):
    return reported("run", "--arch", arch, "--model", "seeded", *flags)


def wav(path, samples, seconds=None):
    soundfile.write(path, np.resize(samples, int(seconds * 16000)) if seconds else samples, 16000)
    return path


def edited(source, path, name, change):
    """A copy of an f32 GGUF in which one tensor is `change(values)`."""
    file, data = GgufFile(source), bytearray(source.read_bytes())
    record = file.tensors[name]
    data[record.offset : record.offset + record.nbytes] = np.float32(change(file.values(name))).tobytes()
    path.write_bytes(data)
    return path


def with_setting(source, path, key, value):
    """A copy of a GGUF in which one 32-bit metadata value is another."""
    data = bytearray(source.read_bytes())
    at = data.index(key.encode()) + len(key) + 4
    data[at : at + 4] = (np.float32 if isinstance(value, float) else np.uint32)(value).tobytes()
    path.write_bytes(data)
    return path
