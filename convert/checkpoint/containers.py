"""Weight files of each kind, opened as named tensors that are read on demand."""

import contextlib
import dataclasses
import functools
import json
import math
import mmap
import os
import pickle
import re
import struct
import warnings
import weakref
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from convert.checkpoint import bounds
from convert.errors import ConvertError
from convert.system.files import refuse_placeholder, unreadable

Array = npt.NDArray[Any]

AGAIN = "Download or copy it again."
# safetensors' name -> NumPy's name, and the size in bytes.
SAFETENSORS_DTYPES = {
    "BF16": ("bfloat16", 2),
    "BOOL": ("bool", 1),
    **{f"F{8 * size}": (f"float{8 * size}", size) for size in (2, 4, 8)},
    **{f"{kind[0].upper()}{8 * n}": (f"{kind}{8 * n}", n) for kind in ("int", "uint") for n in (1, 2, 4, 8)},
}
_CTRANSLATE2_DTYPES = ("float32", "int8", "int16", "int32", "float16", "bfloat16")
WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module")


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: str  # NumPy's name for it
    read: Callable[[], Array]


@dataclass(frozen=True)
class Container:
    tensors: dict[str, LazyTensor]
    dims: dict[str, Any] | None = None  # openai-whisper keeps its config beside the weights
    maker: str | None = None  # "MLX" or "CTranslate2", which lay tensors out in their own ways


def numpy_type(name: str) -> np.dtype[Any]:
    """The type of that name. ml_dtypes, which brings bfloat16, takes half a second to import, so it waits."""
    if name == "bfloat16":
        import ml_dtypes

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(name)


def map_file(path: Path) -> mmap.mmap:
    try:
        if path.exists() and not path.is_file():
            raise ConvertError(f"{path} is not a file. Pass the file itself.")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except ValueError:
        raise ConvertError(f"{path} is empty. {AGAIN}") from None
    except OSError as error:
        raise unreadable(path, error) from error


def mapped_bytes(mapping: mmap.mmap, start: int, size: int) -> Array:
    """A view whose pages leave this process with it, so that walking a file does not hold all of it."""
    view = np.frombuffer(mapping, np.uint8, size, start)
    if size and hasattr(mmap, "MADV_DONTNEED"):
        weakref.finalize(view, _release, mapping, start, start + size).atexit = False
    return view


def _release(mapping: mmap.mmap, start: int, end: int) -> None:
    """A page fault also maps its neighbours, up to a huge page of them, so those are released as well."""
    huge = 2 * bounds.MIB
    start, end = max(0, start - start % huge - huge), end - end % huge + 2 * huge
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_DONTNEED, start, min(end, len(mapping)) - start)


def open_container(path: Path) -> Container:
    """Open a weight file by its content, whatever its name."""
    mapping = map_file(path)
    head = mapping[:64]
    refuse_placeholder(path, head)
    if head[:4] in (b"GGUF", b"lmgg"):
        raise ConvertError(f"{path} is already a ggml model. Pass the checkpoint that it was made from.")
    if head.startswith(b"PK\x03\x04"):
        first = mapping[30 : 30 + int.from_bytes(head[26:28], "little")]
        return _open_npz(path) if first.endswith(b".npy") else _open_pickle(path, zipped=True)
    if re.match(rb"[\x02-\x09]\0\0\0.\0\w+Spec\0", head, re.DOTALL):
        return _open_ctranslate2(path, mapping)
    if head[8:9] != b"{" and head.startswith(b"\x80"):
        return _open_pickle(path, zipped=False)
    if head[8:9] == b"{" or path.suffix == ".safetensors":
        return _open_safetensors(path, mapping)
    raise ConvertError(f"{path} is neither safetensors nor a PyTorch file. Pass the weights or their folder.")


def _check_count(path: Path, count: int) -> None:
    if count > bounds.TENSORS:
        raise ConvertError(f"{path} holds {count:,} tensors; the limit is {bounds.TENSORS:,}. {AGAIN}")


