"""The file formats. Each is one class, and one line here."""

from pathlib import Path

from convert.errors import ConvertError
from convert.formats.base import Format
from convert.formats.crispasr import CrispAsr
from convert.formats.gguf_formats import LlamaCpp, TranscribeCpp
from convert.formats.llama_pair import LlamaCppPair
from convert.formats.onnx_format import Onnx
from convert.formats.whisper_cpp import WhisperCpp
from convert.models import REGISTRY

FORMATS: list[Format] = [TranscribeCpp(), LlamaCpp(), LlamaCppPair(), WhisperCpp(), CrispAsr(), Onnx()]


def names() -> list[str]:
    """A runtime's layouts for different architectures share its name."""
    return list(dict.fromkeys(each.name for each in FORMATS))


def named(name: str, arch: str | None = None) -> Format:
    """The format of that name; of several, the one that holds `arch`."""
    found = [each for each in FORMATS if each.name == name]
    if not found:
        raise ConvertError(f"there is no format {name!r}. Choose one of {', '.join(names())}.")
    return next((each for each in found if arch and each.holds(arch)), found[0])


def holding(arch: str) -> list[Format]:
    """The formats that an architecture can be written in, its usual one first."""
    return sorted(
        (each for each in FORMATS if each.holds(arch)), key=lambda each: each.name != REGISTRY[arch].format
    )


def for_output(arch: str, out: Path, name: str | None) -> Format:
    """The format of that name, or else the one that the suffix asks for, or else the usual one."""
    by_suffix = [each for each in FORMATS if each.chosen_by_suffix and each.suffix == out.suffix.lower()]
    name = name or (by_suffix or holding(arch))[0].name
    if (chosen := named(name, arch)).holds(arch):
        return chosen
    others = ", ".join(other for other in REGISTRY if name in (each.name for each in holding(other)))
    raise ConvertError(
        f"{out}: the {name} format holds only {others}, not {arch}. "
        f"Name the output NAME{holding(arch)[0].suffix}, with no --format."
    )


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
