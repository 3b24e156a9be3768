"""The files that a report is written to."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convert.system.atomic import atomic_output
from convert.system.files import AnyPath, refuse_overwrite
from parity import flags
from parity.errors import ParityError
from parity.flags import Flag, Spelling, as_flag, by_name
from parity.reports import html, json, junit, markdown
from parity.verdict.result import Judgement

RENDERERS = {"json": json.render, "junit": junit.render, "markdown": markdown.render, "html": html.render}
_NAMES = {"json": "JSON", "junit": "JUnit XML", "markdown": "Markdown", "html": "one HTML page"}
REPORT_FLAGS = by_name(
    Flag(name, f"also write the report as {_NAMES[name]}", Path, metavar="F") for name in RENDERERS
)
# How each kind starts.
_A_REPORT = re.compile(
    r'\{\s+"version": \d+,\s+"verdict": |<\?xml.*\n<testsuites .*name="ggml-parity"|## \S+ (PASS|FAIL|INCONCLUSIVE): '
    r"|<!doctype html>(.*\n)+<title>(PASS|FAIL|INCONCLUSIVE)"
)


@dataclass(frozen=True)
class ReportFiles:
    paths: Mapping[str, Path]

    @classmethod
    def begin(cls, given: Mapping[str, Any], spell: Spelling = as_flag) -> "ReportFiles":
        """The files that these settings ask for. An earlier report there goes, or it would outlast a refusal."""
        paths = flags.checked(REPORT_FLAGS, {name: given.get(name) for name in REPORT_FLAGS}, spell)
        for path in (path.resolve() for path in paths.values() if path.is_file()):
            with path.open("rb") as file:
                if _A_REPORT.match(file.read(1024).decode(errors="replace")):
                    path.unlink()
        return cls(paths)

    @property
    def draws(self) -> bool:
        return "html" in self.paths

    def check(self, inputs: Iterable[AnyPath]) -> None:
        check_writable(self.paths.values(), inputs)

    def write(self, judgement: Judgement) -> Judgement:
        for name, path in self.paths.items():
            save(path, RENDERERS[name](judgement))
        return judgement


def check_writable(outputs: Iterable[Path | None], inputs: Iterable[AnyPath]) -> None:
    """Refuse before the work starts, not after it."""
    paths = list(filter(None, outputs))
    refuse_overwrite(paths, inputs)
    for path in paths:
        if path.is_dir() or not path.parent.is_dir():
            problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise ParityError(f"cannot write {path}: {problem}.\nName a file in a folder that exists.")


def save(path: Path, content: str | bytes) -> None:
    with atomic_output(path) as temporary:
        temporary.write_bytes(
            content.encode(errors="backslashreplace") if isinstance(content, str) else content
        )