def _open_safetensors(path: Path, mapping: mmap.mmap) -> Container:
    header_size = int.from_bytes(mapping[:8], "little")
    if header_size > bounds.SAFETENSORS_HEADER_BYTES:
        raise ConvertError(
            f"{path} is damaged: it claims a header of {header_size:,} bytes, "
            f"and the limit is {bounds.SAFETENSORS_HEADER_BYTES:,}. {AGAIN}"
        )
    data_start = 8 + header_size
    if data_start > len(mapping):
        raise ConvertError(f"{path} is truncated: it ends inside its header. {AGAIN}")
    try:
        header = json.loads(mapping[8:data_start].decode())
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise ConvertError(f"{path} is damaged: its header is not a JSON object. {AGAIN}")
    about = header.pop("__metadata__", None)
    _check_count(path, len(header))

    def read(begin: int, end: int, dtype: str, shape: tuple[int, ...]) -> Array:
        return mapped_bytes(mapping, data_start + begin, end - begin).view(numpy_type(dtype)).reshape(shape)

    tensors, position = {}, 0
    records = [(*_safetensors_record(path, name, entry), name) for name, entry in header.items()]
    for begin, end, dtype, shape, name in sorted(records, key=lambda record: record[:2]):
        if begin != position:
            raise ConvertError(f"{path} is damaged: {name} does not follow the tensor before it. {AGAIN}")
        tensors[name] = LazyTensor(shape, dtype, functools.partial(read, begin, end, dtype, shape))
        position = end
    if (needed := data_start + position) != len(mapping):
        state = "truncated" if needed > len(mapping) else "damaged"
        raise ConvertError(f"{path} is {state}: it has {len(mapping):,} bytes, not {needed:,}. {AGAIN}")
    return Container(
        tensors, maker="MLX" if isinstance(about, dict) and about.get("format") == "mlx" else None
    )


def _safetensors_record(path: Path, name: str, entry: Any) -> tuple[int, int, str, tuple[int, ...]]:
    match entry:
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [int(begin), int(end)]} if (
            name.isprintable()
            and len(shape) <= bounds.DIMENSIONS
            and all(type(size) is int and size >= 0 for size in shape)
            and math.prod(size or 1 for size in shape) < 1 << 48
        ):
            if kind not in SAFETENSORS_DTYPES:
                raise _unsupported_type(path, name, repr(kind))
            dtype, itemsize = SAFETENSORS_DTYPES[kind]
            if end - begin == math.prod(shape) * itemsize:
                return begin, end, dtype, tuple(shape)
            raise ConvertError(
                f"{path} is damaged: {name} is labelled {kind} {shape} but holds {end - begin:,} bytes. {AGAIN}"
            )
    raise ConvertError(f"{path} is damaged: the header's entry for {name!r} is malformed. {AGAIN}")


def _unsupported_type(path: Path, name: str, kind: str) -> ConvertError:
    return ConvertError(
        f"{path} stores {name} as {kind}, as a quantized model does. Pass the one in float32, float16 or bfloat16."
    )


def _open_npz(path: Path) -> Container:
    def read(member: str, dtype: str, shape: tuple[int, ...]) -> Array:
        with _damage_named(path), zipfile.ZipFile(path) as archive, archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False).view(numpy_type(dtype)).reshape(shape)

    tensors = {}
    with _damage_named(path), zipfile.ZipFile(path) as archive:
        _check_count(path, len(archive.infolist()))
        for member in archive.infolist():
            with archive.open(member) as file:
                first = np.lib.format.read_magic(file) == (1, 0)
                header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
                shape, _, kind = header(file)
                if file.tell() + math.prod(shape) * kind.itemsize != member.file_size or not kind.isnative:
                    raise ValueError("its size belies its header")
            dtype = "bfloat16" if kind.name == "void16" else kind.name  # as MLX writes that type
            name = member.filename.removesuffix(".npy")
            tensors[name] = LazyTensor(shape, dtype, functools.partial(read, member.filename, dtype, shape))
    return Container(tensors)


