"""Someone else's program, which writes a dump."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import dumps
from dumps.format import Array
from parity.engines.base import MAP, THREADS, Engine, EngineInfo, all_cores
from parity.engines.child import failure
from parity.engines.template import Template
from parity.errors import EngineCrash, ParityError
from parity.flags import Flag
from parity.inputs.kinds import kind_of
from parity.verdict.align import Reading

COMMAND = Flag("command", "judge a program; {file}, {audio} and {out} are filled in", metavar="TEMPLATE")


def written_by_engine(path: Path) -> dumps.Dump:
    """A dump that an engine has just written. If it cannot be read, that is the engine's failure."""
    try:
        return dumps.load(path)
    except dumps.DumpError as error:
        raise EngineCrash(f"left no readable dump: {str(error).splitlines()[0]}") from error


class Command(Engine):
    name, flags, chosen_by = "command", (COMMAND, MAP, THREADS), COMMAND

    @property
    def _template(self) -> Template:
        return Template(self.settings["command"], "--command")

    @property
    def needs_file(self) -> bool:
        return self._template.needs_file

    def open(self) -> EngineInfo:
        template, self._inputs = self._template, kind_of(self.task.architecture)
        template.require(self._inputs.placeholder, "out")
        threads = self.settings["threads"] or all_cores()
        self._values = {"threads": str(threads)} | template.files(self.task)
        return EngineInfo(
            f"command {template.text}",
            reading=Reading(renames=self.settings["map"]),
            threads=threads if "threads" in template.used else None,
        )

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[dumps.Dump]:
        (source,) = sources
        with tempfile.TemporaryDirectory(prefix="parity-") as name:
            folder = Path(name)
            given = {
                self._inputs.placeholder: self._inputs.write(source, folder),
                "out": folder / "dump.safetensors",
            }
            self._execute(self._values | {name: str(path) for name, path in given.items()})
            written = sorted(folder.glob("dump.*"))  # numpy adds a suffix of its own
            if not written:
                raise EngineCrash("exited with 0 and wrote nothing at {out}")
            return [written_by_engine(written[0])]

    def _execute(self, values: dict[str, str]) -> None:
        words = self._template.filled(values)
        try:
            done = subprocess.run(
                words,
                cwd=self.task.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise ParityError(
                f"--command cannot start {words[0]}: {error.strerror}.\nCheck its path."
            ) from error
        if done.returncode:
            raise failure(done.returncode, done.stdout)
