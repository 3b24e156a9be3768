"""Records out of a table or a manifest. Which column is the text is read from a header or from the form, never guessed."""

import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

IsClip = Callable[[str], bool]
Rows = list[tuple[int, list[str]]]  # each with its line's number

# Headings, in lower case and with nothing between their words. The likeliest come first.
_CLIP = """audiofilepath audiopath audiofile audiofilename filename filepath wavfilename wavpath path file audio wav
    source clip recordingid name key id uttid utt""".split()  # noqa: SIM905
_TEXT = "text sentence transcript transcription reference target txt groundtruth".split()  # noqa: SIM905
_OTHER_FORM = "rawtranscription rawtext textoriginal normalizedtext textnormalized".split()  # noqa: SIM905
_NO_TEXT = re.compile("speaker|client|duration|length|size|lang|locale|gender|date|label|translation")
_START, _END = ("offset", "start", "starttime", "begintime"), ("end", "endtime", "stop")
_FLEURS = re.compile(r"\d+\t[^\t]+(\t[^\t]*){3}\t\d+\t[A-Z]+")
_NAME_THEM = "Add a first line that names the columns, with 'path' and 'text' among them"


@dataclass(frozen=True)
class Line:
    name: str  # of a clip, as it is written
    text: str
    start: float = 0.0  # seconds
    end: float = math.inf


def _heading(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def _seconds(fields: Mapping[str, Any], keys: Sequence[str], where: str) -> float | None:
    key = next((key for key in keys if fields.get(key) not in (None, "")), None)
    try:
        if key and not 0 <= float(fields[key]) < math.inf:
            raise ValueError
    except (TypeError, ValueError):
        raise ValueError(
            f"{where} has {fields[key or '']!r:.40} as its {key}. Write a number of seconds"
        ) from None
    return float(fields[key]) if key else None


def _line(name: str, fields: Mapping[str, Any], where: str) -> Line:
    keys = [key for key in _TEXT if key in fields] or [key for key in _OTHER_FORM if key in fields][:1]
    if not keys or not isinstance(fields[keys[0]], str):
        raise ValueError(f"{where} has no text. Put it under 'text'")
    if other := next((key for key in keys if fields[key] != fields[keys[0]]), None):
        raise ValueError(
            f"{where} has one text under {keys[0]!r} and another under {other!r}. Rename one of them"
        )
    start, end = _seconds(fields, _START, where), _seconds(fields, _END, where)
    # Elsewhere than in NeMo's manifests, a duration alone only describes the clip, in any unit.
    if end is None and (start is not None or "audiofilepath" in fields):
        length = _seconds(fields, ["duration"], where)
        end = (start or 0) + length if length else None
    return Line(name, fields[keys[0]], start or 0, math.inf if end is None else end)


def from_json(text: str, is_clip: IsClip) -> Iterator[Line]:
    """JSON lines; or one list of such records; or one object from names to texts."""
    try:
        whole = json.loads(text)
    except ValueError:
        whole = None
    if isinstance(whole, dict):
        whole = (
            [whole]
            if set(map(_heading, whole)) & set(_CLIP)
            else [{"path": k, "text": v} for k, v in whole.items()]
        )
    records = enumerate(whole if isinstance(whole, list) else text.split("\n"), 1)
    for number, record in records:
        where = f"{'entry' if isinstance(whole, list) else 'line'} {number}"
        if not isinstance(whole, list):
            if not record.strip():
                continue
            try:
                record = json.loads(record)
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"{where} is not JSON ({error.msg}). Write one record on each line"
                ) from None
        fields = {_heading(key): value for key, value in record.items()} if isinstance(record, dict) else {}
        named = (each.get("path") if isinstance(each, dict) else each for each in map(fields.get, _CLIP))
        if not (names := [str(each) for each in named if isinstance(each, str | int)]):
            raise ValueError(f"{where} names no clip. Put its name under 'path'")
        yield _line(next(filter(is_clip, names), names[0]), fields, where)


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def _rows(text: str, delimiter: str) -> Rows:
    lines = enumerate(text.split("\n"), 1)
    if delimiter == " ":  # as in Kaldi and LibriSpeech
        return [(number, [*line.split(None, 1), ""][:2]) for number, line in lines if line.strip()]
    if delimiter in ",;":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, row) for row in reader]
    else:  # here a quote may be part of the text, and never closed
        rows = [(number, list(map(_unquoted, line.split(delimiter)))) for number, line in lines]
    return [(number, row) for number, row in rows if "".join(row).strip()]


