"""The cases of a parity.toml: each is a job, a name, and perhaps an accepted deviation."""

import contextlib
import hashlib
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convert import ConvertError
from dumps import DumpError
from dumps.decoders import DECODERS
from parity import flags
from parity.errors import DoesNotApply, ParityError
from parity.flags import Flag, Spelling, as_flag, unknown_key
from parity.gates.document import FILE_NAME, Table, key_of, read_tables
from parity.settings.job import Job
from parity.settings.run_flags import DETAILS, run_flags
from parity.transcripts.flags import MAX_WER, NORMALIZER, PIECES, REFERENCES, WITH_MAX_WER

CASE = Flag("case", "only this case; repeatable", metavar="NAME", many=True)


@dataclass(frozen=True)
class Accepted:
    """A known deviation from upstream. From `tap` on, the engine is judged against its own frozen output."""

    tap: str
    reason: str

    def note(self, deviating: Sequence[str]) -> str:
        steps = ", ".join(deviating)
        found = f"deviated in {steps}" if steps else "did not deviate from there on, so accept can go"
        return f"accepted from {self.tap} on: {self.reason} (when frozen, the engine {found})"


@dataclass(frozen=True)
class WordErrors:
    """`max_wer`, and the keys that go with it."""

    most: float
    asked: dict[str, str]  # the language and the prompt, where they are no options of the model
    references: Path | None
    normalizer: str
    pieces: bool


@dataclass(frozen=True)
class Entry:
    """One `[[case]]`. The paths of its job are relative to the folder of `file`."""

    file: Path
    name: str
    job: Job
    accept: Accepted | None
    wer: WordErrors | None = None

    @property
    def golden(self) -> Path:
        return _golden_of(self.file, self.name)

    def command_line(self, of_one_input: str | None = None) -> str:
        """The `parity run` that replays this case against the checkpoint, from the working folder."""
        folder, command = self.file.parent, of_one_input or self.job.command_line()
        return command if folder == Path() else f"cd {shlex.quote(str(folder))} && {command}"

    @property
    def converts(self) -> bool:
        """Whether the file under test is made from the checkpoint on every run."""
        return self.job.has_file and not self.job.path

    @property
    def opens_checkpoint(self) -> bool:
        """Whether a gate has the checkpoint at hand."""
        return self.converts or (self.job.reference().is_local and not self.job.path)

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        """Refusals in this context name the case."""
        return _blaming(self.file, self.name)


@dataclass(frozen=True)
class Selection:
    """The cases that a command was asked for."""

    file: Path
    entries: list[Entry]
    command: str
    unused: list[Path]  # goldens of no case in the file
    detailed: bool

    def input_files(self) -> list[Path]:
        of_cases = (path for entry in self.entries for path in (entry.golden, *entry.job.input_files()))
        true = (
            self.file.parent / each.wer.references
            for each in self.entries
            if each.wer and each.wer.references
        )
        return [self.file, *of_cases, *true]


