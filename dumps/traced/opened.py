"""Which of the user's files are read while some code runs."""

import contextlib
import ctypes
import importlib.util
import itertools
import os
import site
import struct
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

_OURS = ("convert", "dumps", "native", "parity")
_OF_THE_SYSTEM = ("/dev", "/etc", "/proc", "/sys", "/usr/lib", "/usr/share")
_OPENED, _EVENT = 0x20, struct.Struct("iIII")  # of inotify
_MOST_FOLDERS = 2000
_listeners: list[set[Path]] = []


def is_the_users(path: Path, home: Path) -> bool:
    """It belongs to no installed package, and lies in no hidden folder, such as a cache, on the way from `home`."""
    if any(part.startswith(".") for part in Path(os.path.relpath(path, home)).parts if part != ".."):
        return False
    return not any(path.is_relative_to(each) for each in _installed() if not home.is_relative_to(each))


@cache
def _installed() -> list[Path]:
    places = [
        *site.getsitepackages(),
        site.getusersitepackages(),
        *map(sysconfig.get_path, ("stdlib", "scripts")),
    ]
    ours = (Path(__file__).parents[2] / name for name in _OURS)
    return [each.resolve() for each in (*map(Path, (*places, *_OF_THE_SYSTEM)), *ours)]


@contextlib.contextmanager
def by_python(found: set[Path]) -> Iterator[None]:
    """`found` gets the files that Python itself opens to read. Imports are among them."""
    _listen()
    _listeners.append(found)
    try:
        yield
    finally:
        _listeners.pop()


@cache
def _listen() -> None:
    def hook(event: str, details: tuple[Any, ...]) -> None:
        if (
            event == "open"
            and _listeners
            and not isinstance(details[0], int)
            and not details[2] & os.O_WRONLY
        ):
            name = os.fsdecode(details[0])
            with contextlib.suppress(ValueError):
                name = importlib.util.source_from_cache(name)
            _listeners[-1].add(Path(name).absolute())

    sys.addaudithook(hook)


@contextlib.contextmanager
def by_libraries(found: set[Path], roots: Iterable[Path]) -> Iterator[None]:
    """`found` gets the files under `roots` that compiled code reads, as safetensors does. Only Linux tells."""
    if sys.platform != "linux":
        yield
        return
    libc = ctypes.CDLL(None)
    if (events := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
        raise OSError("no more files can be watched; raise fs.inotify.max_user_instances")
    try:
        folders = itertools.chain(*(itertools.islice(_folders(root), _MOST_FOLDERS) for root in roots))
        watched = {libc.inotify_add_watch(events, bytes(each), _OPENED): each for each in folders}
        yield
        with contextlib.suppress(BlockingIOError):
            while data := os.read(events, 1 << 16):
                while data:
                    watch, _, _, size = _EVENT.unpack_from(data)
                    name, data = (
                        data[_EVENT.size : _EVENT.size + size].rstrip(b"\0"),
                        data[_EVENT.size + size :],
                    )
                    found.update([watched[watch] / os.fsdecode(name)] if watch in watched else [])
    finally:
        os.close(events)


def _folders(root: Path) -> Iterator[Path]:
    """The nearest first."""
    found = [root] if root.is_dir() else []
    for folder in found:
        yield folder
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            inside = (Path(each) for each in entries if each.is_dir() and each.name != "__pycache__")
            found += sorted(each for each in inside if is_the_users(each, root))
