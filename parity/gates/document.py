"""parity.toml as a list of named tables. The pytest plugin imports this, so it imports nothing heavy."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from parity.errors import ParityError
from parity.flags import unknown_key

FILE_NAME = "parity.toml"
VERSION = 1


def read_tables(path: Path) -> dict[str, dict[str, Any]]:
    """Each `[[case]]` under its name, in the file's order."""
    document = _parsed(path)
    for key in document:
        if key not in ("case", "version"):
            raise unknown_key(key, ("case", "version"), f"{path}, outside any [[case]]")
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

    named: dict[str, dict[str, Any]] = {}
    for number, table in enumerate(tables, 1):
        name = table.get("name")
        if not isinstance(name, str) or not name.strip() or re.search(r"[\x00-\x1f]", name):
            raise ParityError(f'{path}: case {number} needs a name, on one line.\nWrite name = "tiny".')
        # Names become file names, and some file systems ignore case.
        if name.casefold() in map(str.casefold, named):
            raise ParityError(
                f"{path}: two cases are named {name!r}.\nRename one, by more than its capitals."
            )
        named[name] = {key: value for key, value in table.items() if key != "name"}
    return named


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
