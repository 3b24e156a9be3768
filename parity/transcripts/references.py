"""The true text of each clip, from the files in which people keep them."""

import csv
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from convert.checkpoint.side_files import read_text
from dumps.front_end import SAMPLE_RATE
from parity.errors import ParityError
from parity.inputs.clip import Clip
from parity.transcripts.tables import IsClip, Line, from_json, from_table

_FORM = "Write one line for each clip: its file's name, a tab, and its text."
_SUFFIX = re.compile(r"\.[A-Za-z0-9]{1,5}$")
_BESIDE = (".txt", ".lab")
_ROUNDED = 0.1  # seconds by which a manifest's duration may miss the recording's

Key = tuple[str, ...]  # a name, and then its folders from the innermost out


def _parts(name: str) -> Key:
    parts = PurePosixPath(unicodedata.normalize("NFC", name.strip().replace("\\", "/"))).parts
    return tuple(part for part in parts[::-1] if part != "..") or ("",)


def _keys(parts: Key, suffixless: str) -> Iterator[Key]:
    """The closest first: more folders alike, and then the same suffix."""
    for depth in range(len(parts), 0, -1):
        yield from (
            (kind, name, *parts[1:depth]) for kind, name in (("name", parts[0]), ("stem", suffixless))
        )


def _text_of(path: Path) -> str:
    return read_text(path).replace("\r", "\n").rstrip("\n")


def _kaldi(folder: Path, is_clip: IsClip) -> Iterator[Line]:
    def table(name: str) -> dict[str, str]:
        lines = _text_of(folder / name).split("\n") if name == "text" or (folder / name).exists() else []
        return {
            key: rest.strip()
            for key, rest in ([*line.split(None, 1), ""][:2] for line in lines if line.strip())
        }

    files, segments = table("wav.scp"), table("segments")
    for key, text in table("text").items():
        recording, *times = segments.get(key, key).split()
        start, end = map(float, times[:2] or (0, -1))
        # An entry that is a command is never run, so then the clip must be named as its recording is.
        name = files[recording] if is_clip(files.get(recording, "")) else recording
        yield Line(name, text, start, math.inf if end < 0 else end)


def _beside(file: Path) -> Line:
    return Line(str(file.absolute().with_suffix("")), " ".join(_text_of(file).split()))


def _lines(path: Path, is_clip: IsClip) -> Iterator[Line]:
    folder = path if path.is_dir() else path.parent
    if (path.is_dir() or path.name in ("text", "wav.scp")) and (folder / "wav.scp").exists():
        yield from _kaldi(folder, is_clip)
    elif path.is_dir():
        for file in sorted(
            each for each in path.rglob("[!.]*") if each.suffix.lower() in _BESIDE and each.is_file()
        ):
            if file.name.endswith(".trans.txt"):
                yield from _lines(file, is_clip)
            elif is_clip(file.stem):
                yield _beside(file)
    elif not (text := _text_of(path)).strip() and not is_clip(path.stem):
        raise ParityError(f"{path} holds no references.\n{_FORM}")
    elif path.suffix.lower().startswith(".json") or text.lstrip()[:1] == "{":
        yield from from_json(text, is_clip)
    else:
        lines = list(from_table(text, is_clip))
        yield from lines or ([_beside(path)] if path.suffix.lower() in _BESIDE and is_clip(path.stem) else [])


def matched(path: Path, clips: Mapping[str, Path]) -> dict[str, list[Line]]:
    """Each clip's lines: one, or one for each of its parts.

    A line belongs to the clip whose path ends most like its name, with or without the suffix.
    """
    own_keys, owners = {}, defaultdict[Key, list[str]](list)
    for clip, file in clips.items():
        parts = _parts(str(file.absolute()))
        own_keys[clip] = list(_keys(parts, PurePosixPath(parts[0]).stem))
        for key in own_keys[clip]:
            owners[key].append(clip)

    def key_of(name: str) -> Key | None:
        parts = _parts(name)
        stem = parts[0] if ("stem", parts[0]) in owners else _SUFFIX.sub("", parts[0])
        return next((key for key in _keys(parts, stem) if key in owners), None)

    claims = defaultdict[Key | None, list[Line]](list)
    try:
        for line in _lines(path, lambda name: bool(key_of(name))):
            claims[key_of(line.name)].append(line)
    except (ValueError, csv.Error, RecursionError) as error:
        cause, _, fix = str(error).rpartition(". ")
        raise ParityError(
            f"{path} cannot be read as references: {cause or error}.\n{f'{fix}.' if cause else _FORM}"
        ) from error

    found = {}
    for clip, keys in own_keys.items():
        if not (closest := next((each for each in keys if each in claims), None)):
            continue
        lines = claims[closest]
        if owners[closest][1:]:
            raise ParityError(
                f"{lines[0].name} in {path} could be {' or '.join(owners[closest][:2])}.\nName its folder and its suffix too."
            )
        parts_of_it = {(line.start, line.end): line for line in lines}
        if any(parts_of_it[line.start, line.end].text != line.text for line in lines):
            raise ParityError(f"{path} has different texts for {clip}.\nKeep one, or name their folders too.")
        found[clip] = [parts_of_it[span] for span in sorted(parts_of_it)]
    if not found:
        fix = "Put a NAME.txt beside each clip, or name a table." if path.is_dir() else _FORM
        raise ParityError(f"{path} names none of the clips, such as {next(iter(clips))}.\n{fix}")
    return found


def _is_whole(line: Line, clip: Clip) -> bool:
    """A clip that was cut from a longer recording may still carry its place in that."""
    seconds = len(clip.source) / SAMPLE_RATE
    return abs(line.end - line.start - seconds) < _ROUNDED or (not line.start and line.end > seconds)


def parts_of(clip: Clip, lines: Sequence[Line], path: Path, shortest: int) -> Iterator[tuple[Clip, str]]:
    """The clip, or the parts of it that have a text."""
    seconds = len(clip.source) / SAMPLE_RATE
    for line in lines:
        if len(lines) == 1 and _is_whole(line, clip):
            yield clip, line.text
            continue
        end = min(line.end, seconds)
        samples = clip.source[round(line.start * SAMPLE_RATE) : round(end * SAMPLE_RATE)]
        if len(samples) < shortest or seconds + 1 < line.end < math.inf:
            raise ParityError(
                f"{path} has a text for {line.start:g} to {line.end:g} s of {clip.name}, which lasts {seconds:.1f} s.\n"
                "Give its times in seconds, within the recording."
            )
        yield replace(clip, name=f"{clip.name} [{line.start:g}-{end:g} s]", source=samples), line.text


def of_whole_clips(path: Path, clips: Sequence[Clip]) -> dict[str, str]:
    lines = matched(path, {clip.name: clip.file for clip in clips if clip.file})
    for clip in clips:
        if (own := lines.get(clip.name)) and (own[1:] or not _is_whole(own[0], clip)):
            raise ParityError(
                f"{path} has texts for parts of {clip.name}, which only parity transcripts cuts out.\nPass whole clips."
            )
    return {name: own[0].text for name, own in lines.items()}
