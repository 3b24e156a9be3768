"""Someone else's program, which writes a dump."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import dumps
from dumps.format import Array
from dumps.importers import is_dump_file
from parity.engines.base import MAP, THREADS, TIMEOUT, Engine, EngineInfo, all_cores
from parity.engines.template import Template
from parity.flags import Flag
from parity.inputs.registry import kind_of
from parity.processes import crash, run_program
from parity.verdict.align import TapNames

COMMAND = Flag("command", "judge a program; {file}, {audio} and {out} are filled in", metavar="TEMPLATE")
_SUFFIXES = (".safetensors", ".npz")


def written_by_engine(path: Path) -> dumps.Dump:
    """A dump that an engine has just written. If it cannot be read, that is the engine's failure."""
    try:
        return dumps.load(path)
    except dumps.DumpError as error:
        raise crash(f"left no readable dump: {str(error).splitlines()[0]}") from error


class Command(Engine):
    name, flags, chosen_by = "command", (COMMAND, MAP, THREADS, TIMEOUT), COMMAND

    @property
    def _template(self) -> Template:
        return Template(self.settings["command"], "--command")

    @property
    def needs_file(self) -> bool:
        return self._template.needs_file

    def open(self) -> EngineInfo:
        template, self._inputs = self._template, kind_of(self.task.architecture)
        template.require(self._inputs.placeholders, "out")
        threads = self.settings["threads"] or all_cores()
        self._values = {"threads": str(threads)} | template.files(self.task)
        return EngineInfo(
            f"command {template.text}",
            names=TapNames(renames=self.settings["map"], by_value=True),
            threads=threads if "threads" in template.used else None,
        )

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[dumps.Dump]:
        (source,) = sources
        with tempfile.TemporaryDirectory(prefix="parity-") as name:
            folder = Path(name)
            out, given = (
                folder / "dump.safetensors",
                self._inputs.files(source, folder, self._template.used, self.text),
            )
            words = self._template.filled(self._values | given | {"out": str(out)})
            run_program(words, self.timeout(sources), self.task.folder)
            return [written_by_engine(_dump_at(out))]


def _dump_at(out: Path) -> Path:
    """Some libraries add a suffix of their own. What else lies beside the dump, such as its settings, is not it."""
    if out.exists():
        return out
    beside = sorted(out.parent.glob(f"{out.stem}.*"))
    found = [path for path in beside if path.suffix in _SUFFIXES] or [
        path for path in beside if path.is_dir() or is_dump_file(path)
    ]
    if not found:
        others = (
            f"; beside it lies {', '.join(path.name for path in beside)}, which is no dump" if beside else ""
        )
        raise crash(f"exited with 0 and wrote nothing at {{out}}{others}")
    return min(found, key=lambda path: (*_SUFFIXES, path.suffix).index(path.suffix))
