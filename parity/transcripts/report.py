"""The transcripts' report: its words and its table, as text and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from parity.reports import json
from parity.reports.format import heading, printable, table
from parity.transcripts import rates
from parity.transcripts.decision import decide
from parity.transcripts.rates import Alignment, Difference, Rate
from parity.transcripts.result import Against, Comparison, Outcome, Transcript, TranscriptSet

VERSION = 1
_WORST, _TROUBLES, _CHANGES = 3, 10, 8  # the most that a terminal shows
_CONTEXT, _RUN = 4, 24  # words
SIDES: dict[Against, str] = {"upstream": "upstream", "reference": "the true text"}


def spelled(rate: Rate | None) -> str:
    return f"{rate.value:.1%} ({100 * rate.low:.1f}-{100 * rate.high:.1f})" if rate else "-"


def _rates(each: TranscriptSet, outcome: Outcome) -> list[str]:
    own = [each.wer(), each.cer(), each.raw_cer()] if each.name != outcome.upstream.name else [None] * 3
    true = [each.wer("reference"), each.cer("reference")] if outcome.has_references else []
    return list(map(spelled, own + true))


def _headings(outcome: Outcome) -> list[str]:
    true = ["WER vs true text", "CER vs true text"] if outcome.has_references else []
    return ["WER vs upstream", "CER vs upstream", "CER as written", *true]


def _speakers(outcome: Outcome) -> list[TranscriptSet]:
    return [outcome.upstream, *outcome.files] if outcome.has_references else outcome.files


def cells(outcome: Outcome) -> list[list[str]]:
    """The table, with its header."""

    def row(each: TranscriptSet) -> list[str]:
        size, speed = (
            f"{each.size / 1e6:.1f}" if each.size else "-",
            f"{each.speed:.1f}x" if each.speed else "-",
        )
        return [each.name, each.engine or "-", each.types or "-", size, speed, *_rates(each, outcome)]

    return [["file", "runtime", "type", "MB", "speed", *_headings(outcome)], *map(row, _speakers(outcome))]


def language_cells(outcome: Outcome) -> list[list[str]]:
    """The same by language, if there are several."""
    rows = [
        [language, each.name, str(len(part.transcripts)), *_rates(part, outcome)]
        for each in _speakers(outcome)
        for language, part in each.by_language().items()
    ]
    if len(outcome.upstream.by_language()) < 2:
        return []
    return [["language", "file", "clips", *_headings(outcome)], *sorted(rows, key=lambda row: row[0])]


LEGEND = "in brackets: the 95% interval; as written: against upstream, with case and punctuation; speed: times real time"


def notes(outcome: Outcome) -> list[str]:
    return list(dict.fromkeys([*outcome.notes, *(note for file in outcome.files for note in file.notes)]))


def long_audio(file: TranscriptSet) -> dict[str, int] | None:
    """Whose errors those in long clips are."""
    pairs = [(each.scores["upstream"].words.errors, each.in_pieces) for each in file.transcripts]
    tried = [(whole, min(whole, cut)) for whole, cut in pairs if cut is not None]
    errors, its_own = sum(whole for whole, _ in tried), sum(cut for _, cut in tried)
    return (
        {"clips": len(tried), "of_the_file": its_own, "of_the_runtime": errors - its_own} if tried else None
    )


def origins(outcome: Outcome) -> list[str]:
    """Where the errors come from, as far as that is known."""
    found = []
    for file in _speakers(outcome):
        if split := long_audio(file):
            own, other = split["of_the_file"], split["of_the_runtime"]
            found.append(
                f"{file.name}: of {own + other} errors in long clips, {own} come from the file, as they stay when "
                f"both sides get the same pieces; {other} come from {file.engine}'s way with long audio"
            )
        for against, name in SIDES.items():
            scored = [each for each in file.transcripts if against in each.scores]
            if script := sum(each.only_in_script(against) for each in scored):
                errors = sum(each.scores[against].words.errors for each in scored)
                share = f"{'all' if script == errors else f'{script} of'} its {errors} errors"
                found.append(
                    f"{file.name}: {share} against {name} are only traditional against simplified Chinese"
                )
    return found


def compared(each: Comparison) -> str:
    points = f"{100 * abs(each.difference):.1f} ± {100 * each.margin:.1f} points of WER against {SIDES[each.against]}"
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
    if short := sum(bool(each.reached) for file in outcome.files for each in file.transcripts):
        more += f"; {short} of the texts end where the runtime ran out of tokens"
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
            f"  {each.clip.name}: {count(each, 'upstream')}"
            + (f"; {each.breakdown}" if each.breakdown else ""),
            f"    {_marked(each.scores['upstream'].words)}",
        ]
    return lines and [f"the worst clips of {file.name}; [-upstream-]{{+this file+}}", *lines]


def as_text(outcome: Outcome) -> str:
    rows, trouble = cells(outcome), troubles(outcome)
    parts = [[*table(rows, "<<<".ljust(len(rows[0]), ">")), LEGEND]]
    if rows := language_cells(outcome):
        parts.append(table(rows, "<<".ljust(len(rows[0]), ">")))
    parts.append([*origins(outcome), *map(compared, outcome.comparisons)])
    parts += map(worst_clips, outcome.files)
    more = [f"and {len(trouble) - _TROUBLES} more, in --html and --json"] if trouble[_TROUBLES:] else []
    parts += [[f"warning: {each}" for each in trouble[:_TROUBLES]] + more, ending(outcome)]
    decision = list(map(printable, decide(outcome).lines()))
    blocks = [
        decision,
        heading(outcome.facts, notes(outcome)),
        *(list(map(printable, part)) for part in parts),
    ]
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
            "raw_cer": (raw := alone.raw_cer()) and raw.value,
            "detected_language": each.text.language,
            "word_errors_in_pieces": each.in_pieces,
            "breakdown": each.breakdown,
            "empty": each.empty,
            "loop": each.loop,
            "finished": each.text.finished,
            "crash": each.crash,
        }

    def file(each: TranscriptSet) -> dict[str, Any]:
        described = {"file": each.name, "engine": each.engine, "type": each.types, "bytes": each.size}
        timed = {"seconds": each.seconds, "speed": each.speed, "error": each.refusal}
        languages = {language: measured(part) for language, part in each.by_language().items()}
        details = {
            "languages": languages,
            "long_audio": long_audio(each),
            "clips": list(map(clip, each.transcripts)),
        }
        return described | timed | measured(each) | details

    def measured(each: TranscriptSet) -> dict[str, Any]:
        raw = each.raw_cer()
        return rates_of(each, "upstream") | rates_of(each, "reference") | {"raw_cer": raw and raw.value}

    decision = decide(outcome)
    document = {
        "version": VERSION,
        "verdict": outcome.verdict,
        "max_wer": outcome.max_wer,
        "decision": {
            "ship": decision.ship and decision.ship.file.name,
            "within": decision.ship and decision.ship.high,
            "margin": decision.margin,
            "open": decision.open and decision.open.file.name,
            "more_minutes": decision.more_minutes,
            "text": " ".join(decision.lines()),
        },
        "facts": outcome.facts,
        "notes": notes(outcome) + origins(outcome),
        "warnings": troubles(outcome),
        "unreadable": [{"name": name, "error": why} for name, why in outcome.unreadable.items()],
        "upstream": rates_of(outcome.upstream, "reference"),
        "files": list(map(file, outcome.files)),
        "comparisons": [asdict(each) | {"clear": each.clear} for each in outcome.comparisons],
    }
    return json.as_json(document)
