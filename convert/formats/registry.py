"""The file formats. Each is one class, and one line here."""

from pathlib import Path

from convert.errors import ConvertError
from convert.formats.base import Format
from convert.formats.gguf_formats import LlamaCpp, TranscribeCpp
from convert.formats.onnx_format import Onnx
from convert.models import REGISTRY

FORMATS: list[Format] = [
    TranscribeCpp(),
    LlamaCpp(),
    Onnx(),
]


def named(name: str) -> Format:
    found = next((each for each in FORMATS if each.name == name), None)
    if found is None:
        raise ConvertError(
            f"there is no format {name!r}. Choose one of {', '.join(f.name for f in FORMATS)}."
        )
    return found


def holding(arch: str) -> list[Format]:
    """The formats that an architecture can be written in, its usual one first."""
    return sorted(
        (each for each in FORMATS if each.holds(arch)), key=lambda each: each.name != REGISTRY[arch].format
    )


def for_output(arch: str, out: Path, name: str | None) -> Format:
    """The format of that name, or else the one that the suffix asks for, or else the usual one."""
    by_suffix = [each for each in FORMATS if each.chosen_by_suffix and each.suffix == out.suffix.lower()]
    chosen = named(name) if name else (by_suffix or holding(arch))[0]
    if not chosen.holds(arch):
        usual, others = holding(arch)[0], ", ".join(filter(chosen.holds, REGISTRY))
        raise ConvertError(
            f"{out}: the {chosen.name} format holds only {others}, not {arch}. "
            f"Name the output NAME{usual.suffix}, with no --format."
        )
    return chosen


def of_file(arch: str, path: Path) -> Format:
    """The format that knows the file. If none does, the usual one's reader will say what is wrong with it."""
    candidates = holding(arch)
    return next((each for each in candidates if each.recognises(path)), candidates[0])


def architecture_of(path: Path) -> str:
    """The architecture that a file holds. If that cannot be told, the error says why."""
    format = next((each for each in FORMATS if each.recognises(path)), FORMATS[0])
    if arch := format.architecture(path):
        return arch
    raise ConvertError(f"{path} is {format.describe(format.open(path))}.")
