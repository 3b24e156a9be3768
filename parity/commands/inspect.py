import argparse
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import dumps
from convert.formats.registry import FORMATS
from convert.formats.stored import StoredModel
from convert.system.files import head_of
from dumps.architectures import recognise
from parity.reports.format import number, printable, table

_LONGEST_VALUE = 100
_GGML_CONTAINERS = (b"fmgg", b"tjgg", b"algg")  # llama.cpp's, before GGUF


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="a model file, or a dump in any form that compare reads"
    )


def run(arguments: argparse.Namespace) -> int:
    path, head = arguments.file, head_of(arguments.file)
    if format := next((each for each in FORMATS if each.recognises(path)), None):
        file = format.open(path)
        kind, lines = format.describe(file), _model(file)
    elif head[:4] in _GGML_CONTAINERS:
        kind, lines = "a model in early llama.cpp's format, from before GGUF. Convert its checkpoint", []
    else:
        kind, lines = _dump(dumps.load(path))
    print("\n".join([printable(f"{path}: {kind}"), *lines]))
    return 0


def _short(value: Any) -> str:
    if isinstance(value, list) and len(value) > 8:
        return f"{len(value)} items: {_short(value[:4])[:-1]}, ...]"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = f"{value:.7g}" if isinstance(value, float) else text
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."


def _shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _model(file: StoredModel) -> list[str]:
    records = file.tensors
    types = ", ".join(
        f"{count} {name}" for name, count in Counter(r.type for r in records.values()).most_common()
    )
    values, size = sum(math.prod(r.shape) for r in records.values()), sum(r.nbytes for r in records.values())
    return [
        f"{len(records)} tensors ({types}), {values:,} values, {size / 1e6:,.1f} MB",
        "",
        *table([(key, file.value_types[key], _short(value)) for key, value in file.metadata.items()], "<<<"),
        "",
        *table([(name, record.type, _shape(record.shape)) for name, record in records.items()], "<<>"),
    ]


def _dump(dump: dumps.Dump) -> tuple[str, list[str]]:
    architecture = recognise(dump.tensors.items())
    unknown = ", with no tap names that ggml-parity knows"
    guess = f" with the taps of {architecture.name}" if architecture else unknown
    kind = "a ggml-parity dump" if dump.manifest else f"named tensors{guess}"
    hidden = "order", "work_floors", "skips", "ties"
    manifest = {key: value for key, value in dump.manifest.items() if key not in hidden and value is not None}
    if "floors" in manifest:
        manifest["floors"] = f"for {', '.join(manifest['floors'])}"
    rows = [("tensor", "shape", "min", "max", "rms", "not finite")]
    for name, value in dump.tensors.items():
        finite = value[np.isfinite(value)].astype(np.float64)
        statistics = (
            (finite.min(), finite.max(), np.sqrt(np.square(finite).mean())) if finite.size else (None,) * 3
        )
        low, high, rms = map(number, statistics)
        rows.append((name, _shape(value.shape), low, high, rms, str(value.size - finite.size)))
    lost = [f"listed and missing: {printable(name)}" for name in dump.promised if name not in dump.tensors]
    settings = table([(key, _short(value)) for key, value in manifest.items()], "<<")
    return kind, [*settings, "", *table(rows, "<>>>>>"), *lost]
