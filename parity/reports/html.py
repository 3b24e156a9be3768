"""The report for people: one HTML file that needs nothing else.

Words and tables are written here, so that they can be read with no script; assets/report.js draws the rest.
"""

import base64
import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from typing import Any

from parity.reports import html_pictures, summary
from parity.reports.findings import extent, told
from parity.reports.format import at_most, printable
from parity.reports.markup import Markup, tag
from parity.verdict.result import Case, Departure, Judgement, Operation, Row

MOST_BYTES = 4_500_000
_CELLS = (1_500, 24_000)  # in one heat map: the fewest worth drawing, and the most
_BYTES_PER_CELL = 4  # three maps, in base64
_BYTES_PER_PICTURE = 1_600  # its profiles and worst elements
_MOST_FINDINGS, _MOST_LINES = 6, 16
_SIGNS = {"pass": "✓", "fail": "✕", "inconclusive": "?"}


def render(report: Judgement) -> str:
    style, script = (
        (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")
        for name in ("report.css", "report.js")
    )
    cases = summary.worst_first(report.cases)
    sections = (_case(case, index, report.detailed) for index, case in enumerate(cases))
    body = tag("main", _verdict(report, cases), *sections, _provenance(report))
    data = [{"rows": [_plotted(row) for row in _shown(case)]} for case in cases]
    used = sum(len(part.encode()) for part in (style, script, body, _json(data)))
    _add_pictures(cases, data, MOST_BYTES - used)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
{tag("title", summary.headline(report))}
<style>{style}</style></head>
<body>{body}
<script type="application/json" id="data">{_json(data)}</script>
<script>{script}</script></body></html>
"""


def _json(data: object) -> str:
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _mark(case: Case) -> Markup:
    return tag("span", f"{_SIGNS[case.verdict]} {summary.word(case)}", class_=f"mark {case.verdict}")


def _pairs(items: Mapping[str, str], kind: str = "facts") -> Markup:
    return tag("dl", *(tag("div", tag("dt", k), tag("dd", v)) for k, v in items.items()), class_=kind)


def _notes(notes: Iterable[str]) -> list[Markup]:
    return [tag("p", tag("b", "Note "), note, class_="note") for note in notes]


def _verdict(report: Judgement, cases: Sequence[Case]) -> Markup:
    failed = [case for case in cases if not case.passed]
    findings = [_finding(case, index, report) for index, case in enumerate(failed[:_MOST_FINDINGS])]
    more = [tag("p", f"and {len(failed) - _MOST_FINDINGS} more, below")] if failed[_MOST_FINDINGS:] else []
    return tag(
        "header",
        tag(
            "h1",
            tag("span", _SIGNS[report.verdict], class_="badge", aria_hidden="true"),
            summary.headline(report),
        ),
        *(tag("p", line) for line in (() if report.from_goldens else summary.lead(report))),
        *findings,
        *more,
        _pairs(summary.report_facts(report), "inline"),
        *_notes(report.notes),
        class_=report.verdict,
    )


def _finding(case: Case, index: int, report: Judgement) -> Markup:
    lines = told(case) + (summary.next_step(report, case) if report.from_goldens else [])
    name = [tag("a", case.name, href=f"#case-{index}")] if len(report.cases) > 1 else []
    return tag("div", *name, _list(at_most(_MOST_LINES, lines)), class_=f"finding {case.verdict}")


def _list(lines: Iterable[str]) -> Markup:
    return tag("ul", *(tag("li", line.strip(), class_=line.startswith(" ") and "within") for line in lines))


def _shown(case: Case) -> list[Row]:
    """A sweep's passing cases get one line each."""
    if case.minor and case.passed and not (case.tensors or case.profiles):
        return []
    return [row for row in case.rows if row.status != "skipped"]


def _case(case: Case, index: int, detailed: bool) -> Markup:
    rows = _shown(case)
    detail = summary.closeness(case) if case.passed else summary.one_line(case)
    parts = [tag("summary", _mark(case), tag("h2", case.name), tag("span", detail, class_="muted"))]
    if rows:
        header, *cells = summary.taps(case, detailed)
        head = tag("thead", tag("tr", *(tag("th", name) for name in (*header, "finding"))))
        table = tag("div", tag("table", head, tag("tbody", *map(_table_row, rows, cells))), class_="scroll")
        parts += [
            *map(_departure, case.departures[:_MOST_FINDINGS]),
            tag("div", class_="drawn"),
            tag("h3", "Every tap"),
            table,
        ]
    if case.problems:
        parts += [tag("h3", "Problems"), _list(at_most(50, map(str, case.problems)))]
    parts += [_pairs(summary.facts(case, detailed)), *_notes(summary.notes(case, detailed))]
    if case.command:
        parts.append(tag("pre", case.command))
    return tag("details", *parts, id=f"case-{index}", class_="case", open=index == 0)


def _departure(departure: Departure) -> Markup:
    """Both sides, from the last value on which they agree to where they meet again."""

    def box(each: Operation, blamed: Operation | None) -> Markup:
        kind = "blamed" if each == blamed else "differs" if each.differs else "agrees"
        name = tag("b", each.name), tag("span", " x ".join(map(str, each.shape)), class_="muted")
        return tag("li", *name, tag("small", ", ".join(filter(None, (each.place, each.within)))), class_=kind)

    def side(title: str, operations: Sequence[Operation], blamed: Operation | None) -> Markup:
        nothing = (
            [] if any(each.differs for each in operations) else [tag("li", "nothing more", class_="differs")]
        )
        return tag("div", tag("h4", title), tag("ol", *(box(each, blamed) for each in operations), *nothing))

    sides = (
        side("Yours", departure.yours, departure.blamed),
        side("Upstream", departure.upstream, departure.counterpart),
    )
    caption = tag("figcaption", tag("b", departure.title), f": {extent(departure)}. Green boxes agree.")
    return tag("figure", caption, tag("div", *sides, class_="sides"), class_="departure")


def _table_row(row: Row, measures: Sequence[str]) -> Markup:
    cells = [*measures, "; ".join(filter(None, (str(row.cause or ""), row.description)))]
    return tag("tr", *(tag("td", cell) for cell in cells), class_=row.status != "pass" and row.status)


def _provenance(report: Judgement) -> Markup:
    repeat = tag("h2", "Repeat this run"), tag("pre", report.command)
    return tag("footer", *repeat, tag("h2", "Versions and hashes"), _pairs(report.provenance))


def _plotted(row: Row) -> dict[str, Any]:
    def parts(name: str) -> list[float | None] | None:
        distance = getattr(row, name)
        return distance and [float(f"{x:.3g}") if math.isfinite(x) else None for x in distance.parts]

    measures = {name: parts(name) for name in ("error", "floor", "limit")}
    return {"name": printable(row.name), "status": summary.status(row), **measures}


def _add_pictures(cases: Sequence[Case], data: list[dict[str, Any]], room: int) -> None:
    """Share `room` bytes among the taps. Findings come first, and are drawn finest."""
    taps = [
        (case, row, plotted)
        for case, drawn in zip(cases, data, strict=True)
        for row, plotted in zip(_shown(case), drawn["rows"], strict=True)
        if row.name in case.tensors or row.name in case.profiles
    ]
    taps.sort(key=lambda tap: (tap[1] is not tap[0].first_bad, tap[1].status != "fail"))
    for done, (case, row, plotted) in enumerate(taps):
        fair = (room // (len(taps) - done) - _BYTES_PER_PICTURE) // _BYTES_PER_CELL
        cells = _CELLS[1] if row is case.first_bad else min(max(fair, _CELLS[0]), _CELLS[1])
        picture = html_pictures.picture(case, row.name, cells)
        if (room := room - len(_json({"picture": picture}))) < 0:
            return
        plotted["picture"] = picture
