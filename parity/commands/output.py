"""The report flags that commands share, and writing what they ask for."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path

from convert.system.atomic import atomic_output
from parity.errors import ParityError
from parity.progress import log
from parity.reports import html, json, junit, markdown, text
from parity.verdict.result import Judgement

FORMATS = {"json": json.render, "junit": junit.render, "markdown": markdown.render, "html": html.render}
_NAMES = {"json": "JSON", "junit": "JUnit XML", "markdown": "Markdown", "html": "one HTML page"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    for name in FORMATS:
        parser.add_argument(
            f"--{name}", type=Path, metavar="F", help=f"also write the report as {_NAMES[name]}"
        )


def check_writable(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None]) -> None:
    """Refuse before the work starts, not after it."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if os.path.realpath(path) in taken:
            raise ParityError(
                f"{path} is an input, or another output, and would be overwritten.\nChoose another name."
            )
        taken.add(os.path.realpath(path))
        if path.is_dir() or not path.parent.is_dir():
            problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise ParityError(f"cannot write {path}: {problem}.\nName a file in a folder that exists.")


def check(arguments: argparse.Namespace, inputs: Iterable[Path | str | None]) -> None:
    check_writable((getattr(arguments, name) for name in FORMATS), inputs)


def save(path: Path, content: str | bytes) -> None:
    with atomic_output(path) as temporary:
        temporary.write_bytes(
            content.encode(errors="backslashreplace") if isinstance(content, str) else content
        )


def summarise(content: str) -> None:
    """Append to a GitHub job's summary page. Failing to do so changes no verdict."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(path).open("ab") as file:
                file.write(f"\n{content}".encode(errors="backslashreplace"))
        except OSError as error:
            log(f"warning: cannot append to GITHUB_STEP_SUMMARY ({path}): {error.strerror}")


def publish(report: Judgement, arguments: argparse.Namespace) -> int:
    """Write the reports, and return the exit status."""
    for name, render in FORMATS.items():
        if path := getattr(arguments, name):
            save(path, render(report))
    summarise(markdown.render(report))
    print(text.render(report), end="")
    return 0 if report.passed else 1
