"""Upstream and each file transcribe the same pieces of the same clips."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from convert.formats.base import Format
from convert.formats.gguf_reader import split_parts
from dumps.decoders import DECODERS
from dumps.decoders.normalising import normaliser
from dumps.decoders.speech import DecodedText, DecodeOptions
from dumps.front_end import SAMPLE_RATE
from dumps.spool import Spool
from parity.engines.base import Task, Transcriber
from parity.engines.registry import ENGINES
from parity.errors import EngineCrash, ParityError
from parity.inputs.clip import Clip
from parity.progress import counted, log
from parity.studies.transcripts import rates
from parity.studies.transcripts.result import Recording, Text, Transcript, TranscriptSet
from parity.studies.transcripts.upstream import Piece, UpstreamTexts
from parity.subjects.file import ModelFile
from parity.subjects.reference import Reference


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


class TranscriptStudy:
    """The clips, as upstream heard them. Files are then held to that."""

    def __init__(self, reference: Reference, asked: DecodeOptions, spellings: Mapping[str, str]) -> None:
        self._reference, self._asked, self._normalised = reference, asked, normaliser(spellings)
        self._samples, self._clips = Spool(), list[tuple[Recording, Sequence[Piece]]]()

    @classmethod
    def of(cls, upstream: UpstreamTexts) -> "TranscriptStudy":
        return cls(upstream.reference, upstream.asked, upstream.spellings)

    def add(self, clip: Clip, pieces: Sequence[Piece], true: str | None = None) -> None:
        self._samples[str(len(self._clips))], said = clip.source, [piece.said for piece in pieces]
        ((language, _),) = Counter(each.language for each in said).most_common(1)
        language = language or ("en" if all(each.text.isascii() for each in said) else None)
        texts = (
            self._text(said, language),
            None if true is None else self._text([DecodedText(true)], language),
        )
        self._clips.append((Recording(clip.name, len(clip.source) / SAMPLE_RATE, language, *texts), pieces))

    def _text(self, said: Sequence[DecodedText], language: str | None) -> Text:
        raw = " ".join(each.text for each in said if each.text)
        return Text(raw, self._normalised(raw, language == "en"), all(each.finished for each in said))

    @property
    def upstream(self) -> TranscriptSet:
        return TranscriptSet(
            "upstream", transcripts=[Transcript(clip, clip.upstream) for clip, _ in self._clips]
        )

    @property
    def facts(self) -> dict[str, str]:
        clips, asked = [clip for clip, _ in self._clips], self._asked
        seconds = sum(clip.seconds for clip in clips)
        count = sum(len(rates.words(c.upstream.normalised)) for c in clips)
        languages = ", ".join(dict.fromkeys(clip.language for clip in clips if clip.language))
        language = asked.language or f"as upstream detects it ({languages or 'none'})"
        told = [
            "greedy",
            f"language {language}",
            f"prompt {asked.prompt!r:.80}" if asked.prompt else "no prompt",
        ]
        length = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.1f} min"
        audio = f"{len(clips)} clip{'s' * (len(clips) != 1)}, {length}, {count} words in upstream's text"
        return {"audio": audio, "decoding": ", ".join(told + ["itn"] * asked.itn)}

    @property
    def notes(self) -> list[str]:
        long = sum(len(pieces) > 1 for _, pieces in self._clips)
        unspaced = sum(rates.is_unspaced(clip.upstream.normalised) for clip, _ in self._clips)
        notes = {
            f"long clips ({long}) were cut at pauses, and both sides got the same pieces": long,
            f"in clips with a script that has no spaces ({unspaced}), each such character is a word": unspaced,
        }
        return [note for note, count in notes.items() if count]

    def run(self, file: ModelFile, engine: Transcriber) -> TranscriptSet:
        reference, name = self._reference, file.label or "the converted file"
        found = TranscriptSet(name, engine.name, size_of(file), _types(file))
        task = Task(reference.architecture, reference.options, file, reference.folder, text_only=True)
        log(f"transcribing with {name}")
        try:
            with engine.started(task):
                found.notes += [f"{engine.name} {each}" for each in engine.unlike_upstream(self._asked)]
                for number in counted(name, range(len(self._clips))):
                    found.transcripts.append(self._transcript(number, engine, found))
        except (ParityError, EngineCrash) as error:
            return replace(found, transcripts=[], refusal=one_line(error))
        return found

    def _transcript(self, number: int, engine: Transcriber, into: TranscriptSet) -> Transcript:
        (clip, pieces), said, crash = self._clips[number], [], None
        cuts = list(accumulate(piece.length for piece in pieces[:-1]))
        for piece, samples in zip(pieces, np.split(self._samples[str(number)], cuts), strict=True):
            try:
                said.append(engine.transcribe(samples, piece.asked))
            except EngineCrash as error:
                crash = one_line(error)
                engine.restart()
        into.seconds += 0 if crash else sum(each.seconds for each in said)
        return Transcript(clip, self._text(said, clip.language), crash)


def size_of(file: ModelFile) -> int:
    files = file.format.parts(file.path).values() or [file.path]
    return sum(part.stat().st_size for each in files for part in split_parts(each))


def _types(file: ModelFile) -> str:
    """Those that hold a tenth of its matrices' values, or more."""
    sizes = Counter[str]()
    for record in file.format.open(file.path).tensors.values():
        sizes[record.type] += math.prod(record.shape) * (len(record.shape) == 2)
    return "+".join(name for name, size in sizes.most_common() if 10 * size >= sizes.total())
