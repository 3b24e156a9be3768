"""parity.toml as a list of named tables. The pytest plugin imports this, so it imports nothing heavy."""

import itertools
import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity.errors import ParityError
from parity.flags import FILE_SPELLINGS, unknown_key

FILE_NAME = "parity.toml"
VERSION = 1
_KEYS = ("case", "defaults", "version")
_EXPANDED = ("type", "engine")  # a list makes a case for each
# A case that sets one key of a group takes no other of it from the defaults.
_RIVALS = ({"engine", "command", "capture", "dump"}, {"type", "file"})


@dataclass(frozen=True)
class Table:
    values: dict[str, Any]
    shared: frozenset[str]  # the keys that it has from [defaults]
    written_as: str  # the name of its [[case]]


def key_of(spelled: str) -> str:
    return "file" if spelled in FILE_SPELLINGS else spelled.replace("-", "_")


def read_tables(path: Path) -> dict[str, Table]:
    """Each case under its name, in the file's order."""
    document = _parsed(path)
    for key in document:
        if key not in _KEYS:
            raise unknown_key(key, _KEYS, f"{path}, outside [defaults] and any [[case]]")
    version = document.get("version", VERSION)
    if type(version) is not int or version != VERSION:
        raise ParityError(
            f"{path} is of version {version!r}, and this ggml-parity reads version {VERSION}.\n"
            "Upgrade ggml-parity, or correct the version."
        )
    tables = document.get("case", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ParityError(f"{path}: 'case' is not a list of tables.\nStart each case with [[case]].")
    if not tables:
        raise ParityError(
            f"{path} has no cases, so it gates nothing.\nAdd a [[case]] with a name and an arch."
        )

    defaults = document.get("defaults", {})
    if not isinstance(defaults, dict) or "name" in defaults:
        raise ParityError(
            f"{path}: 'defaults' is not one table with no name.\nWrite [defaults], and the shared keys."
        )

    named: dict[str, Table] = {}
    for number, table in enumerate(tables, 1):
        written = table.pop("name", None)
        if not isinstance(written, str) or not written.strip() or re.search(r"[\x00-\x1f]", written):
            raise ParityError(f'{path}: case {number} needs a name, on one line.\nWrite name = "tiny".')
        own = {key_of(key) for key in table}
        own = own.union(*(group for group in _RIVALS if group & own))
        shared = {key: value for key, value in defaults.items() if key_of(key) not in own}
        for name, values in _expanded(path, written, shared | table):
            # Names become file names, and some file systems ignore case.
            if name.casefold() in map(str.casefold, named):
                raise ParityError(
                    f"{path}: two cases are named {name!r}.\nRename one, by more than its capitals."
                )
            named[name] = Table(values, frozenset(key_of(key) for key in shared), written)
    return named


def _expanded(path: Path, name: str, values: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    lists = {key: values[key] for key in _EXPANDED if isinstance(values.get(key), list)}
    for key, choices in lists.items():
        if not choices:
            raise ParityError(f"{path}, case {name!r}: {key} is an empty list.\nFill it in, or leave it out.")
    for chosen in itertools.product(*lists.values()):
        yield "-".join([name, *map(str, chosen)]), values | dict(zip(lists, chosen, strict=True))


def _parsed(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except FileNotFoundError:
        raise ParityError(f"{path} does not exist.\nWrite one with: parity init") from None
    except OSError as error:
        raise ParityError(f"cannot read {path}: {error.strerror}.\nPass the path of a parity.toml.") from None
    except UnicodeDecodeError:
        raise ParityError(f"{path} is not UTF-8 text.\nSave it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ParityError(
            f"{path} is not valid TOML: {error}.\nUse plain spaces, straight quotes, and / in paths."
        ) from None
