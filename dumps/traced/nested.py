"""Tensors inside the tuples, lists, mappings and dataclasses that modules take and return."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from numbers import Number
from typing import Any

Path = tuple[str, ...]
Kind = type | tuple[type, ...]


@functools.cache
def _is_leaf(kind: type) -> bool:
    return not (issubclass(kind, Mapping | tuple | list) or dataclasses.is_dataclass(kind))


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    kind: type = type(value)
    if _is_leaf(kind):
        return None
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if (items := _items(value)) is None:
        yield path, value
    for key, item in items or ():
        yield from leaves(item, (*path, str(key)))


def named_arrays(dump: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A dump may hold a module's whole result under its name. Each array in that is named by its path."""
    for name, value in dump.items():
        inside = [(".".join(path), leaf) for path, leaf in leaves(value, (name,))]
        if not any(hasattr(leaf, "shape") for _, leaf in inside):
            yield name, value
        else:
            yield from (each for each in inside if hasattr(each[1], "shape") or isinstance(each[1], Number))


def found(value: Any, kind: Kind) -> list[Any]:
    """The leaves of one kind."""
    if isinstance(value, kind):
        return [value]
    if type(value) in (tuple, list):  # as for the arguments of every call
        return [leaf for item in value for leaf in found(item, kind)]
    return [leaf for _, item in _items(value) or () for leaf in found(item, kind)]


def mapped(value: Any, kind: Kind, change: Callable[[Any], Any]) -> Any:
    """With each leaf of one kind changed, in the order of `found`. What holds no changed leaf is not copied."""
    if isinstance(value, kind):
        return change(value)
    if not (items := _items(value)):
        return value
    changed = [(key, mapped(item, kind, change)) for key, item in items]
    if all(new is old for (_, new), (_, old) in zip(changed, items, strict=True)):
        return value
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))([item for _, item in changed])
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return dict(changed)
    other = copy.copy(value)
    for key, item in changed:
        if isinstance(other, MutableMapping):
            other[key] = item
        else:
            object.__setattr__(other, key, item)
    return other
