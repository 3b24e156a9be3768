"""The cases of a parity.toml: each is a `Job`, a name, and perhaps an accepted deviation."""

import argparse
import contextlib
import hashlib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import Any

from convert import ConvertError
from dumps import DumpError
from parity.errors import ParityError
from parity.gates.document import read_tables, unknown_key
from parity.jobs.job import Job

_FIELDS = {item.name: item for item in fields(Job)}
_KINDS = {str: "text in quotes", bool: "true or false", int: "a whole number"}


@dataclass(frozen=True)
class Accepted:
    """A known deviation from upstream. From `tap` on, the engine is held to its own frozen output."""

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

    @contextlib.contextmanager
    def at_home(self) -> Iterator[None]:
        """Work in the file's folder, so that a `command` and a `model` are relative to it like any path."""
        with _blaming(self.file, self.name), contextlib.chdir(self.file.parent):
            yield


@contextlib.contextmanager
def _blaming(file: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (ParityError, ConvertError, DumpError) as error:
        raise ParityError(f"{file}, case {name!r}: {error}") from error


def load(file: Path, names: Collection[str] = ()) -> list[Entry]:
    """The cases in `names`, or all. Every case is validated either way."""
    entries = [_entry(file, name, table) for name, table in read_tables(file).items()]
    known = [entry.name for entry in entries]
    for name in names:
        if name not in known:
            raise ParityError(f"{file} has no case {name!r}.\nIts cases are {', '.join(known)}.")
    return [entry for entry in entries if not names or entry.name in names]


def _entry(file: Path, name: str, table: Mapping[str, Any]) -> Entry:
    where = f"{file}, case {name!r}"
    values: dict[str, Any] = {}
    for spelled, value in table.items():
        key = spelled.replace("-", "_")
        if key not in (*_FIELDS, "accept"):
            raise unknown_key(where, spelled, ["name", *_FIELDS, "accept"])
        if key in values:
            raise ParityError(f"{where}: {key} is given twice, in two spellings.\nRemove one.")
        values[key] = _accepted(where, value) if key == "accept" else _setting(where, _FIELDS[key], value)
    if "arch" not in values:
        raise ParityError(
            f"{where} has no arch.\nAdd one of {', '.join(_FIELDS['arch'].metadata['choices'])}."
        )
    if values.get("sweep"):
        raise ParityError(
            f"{where}: a sweep cannot be frozen, as it searches for its inputs while it runs.\n"
            'List the ones to keep, as in signal = ["speech:401"], or run parity run --sweep beside the gate.'
        )
    accept = values.pop("accept", None)
    with _blaming(file, name):
        return Entry(file, name, Job(**values), accept)


def _setting(where: str, item: Field[Any], value: Any) -> Any:
    if item.default != ():
        return _single(where, item, value)
    if value == []:  # which would quietly gate the bundled input instead
        raise ParityError(f"{where}: {item.name} is an empty list.\nFill it in, or leave the key out.")
    return tuple(_single(where, item, each) for each in (value if isinstance(value, list) else [value]))


def _single(where: str, item: Field[Any], value: Any) -> Any:
    parse, choices = item.metadata.get("type"), item.metadata.get("choices")
    kind = bool if isinstance(item.default, bool) else str if parse in (None, Path) else int
    if type(value) is not kind:
        wanted = _KINDS[kind] + (", or a list of such" if item.default == () else "")
        raise ParityError(
            f"{where}: {item.name} is {value!r:.80}, which is of the wrong type.\nWrite {wanted}."
        )
    if kind is str and (not value or "\0" in str(value)):
        raise ParityError(f"{where}: {item.name} is {value!r:.80}.\nFill it in, or leave the key out.")
    if choices and value not in choices:
        raise ParityError(f"{where}: {item.name} is {value!r:.80}.\nWrite one of {', '.join(choices)}.")
    try:
        return parse(str(value)) if parse else value
    except argparse.ArgumentTypeError as error:
        raise ParityError(f"{where}: {item.name}: {error}.\nCorrect it, or leave the key out.") from None


def _accepted(where: str, value: Any) -> Accepted:
    for key in value if isinstance(value, dict) else ():
        if key not in ("tap", "reason"):
            raise unknown_key(f"{where}, accept", key, ("tap", "reason"))
    match value:
        case {"tap": str(tap), "reason": str(reason)} if tap and reason.strip():
            return Accepted(tap, " ".join(reason.split()))
    raise ParityError(
        f"{where}: accept needs one tap and a written reason.\n"
        'For example: accept = { tap = "conv1_out", reason = "GELU is the tanh form, for speed" }'
    )