@contextlib.contextmanager
def _damage_named(path: Path) -> Iterator[None]:
    try:
        yield
    except ConvertError:
        raise
    except Exception as error:  # zipfile, zlib, struct and NumPy's header parser each have their own
        raise ConvertError(f"{path} is truncated or damaged ({error!s:.100}). {AGAIN}") from error


def _open_ctranslate2(path: Path, mapping: mmap.mmap) -> Container:
    def number(size: int) -> int:
        return int(struct.unpack({1: "<B", 2: "<H", 4: "<I"}[size], mapping.read(size))[0])

    def text() -> str:
        return mapping.read(number(2)).rstrip(b"\0").decode()

    def read(start: int, size: int, dtype: str, shape: tuple[int, ...]) -> Array:
        return mapped_bytes(mapping, start, size).view(numpy_type(dtype)).reshape(shape)

    tensors = {}
    with _damage_named(path):
        version, kind, _, count = number(4), text(), number(4), number(4)
        if (version, kind) != (6, "WhisperSpec"):
            raise ConvertError(
                f"{path} is a CTranslate2 {kind} of version {version}, and only WhisperSpec of version 6 is read. "
                "Pass the checkpoint that it was made from."
            )
        _check_count(path, count)
        for _ in range(count):
            name, shape = text(), tuple(number(4) for _ in range(number(1)))
            dtype, size = _CTRANSLATE2_DTYPES[number(1)], number(4)
            if size != math.prod(shape) * numpy_type(dtype).itemsize or not name.isprintable():
                raise ValueError("a tensor's size belies its shape")
            tensors[name] = LazyTensor(
                shape, dtype, functools.partial(read, mapping.tell(), size, dtype, shape)
            )
            mapping.seek(size, os.SEEK_CUR)
        for _ in range(number(4)):  # equal tensors are stored once
            alias = text()
            tensors[alias] = dataclasses.replace(tensors[text()])
    return Container(tensors, maker="CTranslate2")


def _open_pickle(path: Path, *, zipped: bool) -> Container:
    import torch

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except Exception as error:  # a damaged pickle can raise anything
        found = re.search(r"GLOBAL ([\w.]+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and found:
            raise ConvertError(
                f"{path} needs the Python object {found[1]} to load, and code from a checkpoint is never run. "
                "Where you trust it, load it and save its state_dict() alone."
            ) from error
        raise ConvertError(f"{path} is truncated, damaged or not a PyTorch checkpoint. {AGAIN}") from error

    dims = content.get("dims") if isinstance(content, Mapping) else None
    for key in WRAPPER_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    items = content.items() if isinstance(content, Mapping) else ()
    state = {str(name): value for name, value in items if isinstance(value, torch.Tensor)}
    if not state:
        raise ConvertError(
            f"{path} holds no tensors at its top level or under {', '.join(WRAPPER_KEYS)}. "
            "Pass the file with the model's state_dict()."
        )
    _check_count(path, len(state))

    tensors = {}
    for name, value in state.items():
        try:
            if value.nbytes > value.untyped_storage().nbytes():
                raise ConvertError(f"{path} is damaged: {name} is larger than its storage. {AGAIN}")
            plain = value.detach()
            is_bf16 = plain.dtype == torch.bfloat16
            array = plain.view(torch.int16).numpy().view(numpy_type("bfloat16")) if is_bf16 else plain.numpy()
        except (TypeError, RuntimeError) as error:
            raise _unsupported_type(path, name, f"{value.dtype}, {value.layout} on {value.device}") from error
        array.flags.writeable = False
        tensors[name] = LazyTensor(array.shape, array.dtype.name, array.view)
    return Container(tensors, dict(dims) if isinstance(dims, Mapping) else None)
