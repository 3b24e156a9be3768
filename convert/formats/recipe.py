"""Recipes: a type for the whole model and exceptions to it, kept in a JSON file."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from convert.checkpoint.side_files import read_json
from convert.errors import ConvertError
from convert.formats.weight_types import TYPES, known_type
from convert.system.atomic import atomic_output

VERSION = 2  # which adds `calibrated`; a recipe without it is written as version 1

# "PATTERN=TYPE" strings, (pattern, type) pairs, or a mapping from pattern to type.
Keep = Iterable[str | tuple[str, str]] | Mapping[str, str]


def keep_rules(keep: Keep) -> list[tuple[str, str]]:
    rules = []
    for rule in keep.items() if isinstance(keep, Mapping) else keep:
        pattern, type = rule.rpartition("=")[::2] if isinstance(rule, str) else rule
        if not pattern:
            raise ConvertError(
                f"--keep {rule!r} is not PATTERN=TYPE. Write it like --keep 'enc.blocks.0.*=f16'."
            )
        rules.append((pattern, known_type(type)))
    return rules


@dataclass(frozen=True)
class Recipe:
    arch: str
    type: str
    keep: Mapping[str, str] = field(default_factory=dict)  # pattern -> type; the last match wins
    calibrated: bool = False

    def write(self, path: str | os.PathLike[str]) -> None:
        content = {"version": 1, "arch": self.arch, "type": self.type, "keep": dict(self.keep)}
        content |= {"version": VERSION, "calibrated": True} if self.calibrated else {}
        with atomic_output(path) as temporary:
            temporary.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Recipe":
        match read_json(Path(path)):
            case {"version": int(version)} if version > VERSION:
                raise ConvertError(
                    f"{path} is a recipe of version {version}. Upgrade ggml-parity to read it."
                )
            case {"version": 1 | 2, "arch": str(arch), "type": str(type), "keep": dict(keep), **rest} if (
                rest in ({}, {"calibrated": True}, {"calibrated": False})
            ):
                for named in (type, *keep.values()):
                    if named not in TYPES:
                        raise ConvertError(f"{path} names the type {named!r}. Use one of {', '.join(TYPES)}.")
                return cls(arch, type, keep, bool(rest.get("calibrated")))
        raise ConvertError(
            f'{path} is not a recipe. Write it like {{"version": 1, "arch": "whisper", "type": "q5_0", '
            '"keep": {"enc.blocks.0.*": "q8_0"}}, or with `parity quant --max-kl`.'
        )