@contextlib.contextmanager
def _blaming(file: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (ParityError, ConvertError, DumpError) as error:
        raise ParityError(f"{file}, case {name!r}: {error}") from error


def select(file: Any, given: Mapping[str, Any], spell: Spelling = as_flag) -> Selection:
    """`file` is a parity.toml, or the folder of one."""
    known = {CASE.name: CASE, DETAILS.name: DETAILS}
    settings, path = flags.checked(known, given, spell), Flag("file", "", Path).checked(file, str)
    path = path / FILE_NAME if path.is_dir() else path
    command = flags.command_line(["gate", str(path)], known, settings)
    tables, names = read_tables(path), settings.get(CASE.name, ())
    for name in names:
        if not any(name in (each, table.written_as) for each, table in tables.items()):
            raise ParityError(f"{path} has no case {name!r}.\nIts cases are {', '.join(tables)}.")
    # A name that no case has itself selects all that its [[case]] makes.
    families = set(names) - set(tables)
    wanted = {*(names or tables), *(name for name, table in tables.items() if table.written_as in families)}
    return Selection(
        path,
        _entries(path, tables, wanted),
        command,
        _unused(path, tables),
        settings.get(DETAILS.name, False),
    )


def _golden_of(file: Path, name: str) -> Path:
    """Any name gives a file of its own, inside the goldens folder."""
    plain = re.sub(r"^\.|[^A-Za-z0-9_.-]", "_", name)[:80]
    if plain != name:
        plain += "+" + hashlib.sha256(name.encode()).hexdigest()[:8]
    return file.with_suffix(".goldens") / f"{plain}.safetensors"


def _unused(file: Path, names: Iterable[str]) -> list[Path]:
    used = [path for name in names if (path := _golden_of(file, name)).exists()]
    found = sorted(file.with_suffix(".goldens").glob("[!.]*.safetensors"))
    return [path for path in found if not (path.exists() and any(map(path.samefile, used)))]


def _entries(file: Path, tables: Mapping[str, Table], wanted: Collection[str]) -> list[Entry]:
    """The other cases are not read, as their files need not be there."""
    entries, applied, ignored = [], set[str](), set[str]()
    for name, table in tables.items():
        with _blaming(file, name):
            values = _values(table)
            if name not in wanted:
                applied |= table.shared
                continue
            entry, left_out = _entry(file, name, values, table.shared)
        entries.append(entry)
        applied |= table.shared - left_out
        ignored |= left_out
    if idle := sorted(ignored - applied):
        raise ParityError(f"{file}: {idle[0]}, under [defaults], applies to no case.\nLeave it out.")
    return entries


def _values(table: Table) -> dict[str, Any]:
    values: dict[str, Any] = {}
    valid = ["name", *run_flags(), "accept", *WITH_MAX_WER]
    for spelled, value in table.values.items():
        key = key_of(spelled)
        if key not in valid:
            raise unknown_key(spelled, valid)
        if key in values:
            raise ParityError(f"{key} is given twice, in two spellings.\nRemove one.")
        if isinstance(value, dict) and key != "accept":
            raise ParityError(f"{key} is a table, which is of the wrong type.\nWrite one value.")
        values[key] = value
    return values


def _entry(file: Path, name: str, values: dict[str, Any], shared: Collection[str]) -> tuple[Entry, set[str]]:
    """With the shared keys that do not apply to it."""
    accept = _accepted(values.pop("accept")) if "accept" in values else None
    of_texts = flags.checked(
        WITH_MAX_WER, {key: values.pop(key) for key in WITH_MAX_WER if key in values}, str
    )
    job = None
    while job is None:
        try:
            job = Job.of(values, file.parent, spell=str)
        except DoesNotApply as stray:
            if stray.setting not in shared:
                raise
            del values[stray.setting]
    if "language" in of_texts.keys() & job.architecture.defaults.keys():
        values["language"] = of_texts.pop("language")
        job = Job.of(values, file.parent, spell=str)
    if job["sweep"]:
        raise ParityError(
            "a sweep cannot be frozen, as it searches for its inputs while it runs.\n"
            'List the ones to keep, as in signal = ["speech:401"], or run parity run --sweep beside the gate.'
        )
    for key in filter(job.__getitem__, ("deep", "decoder")):
        raise ParityError(
            f"{key} needs the reference, which a gate does not run.\nRun parity run --{key} beside the gate."
        )
    if MAX_WER.name in of_texts and (job["arch"] not in DECODERS or job.engine().chosen_by):
        if MAX_WER.name not in shared:
            raise ParityError(
                "max_wer needs a speech model, and an engine that is not a command, a capture or a dump.\n"
                "Give the file a case of its own, which its runtime then transcribes."
            )
        del of_texts[MAX_WER.name]
    if MAX_WER.name not in of_texts:
        if idle := [key for key in of_texts if key not in shared]:
            raise ParityError(
                f"{idle[0]} does not apply to {job['arch']} without max_wer.\nAdd that, or leave it out."
            )
        return Entry(file, name, job, accept), set(shared) - {*values, "accept"}
    asked: dict[str, str] = {key: of_texts[key] for key in ("language", "prompt") if key in of_texts}
    normalizer = of_texts.get(NORMALIZER.name, NORMALIZER.default)
    wer = WordErrors(
        of_texts[MAX_WER.name], asked, of_texts.get(REFERENCES.name), normalizer, PIECES.name in of_texts
    )
    return Entry(file, name, job, accept, wer), set(shared) - {*values, "accept", *of_texts}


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
