"""One setting, declared once. It is a flag of a command, a key of parity.toml and a keyword in Python."""

import difflib
import math
import numbers
import os
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity.errors import ParityError

Spelling = Callable[[str], str]  # a setting's name as the user wrote it
FILE_SPELLINGS = ("gguf", "onnx")  # other names for the setting `file`

_WANTED: dict[type, str] = {bool: "true or false", int: "a whole number", float: "a number"}
_WANTED |= dict.fromkeys((str, Path), "text in quotes")


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Flag:
    name: str
    help: str
    kind: type = str  # or Path, bool, int or float
    default: Any = None
    metavar: str | None = None
    choices: Sequence[Any] = ()
    bounds: tuple[float, float] = (0, math.inf)  # of a number
    many: bool = False  # it is repeatable, and its value is a tuple
    listed: bool = False  # one flag takes several values, too
    blank: bool = False  # text of spaces alone means something
    in_memory: Callable[[Any], bool] | None = None  # objects that Python may pass in place of a name

    def checked(self, value: Any, spell: Spelling = as_flag) -> Any:
        """The value in its usual type, or a ParityError."""
        name = spell(self.name)
        if not self.many:
            return self._one(value, name)
        values = value if isinstance(value, list | tuple) else [value]
        if not values:  # which would quietly select the default
            raise ParityError(f"{name} is an empty list.\nFill it in, or leave it out.")
        return tuple(self._one(each, name) for each in values)

    def _one(self, value: Any, name: str) -> Any:
        if self.in_memory and self.in_memory(value):
            return value
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        accepted = {int: numbers.Integral, float: numbers.Real, Path: str}.get(self.kind, self.kind)
        if not isinstance(value, accepted) or isinstance(value, bool) != (self.kind is bool):
            wanted = _WANTED[self.kind] + (", or a list of such" if self.many else "")
            raise ParityError(f"{name} is {value!r:.80}, which is of the wrong type.\nWrite {wanted}.")
        if isinstance(value, str) and not (value if self.blank else value.strip()):  # an unset shell variable
            raise ParityError(f"{name} is empty.\nFill it in, or leave it out.")
        if isinstance(value, str) and "\0" in value:
            raise ParityError(f"{name} holds a NUL character.\nRemove it.")
        if self.choices and value not in self.choices:
            raise ParityError(f"{name} is {value!r:.80}.\nWrite one of {', '.join(map(str, self.choices))}.")
        value, (least, most) = self.kind(value), self.bounds
        if self.kind in (int, float) and not (least <= value <= most and value < math.inf):
            span = f"from {least:g} to {most:g}" if most < math.inf else f"of {least:g} or more"
            raise ParityError(f"{name} is {value!r:.80}.\nWrite {_WANTED[self.kind]} {span}.")
        return value

    def words(self, value: Any) -> Iterator[str]:
        """The value on a command line."""
        flag = as_flag(self.name)
        if self.kind is bool:
            yield flag if value else as_flag(f"no_{self.name}")
            return
        for each in value if self.many else [value]:
            text = "<in memory>" if self.in_memory and self.in_memory(each) else str(each)
            yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def by_name(flags: Iterable[Flag]) -> dict[str, Flag]:
    return {flag.name: flag for flag in flags}


def checked(flags: Mapping[str, Flag], given: Mapping[str, Any], spell: Spelling = as_flag) -> dict[str, Any]:
    """The settings that differ from their defaults, in the order of `flags`. None means not given."""
    if len(files := [name for name in ("file", *FILE_SPELLINGS) if given.get(name) is not None]) > 1:
        raise ParityError(f"{' and '.join(map(spell, files))} each name a model file.\nPass one of them.")
    own = {"file": given[files[0]]} if files else {}
    given = {name: value for name, value in given.items() if name not in FILE_SPELLINGS} | own
    for name in given:
        if name not in flags:
            raise unknown_key(name, flags)
    values = {
        name: flag.checked(given[name], spell) for name, flag in flags.items() if given.get(name) is not None
    }
    return {name: value for name, value in values.items() if flags[name].many or value != flags[name].default}


def unknown_key(key: str, valid: Collection[str], where: str = "") -> ParityError:
    (nearest,) = difflib.get_close_matches(key.lower(), valid, n=1, cutoff=0)
    return ParityError(
        f"{where and where + ': '}unknown key {key!r}; the nearest valid key is {nearest!r}.\n"
        f"The keys are {', '.join(valid)}."
    )


def command_line(words: Sequence[str], flags: Mapping[str, Flag], values: Mapping[str, Any]) -> str:
    spelled = (word for name, flag in flags.items() if name in values for word in flag.words(values[name]))
    return shlex.join(["parity", *words, *spelled])
