"""The report for a CI job's summary page or a pull request."""

import re
from collections.abc import Iterable, Sequence

from parity.reports import summary
from parity.reports.findings import told
from parity.reports.format import printable
from parity.verdict.result import Case, Judgement

_MARKS = {"pass": "✅", "fail": "❌", "inconclusive": "⚠️"}
_MOST_CHARACTERS = 200_000  # GitHub drops a step's summary of over 1 MiB


def _code(text: str) -> str:
    """Users' text, in a span that nothing can close. Plain escapes would still let GitHub link a URL."""
    text = printable(text)
    ticks = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    pad = " " if "`" in text else ""
    return f"{ticks}{pad}{text or ' '}{pad}{ticks}"


def _block(lines: Iterable[str]) -> list[str]:
    text = "\n".join(map(printable, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [f"{fence}text", text, fence, ""]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = [header, ["---"] * len(header), *rows]
    return ["| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines] + [""]


def _folded(title: str, lines: list[str]) -> list[str]:
    return [f"<details><summary>{title}</summary>", "", *lines, "</details>", ""]


def render(report: Judgement) -> str:
    verdict, *provisos = summary.headline(report).split("; ", 1)  # which hold users' text
    lines = [f"## {_MARKS[report.verdict]} {verdict}", ""]
    lines += _block(lead) if (lead := provisos + summary.lead(report)) else []
    cases = summary.worst_first(report.cases)
    said = {name: value for name, value in summary.report_facts(report).items() if name not in report.facts}
    overview = _table(("case", "verdict", "first bad tap", "worst error/limit"), map(_line, cases[:500]))
    overview += [
        line for name, value in said.items() for line in (f"{name.capitalize()}: {_code(value)}", "")
    ]
    lines += [line for note in report.notes for line in (f"Note: {_code(note)}", "")]
    sections = [_section(case, report.detailed) for case in cases if not (case.passed and case.minor)]
    sections.insert(0 if report.passed else 1, overview)  # the worst case's findings come first
    room = _MOST_CHARACTERS
    for section in sections:
        if (room := room - sum(map(len, section))) < 0:
            lines += ["The other cases do not fit here; the JSON and HTML reports hold them.", ""]
            break
        lines += section
    facts = [f"{name}: {value}" for name, value in (report.facts | report.provenance).items()]
    lines += _folded("What was run", _block([report.command, "", *facts[:500]]))
    return "\n".join(lines) + "\n"


def _line(case: Case) -> list[str]:
    first_bad = _code(case.first_bad.name) if case.first_bad else ""
    verdict = "pass" if case.passed else f"**{summary.word(case)}**"
    return [_code(case.name), verdict, first_bad, summary.worst_share(case)]


def _section(case: Case, detailed: bool) -> list[str]:
    lines = [f"### {_code(case.name)}", ""]
    said = told(case) + summary.remarks(case, detailed)
    lines += _block(said) if said else []
    header, *rows = summary.taps(case, detailed)
    if rows:
        lines += _folded("Every tap", _table(header, ([_code(name), *rest] for name, *rest in rows)))
    return lines


def refusal(message: str) -> str:
    return "\n".join(["## ⚠️ Parity was not judged", "", *_block(message.splitlines())]) + "\n"
