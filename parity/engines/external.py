"""Other people's engines: a program to run, or a dump that one already wrote."""

from __future__ import annotations

import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import dumps
from parity.engines import Engine, EngineInfo
from parity.engines.child import how_it_ended
from parity.engines.ggml import all_cores
from parity.errors import EngineCrash, ParityError
from parity.inputs import audio

if TYPE_CHECKING:
    from dumps.format import Array
    from parity.jobs.job import Job
    from parity.models.model import Model

_PLACEHOLDER = re.compile(r"\{(gguf|audio|tokens|threads|out)\}")


def written_by_engine(path: Path) -> dumps.Dump:
    """A dump that an engine has just written. If it cannot be read, that is the engine's failure."""
    try:
        return dumps.load(path)
    except dumps.DumpError as error:
        raise EngineCrash(f"left no readable dump: {str(error).splitlines()[0]}") from error


class Dumped(Engine):
    def __init__(self, job: Job, model: Model) -> None:
        assert job.dump
        self._dump = dumps.load(job.dump)
        manifest = self._dump.manifest
        maker = f" (made by {manifest['engine']})" if manifest.get("engine") else ""
        self.info = EngineInfo(f"dump {job.dump}{maker}", manifest.get("device") or "unknown")

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[dumps.Dump]:
        return [self._dump]


class Command(Engine):
    """Runs an argument list, never a shell, so a file's name stays one argument whatever it holds."""

    def __init__(self, job: Job, model: Model) -> None:
        assert job.command
        try:
            self._words = shlex.split(job.command)
        except ValueError as error:
            raise ParityError(
                f"--command cannot be split into arguments: {error}.\nCheck its quotes."
            ) from error
        used = set(_PLACEHOLDER.findall(job.command))
        self._input = "tokens" if job.architecture.tokenize else "audio"
        if missing := [f"{{{name}}}" for name in (self._input, "out") if name not in used]:
            raise ParityError(
                f"--command does not use {' or '.join(missing)}.\n"
                f"For example: --command './engine {{gguf}} {{{self._input}}} {{out}}'"
            )
        threads = job.threads or all_cores()
        self._values = {"threads": str(threads)} | (
            {"gguf": str(model.gguf.absolute())} if "gguf" in used else {}
        )
        self.info = EngineInfo(f"command {job.command}", threads=threads if "threads" in used else None)

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[dumps.Dump]:
        (source,) = sources
        with tempfile.TemporaryDirectory(prefix="parity-") as name:
            folder = Path(name)
            if self._input == "audio":
                audio.write_wav(given := folder / "input.wav", source)
            else:
                (given := folder / "input.txt").write_text(" ".join(map(str, source)) + "\n")
            self._execute(self._values | {self._input: str(given), "out": str(folder / "dump.safetensors")})
            written = sorted(folder.glob("dump.*"))  # numpy adds a suffix of its own
            if not written:
                raise EngineCrash("exited with 0 and wrote nothing at {out}")
            return [written_by_engine(written[0])]

    def _execute(self, values: dict[str, str]) -> None:
        words = [_PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), word) for word in self._words]
        try:
            done = subprocess.run(
                words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        except OSError as error:
            raise ParityError(
                f"--command cannot start {words[0]}: {error.strerror}.\nCheck its path."
            ) from error
        if done.returncode:
            raise EngineCrash(how_it_ended(done.returncode, done.stdout))