def _clip_column(rows: Rows, is_clip: IsClip, only_first: bool) -> tuple[int, int]:
    """How many clips the column with most of them names, and which that is. A file's name counts before a number."""
    hits, files = Counter[int](), Counter[int]()
    for _, row in rows:
        for column, cell in enumerate(row[:1] if only_first else row):
            if len(row) > 1 and is_clip(cell):
                hits[column] += 1
                files[column] += "." in cell
    column = max(sorted(hits), key=lambda each: (hits[each], files[each]), default=0)
    return hits[column], column


def from_table(text: str, is_clip: IsClip) -> Iterator[Line]:
    """The delimiter and the clips' column are those with which the table names the most clips."""
    stated = re.match(r'"?sep=(.)"?\n', text)
    tables = {each: _rows(text, each) for each in (stated[1] if stated else "\t|;, ")}
    columns = {each: _clip_column(rows, is_clip, each == " ") for each, rows in tables.items()}
    delimiter = max(columns, key=lambda each: columns[each][0])
    rows, (hits, column) = tables[delimiter], columns[delimiter]
    if not hits:
        return
    first = next(n for n, (_, row) in enumerate(rows) if len(row) > column and is_clip(row[column]))
    above = [list(map(_heading, row)) for _, row in rows[:first] if delimiter != " "]
    header = next(
        (each for each in above if set(each) & {*_TEXT, *_OTHER_FORM} and len(each) > max(column, 1)), None
    )
    body = [(n, row) for n, row in rows[first:] if not row[0].startswith("#") or is_clip(row[0])]
    if delimiter in ",;" and (
        swallowed := next((n for n, row in body if _holds_a_row(row, delimiter, is_clip)), None)
    ):
        raise ValueError(
            f"a quote that runs to line {swallowed} is not closed. Double each quote inside a text"
        )
    if header and header[column] in _TEXT:
        raise ValueError("its text column holds the clips' names. Check the order of its headings")
    header = header or _header_by_form(body, column, delimiter, above)
    for number, row in body:
        if "".join(row[len(header) :]).strip():
            raise ValueError(
                f"line {number} has {len(row)} columns, where {len(header)} are expected. "
                f"Put a text that holds {delimiter!r} in quotes, or remove that character"
            )
        if len(row) <= column:
            raise ValueError(f"line {number} names no clip. Keep each text on one line")
        yield _line(row[column], dict(zip(header, row, strict=False)), f"line {number}")


def _holds_a_row(row: Sequence[str], delimiter: str, is_clip: IsClip) -> bool:
    later_lines = (line for cell in row for line in cell.split("\n")[1:])
    return any(is_clip(part) for line in later_lines for part in line.split(delimiter) if delimiter in line)


def _header_by_form(body: Rows, column: int, delimiter: str, above: Sequence[Sequence[str]]) -> list[str]:
    """For a table that does not name its text."""
    (number, row), rows = body[0], [row for _, row in body]
    width = (
        len(row)
        if len(row) <= 2
        else max(2, *(n for each in rows for n, cell in enumerate(each, 1) if cell.strip()))
    )
    if width == 2:
        if wrong := next(
            (each[1 - column] for each in above[:1] if len(each) == 2 and _heads_no_texts(each, column)), None
        ):
            raise ValueError(f"its column {wrong!r} holds no texts. Add one that is headed 'text'")
        return ["text" if n != column else "" for n in range(2)]
    if column == 1 and _FLEURS.fullmatch("\t".join(row)):
        return ["", "", "text", "", "", "", ""]
    # LJ Speech gives the text twice, the second time with its numbers in words.
    alike = [
        len(each) == 3 and SequenceMatcher(None, each[1].lower(), each[2].lower()).ratio() > 0.6
        for each in rows[:20]
    ]
    if delimiter == "|" and column == 0 and 2 * sum(alike) > len(alike):
        return ["", "", "text"]
    quotes = f"; or put a text that holds {delimiter!r} in quotes" if delimiter in ",;" else ""
    raise ValueError(
        f"line {number} has {len(row)} columns, and no heading says which is the text. {_NAME_THEM}{quotes}"
    )


def _heads_no_texts(row: Sequence[str], column: int) -> bool:
    """Of something other than texts, beside a heading of clips."""
    return row[column] in _CLIP and bool(_NO_TEXT.search(row[1 - column]))
