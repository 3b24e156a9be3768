"""Collects the cases of parity.toml as tests, and gives the `parity` fixture.

pytest loads this module in every project, so it imports next to nothing. The work is done by `parity` in a
child process, where a project's own `convert.py` or `dumps/` cannot stand in for ours.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from parity.errors import ParityError
from parity.processes import Process

StrPath = str | os.PathLike[str]


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif value is not None:
            yield from (
                f"--{flag}={each}" for each in (value if isinstance(value, list | tuple) else [value])
            )


def _judge(command: str, options: Mapping[str, Any], *paths: StrPath) -> dict[str, Any]:
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        report = Path(options.get("json") or Path(folder, "report.json"))
        words = [command, *_flags({**options, "json": report}), *(["--"] if paths else []), *map(str, paths)]
        with Process([sys.executable, "-P", "-m", "parity", *words], piped=True) as process:
            out = process.pipes[1].read().decode(errors="replace")
            status, log = process.wait(), process.output().decode(errors="replace")
        if status == 1 and out:
            raise AssertionError(f"parity does not hold\n{out}")
        if status:
            raise ParityError(f"nothing could be judged\n{out}{log}")
        print(out, end="")
        return dict(json.loads(report.read_text(encoding="utf-8")))


class Parity:
    """Each method takes its command's flags as keywords, asserts that parity holds, and returns the JSON report."""

    def run(self, **flags: Any) -> dict[str, Any]:
        __tracebackhide__ = True
        return _judge("run", flags)

    def compare(self, expected: StrPath, actual: StrPath, **flags: Any) -> dict[str, Any]:
        __tracebackhide__ = True
        return _judge("compare", flags, expected, actual)

    def gate(self, file: StrPath = "parity.toml", **flags: Any) -> dict[str, Any]:
        __tracebackhide__ = True
        return _judge("gate", flags, file)


@pytest.fixture(scope="session")
def parity() -> Parity:
    """Assert parity in a test: `parity.run(arch="whisper", file=path)`, `.compare(a, b)` or `.gate(file)`."""
    return Parity()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "parity: a case of a parity.toml")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> "_Cases | None":
    return _Cases.from_parent(parent, path=file_path) if file_path.name == "parity.toml" else None


class _Cases(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        from parity.gates.document import read_tables

        try:
            names = read_tables(self.path)
        except ParityError as error:
            raise self.CollectError(str(error)) from None
        for name in names:
            item = _Case.from_parent(self, name=name)
            item.add_marker("parity")
            yield item


class _Case(pytest.Item):
    def runtest(self) -> None:
        try:
            Parity().gate(self.path, case=self.name)
        except (AssertionError, ParityError) as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"parity case {self.name}"
