"""Upstream and each file transcribe the same clips."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice

from convert.formats.base import Format
from convert.formats.gguf_reader import split_parts
from dumps.decoders import DECODERS
from dumps.decoders.speech import DecodedText, DecodeOptions
from dumps.format import Array
from dumps.front_end import SAMPLE_RATE
from dumps.spool import Spool
from parity.cache import Cache
from parity.engines.base import Task, Transcriber
from parity.engines.registry import ENGINES
from parity.errors import EngineCrash, ParityError
from parity.inputs.clip import Clip
from parity.progress import counted, log
from parity.subjects.file import ModelFile
from parity.subjects.reference import Reference
from parity.transcripts import rates
from parity.transcripts.normalising import Normaliser, normaliser
from parity.transcripts.pieces import window_of
from parity.transcripts.result import Recording, Text, Transcript, TranscriptSet
from parity.transcripts.runtime import Request, Runtime
from parity.transcripts.upstream import Piece, UpstreamTexts, joined

_NEAR_THE_LIMIT = 0.1  # a text's tokens are estimated from its share of upstream's bytes


def runtimes_for(format: Format | None = None) -> list[type[Transcriber]]:
    able = [each for each in ENGINES if issubclass(each, Transcriber)]
    return [each for each in able if format is None or format.name in (each.formats or ())]


def runtime_for(file: ModelFile, name: str | None = None) -> type[Transcriber]:
    """The one that loads this file; `name` is what the user asked for."""
    able = runtimes_for(file.format)
    if not able or file.format.architecture(file.path) not in (None, *DECODERS):
        raise ParityError(f"no runtime transcribes with {file.label}.\nPass a speech model.")
    if name not in (None, *(each.name for each in able)):
        decodes = any(each.name == name for each in runtimes_for())
        why = f"does not read {file.label}" if decodes else "has no decoder"
        raise ParityError(f"the engine {name} {why}.\nPass --engine {able[0].name}, or leave --engine out.")
    return next(each for each in able if name in (None, each.name))


def one_line(error: object) -> str:
    return " ".join(str(error).split())


@dataclass(frozen=True)
class _Heard:
    recording: Recording
    digest: str
    pieces: Sequence[Piece]
    normalised: Normaliser
    long: bool  # and the runtime gets it whole

    def text(self, said: DecodedText) -> Text:
        return Text(said.text, self.normalised(said.text), said.finished, said.language)


class TranscriptStudy:
    """The clips, as upstream heard them. Files are then held to that."""

    def __init__(self, reference: Reference, asked: DecodeOptions, normalizer: str = "default") -> None:
        self._reference, self._asked, self._normalizer = reference, asked, normalizer
        self._samples, self._clips = Spool(on_disk=True), list[_Heard]()

    def add(self, clip: Clip, pieces: Sequence[Piece], true: str | None = None) -> None:
        self._samples[clip.digest], said = clip.source, joined([piece.said for piece in pieces])
        language = said.language or ("en" if said.text.isascii() else None)
        normalised = normaliser(self._normalizer, language, [said.text, true or ""])
        upstream = Text(said.text, normalised(said.text), said.finished, said.language)
        reference = None if true is None else Text(true, normalised(true))
        recording = Recording(clip.name, len(clip.source) / SAMPLE_RATE, language, upstream, reference)
        long = len(pieces) == 1 and len(clip.source) > window_of(clip, self._reference)
        self._clips.append(_Heard(recording, clip.digest, pieces, normalised, long))

    def samples_of(self, name: str) -> Array:
        return next(self._samples[each.digest] for each in self._clips if each.recording.name == name)

    @property
    def upstream(self) -> TranscriptSet:
        clips = (each.recording for each in self._clips)
        return TranscriptSet("upstream", transcripts=[Transcript(clip, clip.upstream) for clip in clips])

    @property
    def facts(self) -> dict[str, str]:
        clips, asked = [each.recording for each in self._clips], self._asked
        seconds = sum(clip.seconds for clip in clips)
        count = sum(len(rates.words(c.upstream.normalised)) for c in clips)
        languages = ", ".join(dict.fromkeys(clip.language for clip in clips if clip.language))
        passed_on = any(piece.asked.language for each in self._clips for piece in each.pieces)
        detected = f"as {'upstream' if passed_on else 'each side'} detects it ({languages or 'none'})"
        told = [
            "greedy",
            f"language {asked.language or detected}",
            f"prompt {asked.prompt!r:.80}" if asked.prompt else "no prompt",
            *(["itn"] if asked.itn else []),
        ]
        length = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.1f} min"
        audio = f"{len(clips)} clip{'s' * (len(clips) != 1)}, {length}, {count} words in upstream's text"
        return {"audio": audio, "decoding": ", ".join(told), "normalizer": self._normalizer}

    @property
    def notes(self) -> list[str]:
        cut = sum(len(each.pieces) > 1 for each in self._clips)
        unspaced = sum(rates.is_unspaced(each.recording.upstream.normalised) for each in self._clips)
        notes = {
            f"long clips ({cut}) were cut at pauses, and both sides got the same pieces": cut,
            f"in clips in Korean or in a script that has no spaces ({unspaced}), each such character is a word": unspaced,
        }
        return [note for note, count in notes.items() if count]

    def run(
        self,
        file: ModelFile,
        engine: Transcriber,
        store: Cache | None = None,
        upstream: UpstreamTexts | None = None,
    ) -> TranscriptSet:
        """With `upstream` at hand, a long clip with errors is tried in pieces too."""
        reference, name = self._reference, file.label or "the converted file"
        found = TranscriptSet(name, engine.name, size := size_of(file), _types(file))
        task = Task(reference.architecture, reference.options, file, reference.folder, text_only=True)
        runtime = Runtime(engine, task, size, store)
        log(f"transcribing with {name}")
        try:
            found.notes += [f"{engine.name} {each}" for each in engine.unlike_upstream(self._asked)]
            found.transcripts, found.seconds = self._transcripts(self._clips, runtime, engine, name)
            wrong = {
                number: clip
                for number, clip in enumerate(self._clips)
                if clip.long and found.transcripts[number].scores["upstream"].words.errors
            }
            if upstream and wrong:
                cut = [
                    self._in_pieces(clip, upstream)
                    for clip in counted("upstream, in pieces", list(wrong.values()))
                ]
                upstream.forget()
                for number, again in zip(
                    wrong, self._transcripts(cut, runtime, engine, name)[0], strict=True
                ):
                    errors = again.scores["upstream"].words.errors
                    found.transcripts[number] = replace(found.transcripts[number], in_pieces=errors)
        except (ParityError, EngineCrash) as error:
            return replace(found, transcripts=[], refusal=one_line(error))
        return found

    def _in_pieces(self, clip: _Heard, upstream: UpstreamTexts) -> _Heard:
        whole = Clip(clip.recording.name, self._samples[clip.digest]).with_window(
            self._reference.inputs.window()
        )
        pieces = upstream.pieces(whole)
        recording = replace(clip.recording, upstream=clip.text(joined([each.said for each in pieces])))
        return replace(clip, recording=recording, pieces=pieces)

    def _transcripts(
        self, clips: Sequence[_Heard], runtime: Runtime, engine: Transcriber, name: str
    ) -> tuple[list[Transcript], float]:
        def read(digest: str, start: int, end: int) -> Array:
            return self._samples[digest][start:end]

        requests = [
            Request(
                f"{clip.digest} {end}-{piece.length}",
                piece.length,
                piece.asked,
                partial(read, clip.digest, end - piece.length, end),
            )
            for clip in clips
            for piece, end in zip(clip.pieces, accumulate(each.length for each in clip.pieces), strict=True)
        ]
        answers, found, seconds = iter(runtime.transcribe(name, requests)), [], 0.0
        for clip in clips:
            said = list(islice(answers, len(clip.pieces)))
            crash = next((one_line(each) for each in said if isinstance(each, EngineCrash)), None)
            texts = [each if isinstance(each, DecodedText) else DecodedText("") for each in said]
            pairs = [
                _as_far_as_its_tokens(*pair, engine.most_tokens())
                for pair in zip(clip.pieces, texts, strict=True)
            ]
            expected, actual = (joined(side) for side in zip(*pairs, strict=True))
            reached = None if expected.text == clip.recording.upstream.raw else clip.text(expected)
            found.append(Transcript(clip.recording, clip.text(actual), crash, reached))
            seconds += 0 if crash else actual.seconds
        return found, seconds


def _as_far_as_its_tokens(
    piece: Piece, said: DecodedText, most: int | None
) -> tuple[DecodedText, DecodedText]:
    """Upstream's text and the runtime's. If the runtime ran out of tokens, both end there."""
    upstream = piece.said
    if not said.text or (rates.loop_in(said.text) and not rates.loop_in(upstream.text)):
        return upstream, said
    share = len(said.text.encode()) / max(len(upstream.text.encode()), 1)
    at_its_limit = (
        most and most < upstream.tokens and abs(share * upstream.tokens / most - 1) < _NEAR_THE_LIMIT
    )
    if share >= 1 or (said.finished and not at_its_limit):
        return upstream, said
    text = said.text.rstrip("\ufffd")  # half of a character
    return replace(upstream, text=rates.head_like(upstream.text, text)), replace(
        said, text=text, finished=False
    )


def size_of(file: ModelFile) -> int:
    files = file.format.parts(file.path).values() or [file.path]
    return sum(part.stat().st_size for each in files for part in split_parts(each))


def _types(file: ModelFile) -> str:
    """Those that hold a tenth of its matrices' values, or more."""
    sizes = Counter[str]()
    for record in file.format.open(file.path).tensors.values():
        sizes[record.type] += math.prod(record.shape) * (len(record.shape) == 2)
    return "+".join(name for name, size in sizes.most_common() if 10 * size >= sizes.total())
