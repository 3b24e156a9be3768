import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

from parity.commands.arguments import add_job_flags, job_from
from parity.errors import ParityError
from parity.gates.document import FILE_NAME
from parity.inputs.registry import kind_of
from parity.reports.files import save
from parity.settings.run_flags import SEARCHES
from parity.subjects.traced import file_and_name

_HEADER = """\
# Each [[case]] is one check. Its keys are the flags of `parity run`, and paths are relative to this file.
# `parity freeze` writes the goldens beside it; commit both. `parity gate` judges the engine against them.
# Keys that all cases share may go under [defaults].

[[case]]
"""
_HINTS = {
    "model": "the checkpoint: a folder, a file or a hub id (default: the file's, or the published model)",
    "file": "the model file that you ship; with it, the gate needs no checkpoint and no network",
    "audio": "a list of recordings (default: 10 s of bundled speech)",
    "text": "a list of texts (default: a bundled one)",
    "input": "a list of .npz files with the model's arguments (default: the model's own example)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "toml", metavar="file", nargs="?", type=Path, default=FILE_NAME, help=f"default: {FILE_NAME}"
    )
    parser.add_argument("--name", help="the case's name (default: from the model)")
    add_job_flags(parser, without=SEARCHES, arch="the architecture (default: the file's, or whisper)")


def run(arguments: argparse.Namespace) -> int:
    file: Path = arguments.toml
    if os.path.lexists(file):
        raise ParityError(f"{file} already exists.\nAdd a [[case]] to it, or name another file.")
    job = job_from(arguments, {"arch": "whisper"})
    name = arguments.name or Path(job.path.stem if job.path else job["model"] or "").name or job["arch"]
    values = dict(job.settings)
    if code := file_and_name(job["arch"]):
        name = arguments.name or code[0].stem
        values["arch"] = f"{os.path.relpath(code[0], file.parent)}:{code[1]}"
    for key in values.keys() & {"model", "base"}:
        values[key] = Path(values[key]) if os.path.lexists(values[key]) else values[key]

    known = {
        id: what for id, what in job.engine().known_departures(job["arch"]).items() if id not in job.allow
    }
    if known:
        values.pop("allow", None)
    lines = [f"{key} = {_toml(value, file.parent)}" for key, value in ({"name": name} | values).items()]
    if known:
        lines += [f"# What {job.engine().name} is known to compute otherwise than upstream.", "allow = ["]
        lines += [f"    {_toml(id, file.parent)}," for id in job.allow]
        lines += [*(f'    "{id}",  # {what}' for id, what in known.items()), "]"]
    offered = [kind_of(job.architecture).flag.name]
    offered += [] if job.architecture.traced else ["model", "file"]
    lines += [f"# {key}: {hint}" for key, hint in _HINTS.items() if key in offered and key not in values]
    save(file, _HEADER + "\n".join(lines) + "\n")
    named = "" if file == Path(FILE_NAME) else f" {file}"
    print(f"wrote {file}\nnext: parity freeze{named}, then parity gate{named}")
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
