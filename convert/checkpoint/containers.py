"""Weight files, safetensors and PyTorch pickles, opened as named tensors that are read on demand."""

import contextlib
import functools
import json
import math
import mmap
import pickle
import re
import warnings
import weakref
from collections.abc import Callable, Mapping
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
        return _open_pickle(path, zipped=True)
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
    header.pop("__metadata__", None)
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
    return Container(tensors)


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
    return ConvertError(f"{path} stores {name} as {kind}. Save the model in float32, float16 or bfloat16.")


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
