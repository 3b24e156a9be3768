"""Read named tensors from the files that people have. The format is told by content, not by suffix."""

import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import safetensors

from dumps.errors import DumpError
from dumps.format import Array, Dump, read_manifest

_FORMATS = "a safetensors file, an .npz, a folder of .npy files or a transcribe.cpp dump folder"
_NUMPY_ERRORS = (ValueError, EOFError, MemoryError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def load(path: str | os.PathLike[str]) -> Dump:
    """Read our dump, a plain safetensors file, an .npz, or a folder of .npy or transcribe.cpp files."""
    path = Path(path)
    try:
        dump = _folder(path) if path.is_dir() else _file(path)
    except OSError as error:
        raise DumpError(f"{error.filename or path}: {error.strerror or error}.\nPass {_FORMATS}.") from error
    if not dump.tensors and not dump.promised:
        raise DumpError(f"{path} holds no tensors.\nPass {_FORMATS}.")
    return Dump(
        {name: _real(value, f"{path}: {name}") for name, value in dump.tensors.items()}, dump.manifest
    )


def from_arrays(arrays: Mapping[str, Any], label: str) -> Dump:
    """A dump of NumPy arrays or torch tensors in memory."""
    if not arrays or not all(isinstance(name, str) for name in arrays):
        raise DumpError(f"{label} holds no named tensors.\nPass a mapping from each tap's name to its array.")
    found = {name: as_array(value, f"{label}: {name}") for name, value in arrays.items()}
    return Dump({name: _real(value, f"{label}: {name}") for name, value in found.items()})


def as_array(value: Any, what: str) -> Array:
    """A torch tensor of any type and device, or whatever NumPy takes."""
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu().resolve_conj()
            value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DumpError(
            f"{what} is not an array ({error}).\nPass a NumPy array or a torch tensor."
        ) from error


def _real(value: Array, what: str) -> Array:
    """Integers become float64, which holds them exactly. A complex number becomes its two parts, side by side."""
    if value.dtype.kind == "c":
        return np.ascontiguousarray(value).view(value.real.dtype)
    if value.dtype.kind not in "fiub" and value.dtype.name != "bfloat16":
        raise DumpError(f"{what} holds {value.dtype}, not numbers.\nWrite it as float32.")
    return value.astype(
        np.float64 if value.itemsize == 8 or value.dtype.kind in "iu" else np.float32, copy=False
    )


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _start(path: Path) -> bytes:
    if path.exists() and not path.is_file():  # reading a pipe might never end
        raise DumpError(f"{path} is a pipe or a device, and no file.\nPass {_FORMATS}.")
    with path.open("rb") as file:
        return file.read(9)


def is_dump_file(path: Path) -> bool:
    start = _start(path) if path.is_file() else b""
    return start.startswith((b"\x93NUMPY", b"PK\x03\x04")) or start[5:] == b"\0\0\0{"


def _file(path: Path) -> Dump:
    start = _start(path)
    if start.startswith(b"\x93NUMPY"):
        return Dump({path.stem: _npy(path)})
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _npz(path)
    if start[8:] != b"{":
        raise DumpError(f"{path} is not a dump.\nPass {_FORMATS}.")
    return _safetensors(path)


def _safetensors(path: Path) -> Dump:
    import ml_dtypes  # noqa: F401  # teaches NumPy bfloat16; slow, and every engine process imports this file

    try:
        with safetensors.safe_open(path, "numpy") as file:
            manifest = read_manifest(path, file.metadata() or {})
            stored = sorted(file.keys(), key=_natural)
            names = [name for name in manifest.get("order", []) if name in stored] + stored
            return Dump({name: file.get_tensor(name) for name in dict.fromkeys(names)}, manifest)
    except (safetensors.SafetensorError, TypeError, AttributeError, ValueError) as error:
        raise DumpError(f"{path} is truncated or damaged ({error}).\nWrite the dump again.") from error


def _npz(path: Path) -> Dump:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return Dump({name: np.asarray(archive[name]) for name in archive.files})
    except (*_NUMPY_ERRORS, RuntimeError) as error:
        raise DumpError(f"{path} is not a whole .npz of numbers ({error}).\nWrite it again.") from error


def _npy(path: Path) -> Array:
    try:
        return np.asarray(np.load(path, allow_pickle=False))
    except _NUMPY_ERRORS as error:
        raise DumpError(f"{path} is not a whole .npy of numbers ({error}).\nWrite it again.") from error


def _folder(path: Path) -> Dump:
    readers = {".npy": _npy, ".f32": _raw}
    files = sorted(
        (file for file in path.iterdir() if file.suffix in readers), key=lambda f: _natural(f.name)
    )
    for file in (*files, *path.glob("*.json")):
        _start(file)
    tensors = {file.stem: readers[file.suffix](file) for file in files}
    if len(tensors) < len(files):
        raise DumpError(f"{path} holds the same tensor as both .npy and .f32.\nKeep one dump per folder.")
    return Dump(tensors)


def _raw(path: Path) -> Array:
    """transcribe.cpp's pair: NAME.f32 holds little-endian floats, and NAME.json their shape."""
    sidecar = path.with_suffix(".json")
    try:
        shape = [int(size) for size in json.loads(sidecar.read_bytes())["shape"]]
    except (OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        raise DumpError(f"{sidecar} is missing or gives no shape.\nWrite the dump again.") from error
    sane = len(shape) <= 8 and all(0 <= size < 2**31 for size in shape)
    if not sane or path.stat().st_size != 4 * math.prod(shape):
        raise DumpError(
            f"{path} holds {path.stat().st_size} bytes, which is not float32 of shape {shape}.\n"
            "Write the dump again."
        )
    return np.fromfile(path, "<f4").reshape(shape if all(shape) else [0])
