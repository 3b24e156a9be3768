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
from parity.studies.transcripts import report
from parity.studies.transcripts.flags import MAX_WER, asked_in
from parity.studies.transcripts.result import Outcome
from parity.studies.transcripts.study import TranscriptStudy, runtime_for
from parity.studies.transcripts.upstream import Piece, UpstreamTexts
from parity.verdict.result import Case, Problem, unjudged

_NAME = "transcripts"
_OF_THE_RUNTIME = ("threads", "flash", "timeout")
_OF_THE_COMMAND = ("arch", "model", "base", "audio", "attention", "language", "itn", *_OF_THE_RUNTIME)


def frozen(prepared: PreparedCase, golden: Golden, store: Cache) -> Golden:
    """With the texts that the case needs, and no others."""
    if prepared.entry.max_wer is None:
        return replace(golden, texts={}, spellings={})
    upstream = UpstreamTexts(prepared.reference, asked_in(prepared.reference.options), store)
    pairs, _ = staleness.paired(prepared, golden, prepared.entry.job.clips(prepared.reference))
    texts = {
        each.digest: golden.texts.get(each.digest) or list(map(asdict, upstream.pieces(clip)))
        for clip, each in pairs
    }
    # Only a spelling that leads to one of upstream's words can spare an error.
    spoken = " ".join(piece["said"]["text"] for pieces in texts.values() for piece in pieces).lower()
    used = {upstream.spellings[word] for word in upstream.spellings if word in spoken}
    spellings = {
        word: usual for word, usual in upstream.spellings.items() if usual in used or usual in spoken
    }
    return replace(golden, texts=texts, spellings=spellings)


def _piece(stored: dict[str, Any]) -> Piece:
    return Piece(stored["length"], DecodeOptions(**stored["asked"]), DecodedText(**stored["said"]))


def check(prepared: PreparedCase, golden: Golden, pairs: Sequence[Pair], cases: list[Case]) -> None:
    """Add the rate to `cases`. If it is too high, that is a case of its own, and changes no tap's verdict."""
    job, file, limit = prepared.entry.job, prepared.file, prepared.entry.max_wer
    if limit is None or file is None:
        return
    if any(each.digest not in golden.texts for _, each in pairs):
        cases.append(unjudged(_NAME, staleness.stale("max_wer has been added")))
        return
    study = TranscriptStudy(prepared.reference, asked_in(prepared.reference.options), golden.spellings)
    for clip, each in pairs:
        study.add(clip, list(map(_piece, golden.texts[each.digest])))
    found = study.run(file, runtime_for(file)(**{name: job[name] for name in _OF_THE_RUNTIME}))
    outcome = Outcome({}, [], study.upstream, [found], {}, limit)
    if found.transcripts:
        cases[0].facts["word error rate"] = (
            f"{report.spelled(found.wer())} in {found.engine}; max_wer is {limit:g}"
        )
    if outcome.verdict == "pass":
        return
    known = run_flags() | {MAX_WER.name: MAX_WER}
    settings = {name: job.settings[name] for name in _OF_THE_COMMAND if name in job.settings}
    case = unjudged(_NAME, "; ".join(outcome.gaps))
    case.problems = [Problem(MAX_WER.name, each) for each in outcome.failures]
    case.notes = report.troubles(outcome)
    case.command = flags.command_line(
        [_NAME], known, settings | {"file": job.path or file.path, MAX_WER.name: limit}
    )
    cases.append(case)
