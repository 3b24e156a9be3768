"""What to call a node, and where the port built it. Lines come from binutils, if the program has debug information."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from parity.graph import operations
from parity.graph.tensor import Frame
from parity.graph.values import Node, Value, View

_MOST_CALLERS = 2
_AT_A_FIXED_ADDRESS = 2  # an ELF file's type


def with_settings(name: str, settings: Mapping[str, Any]) -> str:
    listed = ", ".join(
        f"{key}={value:.7g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in settings.items()
    )
    return re.sub(r"(?<=\de-)0", "", f"{name}({listed})") if listed else name


def name_of(value: Value) -> str:
    tensor = value.tensor
    if isinstance(value, Node) and (value.parts or value.is_opaque):
        return f"{tensor.op} {tensor.name}".strip()
    knows = isinstance(value, Node) and operations.knows(tensor)
    return with_settings(tensor.op or "an input", operations.parameters(tensor) if knows else {})


def place_of(value: Value) -> tuple[str, str]:
    """Where it was built, and the calls that led there."""
    found = [each for frame in value.tensor.frames for each in _located(frame)]
    while isinstance(value, View):
        value = value.reads[0]
    number = f"graph {value.graph}, node {value.index}" if isinstance(value, Node) else f"graph {value.graph}"
    if found and found[0][0]:
        callers = [line for line, _ in found[1:] if line][:_MOST_CALLERS]
        return found[0][0], ", from ".join([f"in {found[0][1]}", *callers])
    functions = list(dict.fromkeys(function for _, function in found if function))[:_MOST_CALLERS]
    return number, ", from ".join([f"in {functions[0]}", *functions[1:]]) if functions else ""


@cache
def _located(frame: Frame) -> list[tuple[str, str]]:
    """Its line and function, and those of the functions that it was inlined into. Either may be unknown."""
    try:
        with Path(frame.library).open("rb") as file:
            fixed = file.read(17)[16] == _AT_A_FIXED_ADDRESS
    except (OSError, IndexError):
        return []
    address = frame.address - 1 - (0 if fixed else frame.base)
    said = _printed(
        "addr2line", "--functions", "--demangle", "--inlines", "--exe", frame.library, hex(address)
    )
    lines = [
        (re.match(r"(.*):([1-9]\d*)", line), function)
        for function, line in zip(said[::2], said[1::2], strict=False)
    ]
    found = [(f"{Path(line[1]).name}:{line[2]}", _short(function)) for line, function in lines if line]
    # With no debug information addr2line gives the nearest name, which may be another function's.
    return found or [
        ("", _short(frame.symbol and [*_printed("c++filt", "--", frame.symbol), frame.symbol][0]))
    ]


def _printed(*words: str) -> list[str]:
    if not shutil.which(words[0]):
        return []
    return subprocess.run(
        words, capture_output=True, text=True, errors="replace", check=False
    ).stdout.splitlines()


def _short(function: str) -> str:
    """With no arguments, template arguments or result type."""
    while (shorter := re.sub(r"<[^<>]*>", "", function.replace("(anonymous namespace)::", ""))) != function:
        function = shorter
    return function.partition("(")[0].rpartition(" ")[2]
