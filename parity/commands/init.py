import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

from parity.commands import output
from parity.errors import ParityError
from parity.gates.document import FILE_NAME
from parity.jobs import job

_HEADER = """\
# Each [[case]] is one check. Its keys are the flags of `parity run`, and paths are relative to this file.
# `parity freeze` writes the goldens beside it; commit both. `parity gate` judges the engine against them.

[[case]]
"""
_HINTS = {
    "model": "the checkpoint: a folder, a file or a hub id (default: the published model)",
    "gguf": "the file that you ship; with it, the gate needs no checkpoint and no network",
    "audio": "a list of recordings (default: 10 s of bundled speech)",
    "text": "a list of texts (default: a bundled one)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, default=FILE_NAME, help=f"default: {FILE_NAME}")
    parser.add_argument("--name", help="the case's name (default: from the model)")
    arch = {"required": False, "help": "the architecture (default: whisper)"}
    job.add_flags(parser, job.DEFAULTS.keys() - {"sweep"}, arch=arch)


def run(arguments: argparse.Namespace) -> int:
    file: Path = arguments.file
    if os.path.lexists(file):
        raise ParityError(f"{file} already exists.\nAdd a [[case]] to it, or name another file.")
    asked = job.from_arguments(arguments, arch=arguments.arch or "whisper")
    name = arguments.name or Path(asked.gguf.stem if asked.gguf else asked.model or "").name or asked.arch
    values = {key: value for key in job.DEFAULTS if (value := getattr(asked, key)) != job.DEFAULTS[key]}
    for key in values.keys() & {"model", "base"}:
        values[key] = Path(values[key]) if os.path.lexists(values[key]) else values[key]

    lines = [f"{key} = {_toml(value, file.parent)}" for key, value in ({"name": name} | values).items()]
    offered = ["model", "text" if asked.architecture.tokenize else "audio"]
    offered += ["gguf"] * (asked.engine_name != "onnxruntime")
    lines += [f"# {key}: {hint}" for key, hint in _HINTS.items() if key in offered and key not in values]
    output.save(file, _HEADER + "\n".join(lines) + "\n")
    given = "" if file == Path(FILE_NAME) else f" {file}"
    print(f"wrote {file}\nnext: parity freeze{given}, then parity gate{given}")
    return 0


def _toml(value: Any, folder: Path) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(_toml(each, folder) for each in value)}]"
    if isinstance(value, Path):
        value = os.path.relpath(value, folder)
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")  # JSON's escapes are TOML's too
    if re.search("[\ud800-\udfff]", text):
        raise ParityError(f"{value!r} is not UTF-8, so TOML cannot hold it.\nRename it.")
    return text
