"""The transcripts' report as one HTML file, with no script."""

from collections.abc import Iterator
from importlib import resources

from parity.reports.markup import tag
from parity.studies.transcripts import report
from parity.studies.transcripts.rates import Alignment
from parity.studies.transcripts.result import Against, Outcome, Transcript, TranscriptSet

_WORST = 50
_STYLE = """
del { color: var(--fail); background: var(--tint); }
ins { color: var(--data); background: var(--band); }
.rates :is(th, td):nth-child(-n + 3) { text-align: left; }
.warning { margin: 4px 0; color: var(--fail); }
.inconclusive { --tone: var(--muted); }
"""


def _marked(words: Alignment) -> Iterator[str]:
    for same, change in report.runs(words):
        yield f" {report.joined(same)} "
        for name, run in (("del", change.expected), ("ins", change.actual)) if change else ():
            yield from [tag(name, report.joined(run)), " "] if run else []


def _clip(each: Transcript, against: Against) -> str:
    texts = {"this file": each.text, "upstream": each.clip.upstream, "true text": each.clip.reference}
    written = (
        tag("div", tag("dt", name), tag("dd", text.raw, dir="auto")) for name, text in texts.items() if text
    )
    return tag(
        "div",
        tag("h3", f"{each.clip.name}: {report.count(each, against)}"),
        *(tag("p", trouble, class_="warning") for trouble in each.troubles),
        tag("p", *_marked(each.scores[against].words), dir="auto"),
        tag("details", tag("summary", "as written", class_="muted"), tag("dl", *written, class_="facts")),
    )


def _worst(file: TranscriptSet, against: Against) -> Iterator[str]:
    if worst := file.worst(against):
        other = "upstream" if against == "upstream" else "the true text"
        shown = f"; the worst {_WORST} are shown" if len(worst) > _WORST else ""
        yield tag(
            "details",
            tag(
                "summary",
                tag("h2", f"{file.name} against {other}"),
                tag(
                    "span", f"{len(worst)} of {len(file.scores(against))} clips differ{shown}", class_="muted"
                ),
                tag("del", other),
                tag("ins", "this file"),
            ),
            *(_clip(each, against) for each in worst[:_WORST]),
            class_="case",
            open=against == "upstream",
        )


def render(outcome: Outcome) -> str:
    style = (resources.files("parity.reports") / "assets" / "report.css").read_text(encoding="utf-8")
    header, *rows = report.cells(outcome)
    table = tag(
        "table",
        tag("tr", *(tag("th", cell) for cell in header)),
        *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows),
        class_="rates",
    )
    summary = tag(
        "header",
        tag("h1", "Transcripts"),
        *(tag("p", tag("strong", line)) for line in report.ending(outcome)),
        tag("div", table, class_="scroll"),
        tag("p", report.LEGEND, class_="note"),
        *(tag("p", report.compared(each)) for each in outcome.comparisons),
        *(tag("p", each, class_="warning") for each in report.troubles(outcome)),
        tag(
            "dl", *(tag("div", tag("dt", k), tag("dd", v)) for k, v in outcome.facts.items()), class_="facts"
        ),
        *(tag("p", note, class_="note") for note in report.notes(outcome)),
        class_=outcome.verdict if report.ending(outcome) else "inconclusive",
    )
    sides: tuple[Against, ...] = ("upstream", "reference")
    worst = (part for against in sides for file in outcome.files for part in _worst(file, against))
    body = tag("main", summary, *worst)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Transcripts</title>
<style>{style}{_STYLE}</style>
{body}
</html>
"""
