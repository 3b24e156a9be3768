"""`max_wer`: a golden keeps upstream's texts, and the gate holds the file's own transcripts to them."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from dumps.decoders.speech import DecodedText, DecodeOptions
from parity import flags
from parity.cache import Cache
from parity.gates import staleness
from parity.gates.golden import Golden
from parity.gates.prepared import PreparedCase
from parity.gates.staleness import Pair
from parity.settings.run_flags import run_flags
from parity.transcripts import references, report
from parity.transcripts.flags import MAX_WER, NORMALIZER, PIECES, REFERENCES, WITH_MAX_WER, asked_in
from parity.transcripts.result import Outcome
from parity.transcripts.study import TranscriptStudy, runtime_for
from parity.transcripts.upstream import Piece, UpstreamTexts
from parity.verdict.account import CLAIMS
from parity.verdict.result import Case, Problem, unjudged

NAME = "transcripts"
_OF_THE_RUNTIME = ("threads", "flash", "timeout")
_OF_THE_COMMAND = ("arch", "model", "base", "audio", "attention", "language", "itn", *_OF_THE_RUNTIME)


def _asked(prepared: PreparedCase) -> DecodeOptions:
    assert prepared.entry.wer
    return asked_in({**prepared.reference.options, **prepared.entry.wer.asked})


def frozen(prepared: PreparedCase, golden: Golden, store: Cache) -> Golden:
    """With the texts that the case needs, and no others."""
    if not (wer := prepared.entry.wer):
        return replace(golden, texts={}, asked={}, whole=False)
    upstream = UpstreamTexts(prepared.reference, _asked(prepared), store)
    kept = golden.texts if (golden.asked, golden.whole) == (wer.asked, not wer.pieces) else {}
    pairs, _ = staleness.paired(prepared, golden, prepared.entry.job.clips(prepared.reference))
    texts = {
        each.digest: kept.get(each.digest)
        or list(map(asdict, upstream.pieces(clip) if wer.pieces else [upstream.whole(clip)]))
        for clip, each in pairs
    }
    return replace(golden, texts=texts, asked=wer.asked, whole=not wer.pieces)


def is_rate(case: Case) -> bool:
    return any(each.name == MAX_WER.name for each in case.problems)


def _piece(stored: dict[str, Any]) -> Piece:
    return Piece(stored["length"], DecodeOptions(**stored["asked"]), DecodedText(**stored["said"]))


def checked(prepared: PreparedCase, golden: Golden, pairs: Sequence[Pair]) -> list[Case]:
    """The rate is a case of its own, and changes no tap's verdict."""
    job, file, wer = prepared.entry.job, prepared.file, prepared.entry.wer
    if wer is None or file is None:
        return []
    if any(each.digest not in golden.texts for _, each in pairs):
        return [unjudged(NAME, staleness.stale("max_wer has been added"))]
    if golden.asked != wer.asked:
        return [unjudged(NAME, staleness.stale("the language or the prompt has changed"))]
    if golden.whole and wer.pieces:
        return [unjudged(NAME, staleness.stale("pieces has been added"))]
    study, clips = (
        TranscriptStudy(prepared.reference, _asked(prepared), wer.normalizer),
        [clip for clip, _ in pairs],
    )
    true = references.of_whole_clips(job.folder / wer.references, clips) if wer.references else {}
    for clip, each in pairs:
        study.add(clip, list(map(_piece, golden.texts[each.digest])), true.get(clip.name))
    found = study.run(file, runtime_for(file)(**{name: job[name] for name in _OF_THE_RUNTIME}))
    outcome = Outcome({}, [], study.upstream, [found], {}, wer.most)
    case = Case(NAME, problems=[Problem(MAX_WER.name, each) for each in outcome.failures], minor=True)
    for claim in CLAIMS:
        case.account.enter(claim, "its texts were compared", unless="; ".join(outcome.gaps))
    if found.transcripts:
        rates = f"{report.spelled(found.wer())} in {found.engine}; max_wer is {wer.most:g}"
        if outcome.has_references:
            ours, theirs = (report.spelled(each.wer("reference")) for each in (found, study.upstream))
            rates += f"; against the true texts {ours}, where upstream has {theirs}"
        case.facts["word error rate"], case.lead = rates, f"word error rate {rates}" if case.passed else None
    case.notes, case.remedies = report.troubles(outcome), report.worst_clips(found) if case.failed else []
    if not (golden.whole or wer.pieces):
        case.notes.append(
            "it was frozen in pieces, and is judged so; parity freeze gives the runtime whole clips"
        )
    settings = {name: job.settings[name] for name in _OF_THE_COMMAND if name in job.settings}
    settings |= {"file": job.path or file.path, MAX_WER.name: wer.most, **wer.asked}
    settings |= {
        REFERENCES.name: wer.references,
        NORMALIZER.name: wer.normalizer,
        PIECES.name: not golden.whole,
    }
    settings = {
        name: each
        for name, each in settings.items()
        if name not in WITH_MAX_WER or each != WITH_MAX_WER[name].default
    }
    case.command = flags.command_line([NAME], run_flags() | WITH_MAX_WER, settings)
    return [case]
