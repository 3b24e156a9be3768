"""Compares an open model file with the plan of its checkpoint: every tensor, and the metadata."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from convert.checkpoint import Checkpoint
from convert.checkpoint.containers import Array, LazyTensor
from convert.formats import weight_types
from convert.formats.stored import Mismatch, StoredModel, Verification, newer_type
from convert.formats.weight_check import compare_computed, compare_stored
from convert.spec import Plan, PlannedTensor

_TYPE_NAMES = {bool: "bool", int: "uint32", float: "float32", str: "string"}


def compare(planned: Plan, file: StoredModel, acts_on: Callable[[str], bool]) -> Verification:
    """`acts_on` says whether a metadata key can change what a runtime computes."""
    checkpoint = planned.checkpoint
    problems: list[Mismatch] = []
    rounded: dict[str, LazyTensor] = {}
    lossy, source_types = False, {}
    for tensor in planned.tensors:
        if message := _misfit(tensor, file):
            problems.append(Mismatch(tensor.name, message))
        record = file.tensors.get(tensor.name)
        if message or record is None:
            continue
        first = 0
        for source, values in planned.parts(tensor):
            span = slice(first, first := first + weight_types.stored_size(values.shape, record.type))
            data = _part(file, tensor.name, span, values.shape)
            if tensor.computed:
                message, changed = compare_computed(values, data), False
            else:
                message, changed = compare_stored(values, data, record.type)
                source_types[source] = record.type
            if message:
                problems.append(
                    Mismatch(tensor.name, message + (f" (from {source})" if tensor.sources else ""))
                )
            if not changed or not tensor.sources:
                continue
            if record.type in weight_types.FLOATS:
                read = functools.partial(_rounded, checkpoint, source, record.type)
            elif not message:
                read = functools.partial(_dequantized, file, tensor.name, span, values.shape)
            else:
                continue
            rounded[source] = LazyTensor(values.shape, "float32", read)
            lossy |= tensor.encoder

    if planned.naming.head in checkpoint.tensors and planned.naming.embedding in rounded:
        rounded[planned.naming.head] = rounded[planned.naming.embedding]
    expected = {tensor.name for tensor in planned.tensors}
    problems += [
        Mismatch(name, f"has no place in {planned.arch}") for name in file.tensors if name not in expected
    ]
    problems += _metadata_problems(planned, file)
    types = {name: record.type for name, record in file.tensors.items()}
    trusted = list(filter(acts_on, _unchecked_keys(planned, file)))
    return Verification(
        len(types), problems, types, lossy, checkpoint.with_tensors(rounded), source_types, trusted
    )


def _misfit(tensor: PlannedTensor, file: StoredModel) -> str | None:
    record = file.tensors.get(tensor.name)
    if record is None:
        return None if tensor.optional else "is missing"
    if record.shape != tensor.shape:
        return f"has shape {list(record.shape)}, not {list(tensor.shape)}"
    allowed = {"matrix": weight_types.READABLE, "conv": ("f32", "f16"), "f32": ("f32",)}[tensor.kind]
    if tensor.kind == "matrix" and record.type not in (*allowed, "f64") and not record.type.startswith("i"):
        raise newer_type(file.path, tensor.name, record.type)
    if record.type not in allowed:
        return f"is stored as {record.type}, but must be {' or '.join(allowed)}"
    return None


def _rounded(checkpoint: Checkpoint, source: str, type: str) -> Array:
    return weight_types.decode(weight_types.encode(checkpoint.tensor(source), type), type)


def _part(file: StoredModel, name: str, span: slice, shape: tuple[int, ...]) -> Array:
    """The stored rows of one of the source tensors that `name` joins."""
    return file.rows(name).reshape(-1)[span].reshape(math.prod(shape[:-1]), -1)


def _dequantized(file: StoredModel, name: str, span: slice, shape: tuple[int, ...]) -> Array:
    return weight_types.decode(_part(file, name, span, shape), file.tensors[name].type)


def _metadata_problems(planned: Plan, file: StoredModel) -> Iterator[Mismatch]:
    for key, expected in planned.metadata.items():
        if key not in file.metadata:
            if expected != [] and key not in planned.optional:
                yield Mismatch(key, "is missing")
        elif message := _contradiction(planned, key, file.metadata[key], file.value_types[key]):
            yield Mismatch(key, message)
    for key, found in file.metadata.items():
        if key in planned.metadata:
            continue
        if key in planned.implied:
            if message := _contradiction(planned, key, found, file.value_types[key]):
                yield Mismatch(key, message)
        elif key.startswith(planned.closed):
            yield Mismatch(key, f"is {found!r:.80}, but the checkpoint has no such setting")


def _unchecked_keys(planned: Plan, file: StoredModel) -> Iterator[str]:
    """The keys of which the checkpoint says nothing, unless they are as we would write them."""
    for key, found in file.metadata.items():
        checked = key in planned.metadata or key in planned.implied or key.startswith(planned.closed)
        checked |= key == "general.architecture"  # the format has recognised it
        if not checked and found != planned.labels.get(key):
            yield key


def _contradiction(planned: Plan, key: str, found: Any, found_type: str) -> str | None:
    expected = planned.metadata[key] if key in planned.metadata else planned.implied[key]
    if isinstance(expected, bool | int | float | str):
        if found_type != _TYPE_NAMES[type(expected)]:
            return f"is of type {found_type}, not {_TYPE_NAMES[type(expected)]}"
        if found == (float(np.float32(expected)) if isinstance(expected, float) else expected):
            return None
        if isinstance(expected, str) and max(len(found), len(expected)) > 80:
            at = len(os.path.commonprefix([found, expected]))  # noqa: RUF071 (texts, not paths)
            return f"has {found[at:][:40]!r} at character {at}, but the checkpoint has {expected[at:][:40]!r}"
        shown = f"{found:.7g}" if isinstance(found, float) else f"{found!r:.80}"
        return f"is {shown}, but the checkpoint has {expected!r}"

    item = _TYPE_NAMES[type(expected[0])].removeprefix("u") if expected else found_type.removesuffix("[]")
    if found_type != f"{item}[]":
        return f"is of type {found_type}, not {item}[]"
    if len(found) != len(expected):
        return f"has {len(found)} entries, but the checkpoint has {len(expected)}"
    wanted: list[Any] = np.float32(expected).tolist() if item == "float32" else list(expected)  # type: ignore[arg-type,assignment]
    if key in planned.unordered:
        found, wanted = sorted(found), sorted(wanted)
    for index, (ours, theirs) in enumerate(zip(wanted, found, strict=True)):
        # Converters differ in how they spell a row with no text.
        if ours != theirs and {ours, theirs} not in ({"", f"<|unused_{index}|>"}, *planned.synonyms):
            return f"entry {index} is {theirs!r:.80}, but the checkpoint has {ours!r}"
    return None
