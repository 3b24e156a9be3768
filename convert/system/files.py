"""Checks on files that every reader and writer shares."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from convert.errors import ConvertError

AnyPath = str | os.PathLike[str]


def unreadable(path: Path, error: OSError) -> ConvertError:
    return ConvertError(f"cannot read {path}: {error.strerror}. Check the path and its rights.")


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(path, error) from error


def head_of(path: Path) -> bytes:
    """The first bytes, by which a file's format is told. Empty for what is not a readable file."""
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(64)
    except OSError:
        return b""


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")


def refuse_placeholder(path: Path, head: bytes) -> None:
    """Name the things that failed downloads leave in place of a file."""
    if is_lfs_pointer(head):
        raise ConvertError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ConvertError(f"{path} is a web page, not the file itself. Download the raw file.")


def refuse_overwrite(outputs: Iterable[AnyPath], inputs: Iterable[AnyPath]) -> None:
    """No output may be one of the inputs or another output, under any name."""
    taken = set(map(_identity, inputs))
    for path in outputs:
        if (identity := _identity(path)) in taken:
            raise ConvertError(
                f"{path} is one of the inputs, or another output, and would be overwritten. Choose another name."
            )
        taken.add(identity)


def _identity(path: AnyPath) -> object:
    try:
        status = Path(path).stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
