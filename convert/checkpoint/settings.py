"""Typed access to a config, which completes it as it goes."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from convert.checkpoint import Checkpoint
from convert.errors import ConvertError


@dataclass(frozen=True)
class Known:
    """Every setting of one of upstream's classes. The tests hold each such table against its class."""

    used: str = ""  # names, with spaces between them
    harmless: str = ""  # with no effect on what a trained model computes
    fixed: Mapping[str, object] = field(default_factory=dict)  # any other value is refused
    noted: Mapping[str, object] = field(default_factory=dict)  # any other value is left out, with a note

    @property
    def names(self) -> set[str]:
        return {*self.used.split(), *self.harmless.split(), *self.fixed, *self.noted}

    def __or__(self, other: "Known") -> "Known":
        fixed, noted = {**self.fixed, **other.fixed}, {**self.noted, **other.noted}
        return Known(f"{self.used} {other.used}", f"{self.harmless} {other.harmless}", fixed, noted)


@dataclass(frozen=True)
class Settings:
    """One section of a config.

    A key that is null or absent takes `found` (read off the weights), else the base's value, else `default`.
    That value is noted and written back. The reference never sees it: it starts from `Checkpoint.saved`.
    """

    checkpoint: Checkpoint
    values: dict[str, Any]
    inherited: dict[str, Any]
    file: str
    prefix: str = ""

    @classmethod
    def of(cls, checkpoint: Checkpoint, file: str = "config") -> "Settings":
        """The model's config, or the JSON side file of that name."""
        base = checkpoint.base
        if file == "config":
            return cls(checkpoint, checkpoint.config, base.config if base else {}, file)
        return cls(checkpoint, checkpoint.side_json(file) or {}, (base and base.side_json(file)) or {}, file)

    def section(self, key: str) -> "Settings":
        if self.values.get(key) is None:
            self.values[key] = {}
        if not isinstance(self.values[key], dict):
            raise self.refuse(key, "it must be a mapping. Correct it.")
        inherited = self.inherited.get(key)
        inherited = inherited if isinstance(inherited, dict) else {}
        return Settings(self.checkpoint, self.values[key], inherited, self.file, f"{self.prefix}{key}.")

    def size(self, key: str, found: int | None = None, *, default: int | None = None, least: int = 1) -> int:
        def valid(value: Any) -> bool:
            return type(value) is int and least <= value < 1 << 31

        value = int(self._take(key, found, default, valid, f"a whole number, {least} or more"))
        if found is not None and value != found:
            raise self.refuse(key, f"the weights have {found}. Use the config that belongs to these weights.")
        return value

    def heads(self, key: str, width: int, *, default: int | None = None) -> int:
        count = self.size(key, default=default)
        if width % count:
            raise self.refuse(key, f"that does not divide the width, {width}. Correct it.")
        return count

    def number(self, key: str, *, default: float | None = None) -> float:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 < value < 1e38 and math.isfinite(value)

        return float(self._take(key, None, default, valid, "a positive number"))

    def flag(self, key: str, *, default: bool) -> bool:
        return bool(self._take(key, None, default, lambda value: type(value) is bool, "true or false"))

    def ids(self, key: str, count: int) -> list[int] | None:
        """An optional list of token ids, each below `count`."""
        value = self.values.get(key)
        if value is None or (
            isinstance(value, list) and all(type(n) is int and 0 <= n < count for n in value)
        ):
            return value
        raise self.refuse(key, f"it must list token ids below {count}. Correct it.")

    def expect(self, **fixed: object) -> None:
        """Refuse settings that the file format has no way to express. Null or absent is taken to agree."""
        for key, value in fixed.items():
            if self.values.get(key) is None or (value is None and not self.values[key]):
                self.values.pop(key, None)
            elif self._resolved(key) != value:
                only = "a model without that setting" if value is None else repr(value)
                raise self.refuse(key, f"only {only} can be converted. Correct it if it is a mistake.")

    def account(self, known: Known) -> None:
        """Leave no setting unmentioned: what is neither used nor harmless is refused, or named in a note."""
        self.expect(**known.fixed)
        given = {key: value for key, value in self.values.items() if value is not None}
        unusual = (key for key, usual in known.noted.items() if given.get(key, usual) != usual)
        left = [f"{self.prefix}{key} = {given[key]!r:.40}" for key in unusual]
        if left:
            self.checkpoint.note(f"{self.file} has {', '.join(left)}, which the converted file does not hold")
        names = known.names
        if unknown := [
            f"{self.prefix}{key!s:.40}" for key in given if key not in names and str(key)[:1] != "_"
        ]:
            self.checkpoint.note(
                f"{self.file} has settings that are not known, and so ignored: {', '.join(unknown[:20])}"
            )

    def refuse(self, key: str, reason: str) -> ConvertError:
        value = self.values.get(key)
        shown = f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:60]
        return ConvertError(
            f"{self.checkpoint.label}: its {self.file} has {self.prefix}{key} = {shown}, but {reason}"
        )

    def _resolved(self, key: str) -> Any:
        """The value, with an OmegaConf reference such as ${encoder_conf.output_size} followed."""
        value = self.values.get(key)
        if isinstance(value, str) and (reference := re.fullmatch(r"\$\{([\w.]+)\}", value)):
            target: Any = self.checkpoint.config
            for part in reference[1].split("."):
                target = target.get(part) if isinstance(target, dict) else None
            if target is not None:
                value = self.values[key] = target
        return value

    def _take(self, key: str, found: Any, default: Any, valid: Callable[[Any], bool], kind: str) -> Any:
        if self._resolved(key) is None:
            sources = {"the weights": found, "--base": self.inherited.get(key), "the default": default}
            origin = next((origin for origin, value in sources.items() if value is not None), None)
            if origin is None:
                raise ConvertError(
                    f"{self.checkpoint.label}: no {self.file} gives {self.prefix}{key}, and the weights do not "
                    "show it. Add it, or name the model that this one was tuned from with --base."
                )
            self.values[key] = sources[origin]
            if valid(sources[origin]) and not (self.checkpoint.maker and found):  # those keep no sizes
                self.checkpoint.note(
                    f"{self.file} lacks {self.prefix}{key}: {sources[origin]}, from {origin}"
                )
        if not valid(self.values[key]):
            raise self.refuse(key, f"it must be {kind}. Correct it.")
        return self.values[key]
