"""The cases of a parity.toml: each is a job, a name, and perhaps an accepted deviation."""

import contextlib
import hashlib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convert import ConvertError
from dumps import DumpError
from parity import flags
from parity.errors import ParityError
from parity.flags import Flag, Spelling, as_flag, unknown_key
from parity.gates.document import FILE_NAME, read_tables
from parity.jobs.job import Job
from parity.jobs.settings import run_flags

CASE = Flag("case", "only this case; repeatable", metavar="NAME", many=True)


@dataclass(frozen=True)
class Accepted:
    """A known deviation from upstream. From `tap` on, the engine is judged against its own frozen output."""

    tap: str
    reason: str


@dataclass(frozen=True)
class Entry:
    """One `[[case]]`. The paths of its job are relative to the folder of `file`."""

    file: Path
    name: str
    job: Job
    accept: Accepted | None

    @property
    def golden(self) -> Path:
        """Any name gives a file of its own, inside the goldens folder."""
        plain = re.sub(r"^\.|[^A-Za-z0-9_.-]", "_", self.name)[:80]
        if plain != self.name:
            plain += "+" + hashlib.sha256(self.name.encode()).hexdigest()[:8]
        return self.file.with_suffix(".goldens") / f"{plain}.safetensors"

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        """Refusals in this context name the case."""
        return _blaming(self.file, self.name)


@dataclass(frozen=True)
class Selection:
    """The cases that a command was asked for."""

    file: Path
    entries: list[Entry]
    command: str

    def input_files(self) -> list[Path]:
        return [
            self.file,
            *(path for entry in self.entries for path in (entry.golden, *entry.job.input_files())),
        ]


@contextlib.contextmanager
def _blaming(file: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (ParityError, ConvertError, DumpError) as error:
        raise ParityError(f"{file}, case {name!r}: {error}") from error


def select(file: Any, given: Mapping[str, Any], spell: Spelling = as_flag) -> Selection:
    """`file` is a parity.toml, or the folder of one."""
    known = {CASE.name: CASE}
    settings, path = flags.checked(known, given, spell), Flag("file", "", Path).checked(file, str)
    path = path / FILE_NAME if path.is_dir() else path
    command = flags.command_line(["gate", str(path)], known, settings)
    return Selection(path, load(path, settings.get(CASE.name, ())), command)


def load(file: Path, names: Collection[str] = ()) -> list[Entry]:
    """The cases in `names`, or all. Every case is validated either way."""
    entries = []
    for name, table in read_tables(file).items():
        with _blaming(file, name):
            entries.append(_entry(file, name, table))
    known = [entry.name for entry in entries]
    for name in names:
        if name not in known:
            raise ParityError(f"{file} has no case {name!r}.\nIts cases are {', '.join(known)}.")
    return [entry for entry in entries if not names or entry.name in names]


def _entry(file: Path, name: str, table: Mapping[str, Any]) -> Entry:
    values: dict[str, Any] = {}
    valid = ["name", *run_flags(), "accept"]
    for spelled, value in table.items():
        key = spelled.replace("-", "_")
        if key not in valid:
            raise unknown_key(spelled, valid)
        if key in values:
            raise ParityError(f"{key} is given twice, in two spellings.\nRemove one.")
        if isinstance(value, dict) and key != "accept":
            raise ParityError(f"{key} is a table, which is of the wrong type.\nWrite one value.")
        values[key] = value
    accept = _accepted(values.pop("accept")) if "accept" in values else None
    job = Job.of(values, file.parent, spell=str)
    if job["sweep"]:
        raise ParityError(
            "a sweep cannot be frozen, as it searches for its inputs while it runs.\n"
            'List the ones to keep, as in signal = ["speech:401"], or run parity run --sweep beside the gate.'
        )
    if job["deep"]:
        raise ParityError(
            "deep needs the reference, which a gate does not run.\nRun parity run --deep beside the gate."
        )
    return Entry(file, name, job, accept)


def _accepted(value: Any) -> Accepted:
    for key in value if isinstance(value, dict) else ():
        if key not in ("tap", "reason"):
            raise unknown_key(key, ("tap", "reason"), "accept")
    match value:
        case {"tap": str(tap), "reason": str(reason)} if tap and reason.strip():
            return Accepted(tap, " ".join(reason.split()))
    raise ParityError(
        "accept needs one tap and a written reason.\n"
        'For example: accept = { tap = "NAME", reason = "GELU is the tanh form, for speed" }'
    )
