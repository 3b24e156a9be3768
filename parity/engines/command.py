"""Someone else's program, which writes a dump."""

import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import dumps
from convert.formats.registry import FORMATS
from dumps.format import Array
from parity.engines.base import MAP, THREADS, Engine, EngineInfo, all_cores
from parity.engines.child import failure
from parity.errors import EngineCrash, ParityError
from parity.flags import Flag
from parity.inputs.kinds import kind_of
from parity.verdict.align import Reading

COMMAND = Flag("command", "judge a program; {file}, {audio} and {out} are filled in", metavar="TEMPLATE")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def written_by_engine(path: Path) -> dumps.Dump:
    """A dump that an engine has just written. If it cannot be read, that is the engine's failure."""
    try:
        return dumps.load(path)
    except dumps.DumpError as error:
        raise EngineCrash(f"left no readable dump: {str(error).splitlines()[0]}") from error


class Command(Engine):
    """Runs an argument list, never a shell, so a file's name stays one argument whatever it holds."""

    name, flags, chosen_by = "command", (COMMAND, MAP, THREADS), COMMAND

    @property
    def _used(self) -> set[str]:
        return set(_PLACEHOLDER.findall(self.settings["command"]))

    @property
    def _for_file(self) -> set[str]:
        return self._used & {"file", *(each.flag for each in FORMATS if each.flag)}

    @property
    def needs_file(self) -> bool:
        return bool(self._for_file)

    def open(self) -> EngineInfo:
        template = self.settings["command"]
        try:
            self._words = shlex.split(template)
        except ValueError as error:
            raise ParityError(
                f"--command cannot be split into arguments: {error}.\nCheck its quotes."
            ) from error
        self._inputs = kind_of(self.task.architecture)
        if missing := [f"{{{name}}}" for name in (self._inputs.placeholder, "out") if name not in self._used]:
            raise ParityError(
                f"--command does not use {' or '.join(missing)}.\n"
                f"For example: --command './engine {{file}} {{{self._inputs.placeholder}}} {{out}}'"
            )
        threads = self.settings["threads"] or all_cores()
        self._values = {"threads": str(threads)} | {
            name: str(self.task.path.absolute()) for name in self._for_file
        }
        return EngineInfo(
            f"command {template}",
            reading=Reading(renames=self.settings["map"]),
            threads=threads if "threads" in self._used else None,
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
        words = [_PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), word) for word in self._words]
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
