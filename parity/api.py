"""The Python API. It never exits, prints a result or changes the working directory."""

from __future__ import annotations

import contextlib
import html
import json
import os
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from parity.errors import ParityError
from parity.shadowing import require_ours

if TYPE_CHECKING:
    from dumps import Dump
    from parity.backends.report import KernelReport
    from parity.reports.files import ReportFiles
    from parity.verdict.result import Case, Judgement

    Tensors = str | os.PathLike[str] | Mapping[str, Any] | Dump

_ONE_AT_A_TIME = threading.RLock()  # a pass of the reference changes torch's settings for the whole process


class Report:
    """What a command would have printed. It is true when parity holds, so `assert report` is a check."""

    def __init__(self, judgement: Judgement) -> None:
        self._judgement = judgement

    @property
    def passed(self) -> bool:
        return self._judgement.passed

    @property
    def first_bad(self) -> str | None:
        """The first tap that failed. A failure that belongs to no tap, such as a wrong weight, has none."""
        return self._case.first_bad.name if self._case and self._case.first_bad else None

    @property
    def cause(self) -> str | None:
        """Why that tap failed, if replay confirmed it."""
        return self._case.cause if self._case else None

    @property
    def _case(self) -> Case | None:
        return next((case for case in self._judgement.cases if case.first_bad), None)

    def to_dict(self) -> dict[str, Any]:
        """The JSON report."""
        from parity.reports.json import render

        return dict(json.loads(render(self._judgement)))

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        from parity.reports import text

        return text.render(self._judgement).removesuffix("\n")

    def __repr__(self) -> str:
        from parity.reports.format import printable
        from parity.reports.summary import last_line

        return f"<Report {printable(last_line(self._judgement))}>"

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles and the notebook's stay apart."""
        from parity.reports.html import render

        page = html.escape(render(self._judgement))
        return f'<iframe sandbox="allow-scripts" style="width:100%;height:40em;border:0" srcdoc="{page}"></iframe>'


def run(**flags: Any) -> Report:
    """`parity run`, with its flags as keywords.

    `dump` may be a mapping of NumPy arrays or torch tensors, and `audio` arrays of 16 kHz mono samples.
    """
    with _guarded(flags) as files:
        from parity.runs.run import run
        from parity.settings.job import Job

        job = Job.of(flags, spell=str)
        files.check(job.input_files())
        with _ONE_AT_A_TIME:
            return _concluded(files.write(run(job, None, files.draws)))


def compare(expected: Tensors, actual: Tensors, limit: float | None = None, **flags: Any) -> Report:
    """`parity compare`, on paths or on mappings of arrays."""
    with _guarded(flags) as files:
        from parity.runs.compare import compare

        files.check(side for side in (expected, actual) if isinstance(side, str | os.PathLike))
        return _concluded(files.write(compare(expected, actual, {"limit": limit, **flags}, str)))


def judge(module: Any, inputs: Any, actual: Tensors, precision: str = "f32", **flags: Any) -> Report:
    """Judge what an engine made of `inputs` against any `torch.nn.Module`, which is left as it was found.

    `inputs` is a tensor, a tuple of arguments or a mapping of keywords. The names in `actual` are module paths,
    `output` or the model's own keys for its results; tensors under other names are matched by value.
    """
    with _guarded(flags) as files, _ONE_AT_A_TIME:
        from parity.runs.run import run
        from parity.settings.job import in_memory

        files.check([actual] if isinstance(actual, str | os.PathLike) else [])
        job, reference = in_memory(module, inputs, actual, {"precision": precision, **flags})
        return _concluded(files.write(run(job, reference, files.draws)))


def gate(file: str | os.PathLike[str] = "parity.toml", **flags: Any) -> Report:
    """`parity gate`. `case` is a name, or a list of them."""
    with _guarded(flags) as files:
        from parity.gates import check, config

        selection = config.select(file, flags, str)
        files.check(selection.input_files())
        return _concluded(files.write(check.gate(selection)))


def kernels(**flags: Any) -> KernelReport:
    """`parity kernels`, with its flags as keywords. `to_dict` gives what `--json` writes."""
    with _guarded({}):
        from parity.backends.subjects import check

        report = check(flags, str)
    if report.found.verdict == "inconclusive":
        error = ParityError(report.last_line)
        error.report = report
        raise error
    return report


def _concluded(judgement: Judgement) -> Report:
    report = Report(judgement)
    if judgement.verdict == "inconclusive":
        error = ParityError(str(report).splitlines()[-1])
        error.report = report
        raise error
    return report


@contextlib.contextmanager
def _guarded(flags: dict[str, Any]) -> Iterator[ReportFiles]:
    """It takes the reports' files out of `flags`."""
    require_ours("convert", "dumps")
    from parity.refusals import as_parity_error
    from parity.reports.files import REPORT_FLAGS, ReportFiles

    with as_parity_error():
        yield ReportFiles.begin({name: flags.pop(name, None) for name in REPORT_FLAGS}, str)
