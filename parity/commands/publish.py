"""How `run`, `compare` and `gate` end."""

import os
from pathlib import Path

from parity.progress import log
from parity.reports import markdown, summary, text
from parity.reports.files import ReportFiles
from parity.reports.format import printable
from parity.verdict.result import Judgement


def summarise(content: str) -> None:
    """Append to a GitHub job's summary page. Failing to do so changes no verdict."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(path).open("ab") as file:
                file.write(f"\n{content}".encode(errors="backslashreplace"))
        except OSError as error:
            log(f"warning: cannot append to GITHUB_STEP_SUMMARY ({path}): {error.strerror}")


def show_verdict(judgement: Judgement) -> None:
    """The report's first line, which does not wait for the causes."""
    print(printable(summary.headline(judgement)), flush=True)


def publish(judgement: Judgement, files: ReportFiles, shown: bool = False) -> int:
    """Write the reports, and return the exit status. `shown`: the verdict is already printed."""
    files.write(judgement)
    summarise(markdown.render(judgement))
    report = text.render(judgement)
    print(report.partition("\n")[2] if shown else report, end="")
    return {"pass": 0, "fail": 1, "inconclusive": 2}[judgement.verdict]
