"""The transcripts' report as one HTML file, with no script."""

import base64
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import resources
from itertools import chain, zip_longest

import soundfile

from dumps.format import Array
from dumps.front_end import SAMPLE_RATE
from parity.reports.markup import tag
from parity.transcripts import report
from parity.transcripts.chart import chart
from parity.transcripts.decision import decide
from parity.transcripts.rates import Alignment
from parity.transcripts.result import Against, Outcome, Transcript, TranscriptSet

_WORST = 50
_PLAYED, _LONGEST_PLAYED = 10, 120 * SAMPLE_RATE
_STYLE = """
del { color: var(--fail); background: var(--tint); }
ins { color: var(--data); background: var(--band); }
.rates :is(th, td):nth-child(-n + 3) { text-align: left; }
.warning { margin: 4px 0; color: var(--fail); }
.inconclusive { --tone: var(--muted); }
.decision { margin: 6px 0; font-size: 17px; }
.rates th { white-space: normal; }
.rates td:first-child { white-space: normal; overflow-wrap: anywhere; }
header figure, header .scroll { margin-top: 16px; }
svg .ship { fill: var(--pass); }
svg .broken { fill: var(--fail); }
audio { display: block; width: min(420px, 100%); height: 34px; }
"""


def _marked(words: Alignment) -> Iterator[str]:
    for same, change in report.runs(words):
        yield f" {report.joined(same)} "
        for name, run in (("del", change.expected), ("ins", change.actual)) if change else ():
            yield from [tag(name, report.joined(run)), " "] if run else []


def _players(outcome: Outcome, samples_of: Callable[[str], Array]) -> dict[str, str]:
    """For the worst clips of each file, in turns."""
    ranked = (file.worst(against) for against in report.SIDES for file in outcome.files)
    names = dict.fromkeys(each.clip.name for each in chain(*zip_longest(*ranked)) if each)
    players: dict[str, str] = {}
    for name in list(names)[:_PLAYED]:
        data = io.BytesIO()
        soundfile.write(data, samples_of(name)[:_LONGEST_PLAYED].clip(-1, 1), SAMPLE_RATE, format="MP3")
        source = f"data:audio/mpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
        players[name] = tag("audio", controls=True, preload="metadata", src=source)
    return players


def _table(cells: Sequence[Sequence[str]]) -> str:
    rows = (tag("tr", *(tag("td" if n else "th", cell) for cell in row)) for n, row in enumerate(cells))
    return tag("div", tag("table", *rows, class_="rates"), class_="scroll") if cells else ""


def _clip(each: Transcript, against: Against, player: str) -> str:
    texts = {"this file": each.text, "upstream": each.clip.upstream, "true text": each.clip.reference}
    written = (
        tag("div", tag("dt", name), tag("dd", text.raw, dir="auto")) for name, text in texts.items() if text
    )
    return tag(
        "div",
        tag("h3", f"{each.clip.name}: {report.count(each, against)}"),
        *(tag("p", trouble, class_="warning") for trouble in each.troubles),
        player,
        tag("p", *_marked(each.scores[against].words), dir="auto"),
        tag("details", tag("summary", "as written", class_="muted"), tag("dl", *written, class_="facts")),
    )


def _worst(file: TranscriptSet, against: Against, players: Mapping[str, str]) -> Iterator[str]:
    if worst := file.worst(against):
        other = report.SIDES[against]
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
            *(_clip(each, against, players.get(each.clip.name, "")) for each in worst[:_WORST]),
            class_="case",
            open=against == "upstream",
        )


def render(outcome: Outcome, samples_of: Callable[[str], Array]) -> str:
    style = (resources.files("parity.reports") / "assets" / "report.css").read_text(encoding="utf-8")
    decision, players = decide(outcome), _players(outcome, samples_of)
    summary = tag(
        "header",
        tag("h1", "Transcripts"),
        *(tag("p", tag("strong", line), class_="decision") for line in decision.lines()),
        *(tag("p", line) for line in report.ending(outcome)),
        chart(decision) if decision.losses else "",
        _table(report.cells(outcome)),
        tag("p", report.LEGEND, class_="note"),
        _table(report.language_cells(outcome)),
        *(tag("p", line) for line in report.origins(outcome)),
        *(tag("p", report.compared(each)) for each in outcome.comparisons),
        *(tag("p", each, class_="warning") for each in report.troubles(outcome)),
        tag(
            "dl", *(tag("div", tag("dt", k), tag("dd", v)) for k, v in outcome.facts.items()), class_="facts"
        ),
        *(tag("p", note, class_="note") for note in report.notes(outcome)),
        tag("p", f"This page holds the audio of {len(players)} of your clips.", class_="note")
        if players
        else "",
        class_=outcome.verdict if report.ending(outcome) else "inconclusive",
    )
    worst = (
        part for against in report.SIDES for file in outcome.files for part in _worst(file, against, players)
    )
    body = tag("main", summary, *worst)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; media-src data:">
<title>Transcripts</title>
<style>{style}{_STYLE}</style>
{body}
</html>
"""
