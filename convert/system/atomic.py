"""Outputs that appear whole or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from convert.errors import ConvertError


@contextlib.contextmanager
def atomic_output(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give an empty temporary file beside `path`, which replaces `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    temporary = target.parent / f".partial-{secrets.token_hex(4)}{target.suffix[:16]}"
    try:
        if target.exists() and not target.is_file():
            kind = "a folder" if target.is_dir() else "not a regular file"
            raise ConvertError(f"{path} is {kind}. Give the name of a file to write.")
        temporary.touch(exist_ok=False)
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        fixes: dict[int | None, str] = {
            errno.ENOSPC: "Free some space, or write to another disk.",
            errno.ENOENT: f"Create the folder {target.parent} first.",
        }
        fix = fixes.get(error.errno, "Choose another place to write.")
        raise ConvertError(f"cannot write {path}: {error.strerror or error}. {fix}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
