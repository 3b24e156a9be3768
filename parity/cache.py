"""Conversions and replay results, kept by a hash of everything that they depend on.

An entry is a folder that appears whole. A process holds a shared lock on each entry that it uses, and
only entries that nobody holds are evicted, so concurrent runs never lose a file under their feet.
"""

import contextlib
import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from convert.system.cache_folder import cache_dir
from convert.system.files import file_digest
from parity.errors import ParityError

SIZE_VARIABLE = "GGML_PARITY_CACHE_GB"
DEFAULT_GB = 10.0
_LIBRARIES = (
    *("ggml-parity", "ggml-python", "gguf", "numpy", "torch", "transformers", "openai-whisper"),
    *("funasr", "kaldi-native-fbank", "torchaudio", "onnx", "ml-dtypes", "peft", "sentence-transformers"),
    *("ctranslate2", "tokenizers", "tiktoken", "sentencepiece", "pyyaml", "omegaconf", "safetensors"),
)


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


@functools.cache
def _source_digest(package: str) -> str:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    files = sorted(Path(spec.origin).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def key(packages: tuple[str, ...], *parts: object) -> str:
    """Hash `parts` with the source of our `packages` and the version of every library behind them."""
    everything = [parts, [_source_digest(package) for package in packages], library_versions()]
    return hashlib.sha256(json.dumps(everything, sort_keys=True).encode()).hexdigest()


def capacity() -> float:
    text = os.environ.get(SIZE_VARIABLE) or DEFAULT_GB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise ParityError(
        f"{SIZE_VARIABLE} is {text!r}.\nSet it to a number of gigabytes, or to 0 to keep nothing."
    )


def size_of(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).stat().st_size
    return total


@contextlib.contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def _remove_if_unused(folder: Path) -> bool:
    with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        shutil.rmtree(folder)
        return True
    return False


def trim(most: float) -> None:
    """Evict the least recently used entries, and what killed runs left, until `most` bytes remain."""
    root = cache_dir() / "entries"
    with contextlib.suppress(OSError), _locked(root, fcntl.LOCK_EX):
        sizes = {
            entry: size_of(entry) for entry in sorted(root.iterdir(), key=lambda entry: entry.stat().st_mtime)
        }
        total = sum(sizes.values())
        for entry, size in sizes.items():
            if (total > most or not most or entry.name.startswith("partial-")) and _remove_if_unused(entry):
                total -= size


class Cache(contextlib.ExitStack):
    """Holds every entry that it hands out until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._capacity = capacity()

    @functools.cached_property
    def _root(self) -> Path:
        root = cache_dir() / "entries"
        with contextlib.suppress(OSError):
            if self._capacity:
                root.mkdir(parents=True, exist_ok=True)
                if os.access(root, os.W_OK):
                    self.callback(trim, self._capacity)
                    return root
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="parity-")))

    def folder(self, name: str, fill: Callable[[Path], object], sound: Callable[[Path], bool]) -> Path:
        """The entry `name`. `fill` makes it if it is absent, or if `sound` finds it damaged."""
        entry = self._root / name
        with contextlib.ExitStack() as locks:
            with _locked(self._root, fcntl.LOCK_SH):
                if found := entry.is_dir():
                    locks.enter_context(_locked(entry, fcntl.LOCK_SH))
                    entry.touch()
            if found and sound(entry):
                self.push(locks.pop_all())
                return entry
        with _locked(self._root, fcntl.LOCK_EX):
            _remove_if_unused(entry)
            partial = Path(tempfile.mkdtemp(prefix="partial-", dir=self._root))
            self.enter_context(_locked(partial, fcntl.LOCK_SH))
        self.callback(shutil.rmtree, partial, ignore_errors=True)
        fill(partial)
        with _locked(self._root, fcntl.LOCK_EX):
            # Another run may have finished first, or still hold a damaged entry; ours serves this run.
            return partial if entry.exists() else partial.rename(entry)

    def recall(self, name: str) -> Any:
        """What `keep` has stored, or None."""

        def absent() -> str:
            raise KeyError(name)

        with contextlib.suppress(KeyError):
            return json.loads(self.text(name, absent))

    def keep(self, name: str, value: object) -> None:
        self.text(name, lambda: json.dumps(value))

    def text(self, name: str, compute: Callable[[], str]) -> str:
        """A small entry, stored under its own checksum."""

        def fill(folder: Path) -> None:
            data = compute().encode()
            (folder / hashlib.sha256(data).hexdigest()).write_bytes(data)

        def sound(folder: Path) -> bool:
            return [file.name == file_digest(file) for file in folder.iterdir()] == [True]

        with Cache() as short_lived:  # so that a long sweep does not run out of file descriptors
            short_lived._root = self._root
            return next(short_lived.folder(name, fill, sound).iterdir()).read_text(encoding="utf-8")
