"""The true text of each clip, from a table or a manifest as people save them."""

import csv
import io
import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

from convert.checkpoint.side_files import read_text
from parity.errors import ParityError

# Columns or keys, the likeliest first.
_CLIP = (
    *(
        "audio_filepath",
        "audio_path",
        "file_name",
        "filename",
        "file_path",
        "filepath",
        "wav_filename",
        "path",
    ),
    *("file", "audio", "wav", "source", "clip", "name", "key", "id", "utt_id", "utt"),
)
_TEXT = ("text", "sentence", "transcript", "transcription", "raw_transcription", "reference", "target", "txt")
_FORM = "Write one line for each clip: its file's name, a tab, and its text."


def read(path: Path) -> list[tuple[str, str]]:
    """Each clip's name, as it is written, and its text."""
    text = read_text(path).strip("\n")
    try:
        is_json = path.suffix.lower().startswith(".json") or text[:1] == "{"
        pairs = list(_from_json(text) if is_json else _from_table(text))
    except (ValueError, csv.Error, RecursionError) as error:
        raise ParityError(f"{path} cannot be read as references: {error}.\n{_FORM}") from error
    if not pairs:
        raise ParityError(f"{path} holds no references.\n{_FORM}")
    return pairs


def _pair(record: Any, where: str) -> tuple[str, str]:
    fields = {_heading(key): value for key, value in record.items()} if isinstance(record, dict) else {}
    clip, text = (next((fields[key] for key in keys if key in fields), None) for keys in (_CLIP, _TEXT))
    clip = clip.get("path") if isinstance(clip, dict) else clip
    if not isinstance(clip, str | int) or not isinstance(text, str):
        raise ValueError(f"{where} needs a clip's name under 'path' and a text under 'text'")
    return str(clip), text


def _heading(name: object) -> str:
    return str(name).strip().lower().replace(" ", "_")


def _from_json(text: str) -> Iterator[tuple[str, str]]:
    """JSON lines; or one list of such records; or one object from names to texts."""
    try:
        whole = json.loads(text)
    except ValueError:
        whole = None
    if isinstance(whole, dict) and not set(map(_heading, whole)) & set(_TEXT):
        whole = [{"path": name, "text": value} for name, value in whole.items()]
    if isinstance(whole, list):
        yield from (_pair(record, f"entry {number}") for number, record in enumerate(whole, 1))
        return
    for number, line in enumerate(text.split("\n"), 1):
        try:
            yield from [_pair(json.loads(line), f"line {number}")] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON ({error.msg})") from None


def _from_table(text: str) -> Iterator[tuple[str, str]]:
    """With no header, the name comes first and the text after it."""
    first = text.partition("\n")[0]
    delimiter = "\t" if "\t" in first else min("|,;", key=lambda each: (first + each).index(each))
    headed = _is_header(next(csv.reader([first], delimiter=delimiter), []))
    before = first.partition(delimiter)[0].strip('"')
    if delimiter != "\t" and not headed and " " in before and not PurePosixPath(before).suffix[1:].isalnum():
        delimiter = " "  # as in Kaldi and LibriSpeech
    if delimiter in ",;":
        rows = list(csv.reader(io.StringIO(text), delimiter=delimiter, strict=True))
    else:  # here a quote may be part of the text, and never closed
        rows = [list(map(_unquoted, line.split(delimiter))) for line in text.split("\n")]
    for number, row in enumerate(rows[headed:], 1 + headed):
        if not "".join(row).strip():
            continue
        if headed:
            extra = [delimiter.join(row[len(rows[0]) - 1 :])] if len(row) >= len(rows[0]) else []
            yield _pair(dict(zip(rows[0], row[: len(rows[0]) - 1] + extra, strict=False)), f"line {number}")
        elif len(row) < 2 and delimiter != " ":
            raise ValueError(f"line {number} has no text")
        elif delimiter == "\t" and len(row) > 2:
            raise ValueError(f"line {number} has {len(row)} columns, and no header names 'path' and 'text'")
        else:  # LJ Speech gives the text twice, the second time with its numbers in words
            yield row[0], row[-1] if delimiter == "|" else delimiter.join(row[1:])


def _is_header(row: Sequence[str]) -> bool:
    names = set(map(_heading, row))
    return bool(names & set(_CLIP) and names & set(_TEXT))


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def _parts(name: str) -> tuple[str, ...]:
    parts = PurePosixPath(unicodedata.normalize("NFC", name.strip().replace("\\", "/"))).parts
    return tuple(part for part in parts if part != "..")


def _fit(own: Sequence[str], named: Sequence[str]) -> tuple[int, bool]:
    """How many folders two paths end in alike, and whether they have the same suffix too."""
    folders = takewhile(lambda pair: pair[0] == pair[1], zip(own[-2::-1], named[-2::-1], strict=False))
    return len(list(folders)), own[-1] == named[-1]


def matched(path: Path, clips: Mapping[str, Path]) -> dict[str, str]:
    """Clip -> text. A line belongs to the clip whose path ends most like its name, with or without the suffix."""
    by_stem = defaultdict[str, dict[str, tuple[str, ...]]](dict)
    for clip, file in clips.items():
        own = _parts(str(file.absolute()))
        by_stem[PurePosixPath(own[-1]).stem][clip] = own
    claims = defaultdict[str, list[tuple[tuple[int, bool], str, str | None]]](list)
    for name, text in read(path):
        parts = _parts(name) or ("",)
        namesakes = by_stem[parts[-1]] or by_stem[PurePosixPath(parts[-1]).stem]
        fits = {clip: _fit(own, parts) for clip, own in namesakes.items()}
        best = [clip for clip, fit in fits.items() if fit == max(fits.values())]
        for clip in best:
            claims[clip].append(
                (fits[clip], text, f"{name} in {path} could be {' or '.join(best[:2])}" if best[1:] else None)
            )
    found = {}
    for clip, lines in claims.items():
        closest = [line for line in lines if line[0] == max(fit for fit, _, _ in lines)]
        if doubt := closest[0][2]:
            raise ParityError(f"{doubt}.\nName its folder and its suffix too.")
        if len({text for _, text, _ in closest}) > 1:
            raise ParityError(f"{path} has different texts for {clip}.\nKeep one, or name their folders too.")
        found[clip] = closest[0][1]
    if not found:
        raise ParityError(f"{path} names none of the clips, such as {next(iter(clips))}.\n{_FORM}")
    return found
