"""The transcripts' report: its words and its table, as text and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from parity.reports import json
from parity.reports.format import heading, printable, table
from parity.studies.transcripts import rates
from parity.studies.transcripts.rates import Alignment, Difference, Rate
from parity.studies.transcripts.result import Against, Comparison, Outcome, Transcript, TranscriptSet

VERSION = 1
_WORST, _TROUBLES, _CHANGES = 3, 10, 8  # the most that a terminal shows
_CONTEXT, _RUN = 4, 24  # words


def spelled(rate: Rate | None) -> str:
    return f"{rate.value:.1%} ({100 * rate.low:.1f}-{100 * rate.high:.1f})" if rate else "-"


def cells(outcome: Outcome) -> list[list[str]]:
    """The table, with its header."""

    def row(each: TranscriptSet) -> list[str]:
        is_file = each is not outcome.upstream
        return [
            each.name,
            each.engine or "-",
            each.types or "-",
            f"{each.size / 1e6:.1f}" if each.size else "-",
            f"{each.speed:.1f}x" if each.speed else "-",
            *(spelled(rate if is_file else None) for rate in (each.wer(), each.cer())),
            *[spelled(each.wer("reference")), spelled(each.cer("reference"))] * outcome.has_references,
        ]

    header = ["file", "runtime", "type", "MB", "speed", "WER vs upstream", "CER vs upstream"]
    header += ["WER vs true text", "CER vs true text"] if outcome.has_references else []
    return [header, *map(row, [*[outcome.upstream] * outcome.has_references, *outcome.files])]


LEGEND = "in brackets: the 95% interval; speed: times real time"


def notes(outcome: Outcome) -> list[str]:
    return list(dict.fromkeys([*outcome.notes, *(note for file in outcome.files for note in file.notes)]))


def compared(each: Comparison) -> str:
    measure = "the true text" if each.against == "reference" else "upstream"
    points = f"{100 * abs(each.difference):.1f} ± {100 * each.margin:.1f} points of WER against {measure}"
    if each.clear:
        return (
            f"{each.second} is {'worse' if each.difference > 0 else 'better'} than {each.first}, by {points}"
        )
    return f"too little audio to tell {each.first} and {each.second} apart: they differ by {points}"


def troubles(outcome: Outcome) -> list[str]:
    return [
        f"{speaker.name}, {each.clip.name}: {trouble}"
        for speaker in (*outcome.files, outcome.upstream)
        for each in speaker.transcripts
        for trouble in each.troubles
    ]


def ending(outcome: Outcome) -> list[str]:
    lines = [f"FAIL: {each}" for each in outcome.failures] + [f"INCOMPLETE: {each}" for each in outcome.gaps]
    if lines or outcome.max_wer is None:
        return lines
    doubt = any((wer := file.wer()) and wer.high > outcome.max_wer for file in outcome.files)
    more = "; with so little audio, other clips may well be over it" if doubt else ""
    return [f"PASS: no word error rate against upstream is over {outcome.max_wer:.2%}{more}"]


def runs(words: Alignment) -> Iterator[tuple[list[str], Difference | None]]:
    """The words that agree, each time with the change that follows them."""
    at = 0
    for change in words.changes:
        yield list(words.expected[at : change.start]), change
        at = change.start + len(change.expected)
    yield list(words.expected[at:]), None


def joined(words: Sequence[str]) -> str:
    return (
        "".join(word if rates.is_unspaced(word) else f" {word} " for word in words).replace("  ", " ").strip()
    )


def _marked(words: Alignment) -> str:
    def short(run: tuple[str, ...]) -> str:
        return joined(run[:_RUN]) + (f" ... and {len(run) - _RUN} more" if run[_RUN:] else "")

    parts: list[str] = []
    for number, (same, change) in enumerate(runs(words)):
        change = change if number < _CHANGES else None
        head, tail = same[: _CONTEXT * bool(number)], same[-_CONTEXT:] if change else []
        parts += [joined(same)] if len(same) <= len(head) + len(tail) else [joined(head), "...", joined(tail)]
        if not change:
            break
        parts.append(
            f"[-{short(change.expected)}-]" * bool(change.expected)
            + f"{{+{short(change.actual)}+}}" * bool(change.actual)
        )
    return " ".join(filter(None, parts))


def count(each: Transcript, against: Against) -> str:
    words = each.scores[against].words
    return f"{words.errors} error{'s' * (words.errors != 1)} in {len(words.expected)} words"


def worst_clips(file: TranscriptSet) -> list[str]:
    lines = []
    for each in file.worst()[:_WORST]:
        lines += [
            f"  {each.clip.name}: {count(each, 'upstream')}",
            f"    {_marked(each.scores['upstream'].words)}",
        ]
    return lines and [f"the worst clips of {file.name}; [-upstream-]{{+this file+}}", *lines]


def as_text(outcome: Outcome) -> str:
    rows, trouble = cells(outcome), troubles(outcome)
    parts = [[*table(rows, "<<<".ljust(len(rows[0]), ">")), LEGEND], list(map(compared, outcome.comparisons))]
    parts += map(worst_clips, outcome.files)
    more = [f"and {len(trouble) - _TROUBLES} more, in --html and --json"] if trouble[_TROUBLES:] else []
    parts += [[f"warning: {each}" for each in trouble[:_TROUBLES]] + more, ending(outcome)]
    blocks = [heading(outcome.facts, notes(outcome)), *(list(map(printable, part)) for part in parts)]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def rates_of(speaker: TranscriptSet, against: Against, intervals: bool = True) -> dict[str, Any]:
    prefix, found = "reference_" if against == "reference" else "", dict[str, Any]()
    for name, rate in (("wer", speaker.wer(against)), ("cer", speaker.cer(against))):
        found[prefix + name] = rate and rate.value
        found |= {f"{prefix}{name}_interval": rate and [rate.low, rate.high]} if intervals else {}
    return found


def as_json(outcome: Outcome) -> str:
    def clip(each: Transcript) -> dict[str, Any]:
        alone, words = TranscriptSet("", transcripts=[each]), each.scores["upstream"].words
        return {
            "name": each.clip.name,
            "seconds": each.clip.seconds,
            "language": each.clip.language,
            "text": each.text.raw,
            "upstream_text": each.clip.upstream.raw,
            "reference_text": each.clip.reference and each.clip.reference.raw,
            "words": len(words.expected),
            "word_errors": words.errors,
            **rates_of(alone, "upstream", intervals=False),
            **rates_of(alone, "reference", intervals=False),
            "empty": each.empty,
            "loop": each.loop,
            "finished": each.text.finished,
            "crash": each.crash,
        }

    def file(each: TranscriptSet) -> dict[str, Any]:
        described = {"file": each.name, "engine": each.engine, "type": each.types, "bytes": each.size}
        timed = {"seconds": each.seconds, "speed": each.speed, "error": each.refusal}
        measured = rates_of(each, "upstream") | rates_of(each, "reference")
        return described | timed | measured | {"clips": list(map(clip, each.transcripts))}

    document = {
        "version": VERSION,
        "verdict": outcome.verdict,
        "max_wer": outcome.max_wer,
        "facts": outcome.facts,
        "notes": notes(outcome),
        "warnings": troubles(outcome),
        "unreadable": [{"name": name, "error": why} for name, why in outcome.unreadable.items()],
        "upstream": rates_of(outcome.upstream, "reference"),
        "files": list(map(file, outcome.files)),
        "comparisons": [asdict(each) | {"clear": each.clear} for each in outcome.comparisons],
    }
    return json.as_json(document)
