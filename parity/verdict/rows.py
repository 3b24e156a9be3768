"""Turn an engine's tensors and what was expected of them into rows."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dumps import Dump, DumpError
from dumps.format import Array
from dumps.taps import TapTable, conform, rename
from parity.verdict.describe import describe, unusable
from parity.verdict.limits import CEILING, Distance, Floor, limit_of, slice_errors, too_coarse
from parity.verdict.result import Case, Row


@dataclass
class Aligned:
    """An engine's tensors under our names and in our layout."""

    tensors: dict[str, Array]
    required: set[str]  # taps whose absence is a failure
    notes: list[str] = field(default_factory=list)


def our_names(dump: Dump, table: TapTable | None, rules: Sequence[str]) -> list[tuple[str, Array]]:
    renamed = rename([*dump.tensors, *dump.promised], rules)
    named = [(renamed[name], value) for name, value in dump.tensors.items()]
    return [table.translate(*tensor) for tensor in named] if table else named


def align(
    dump: Dump,
    shapes: Mapping[str, tuple[int, ...]],
    table: TapTable | None,
    rules: Sequence[str],
    label: str,
    every_tap: bool = True,
) -> Aligned:
    """Match a dump with the expected taps, whose last is the output. `every_tap`: the model has no others."""
    aliases = table.aliases(shapes) if table else {}
    mapped = {
        ours for theirs, ours in rename([*dump.tensors, *dump.promised], rules).items() if ours != theirs
    }
    tensors: dict[str, Array] = {}
    transposed, unknown = [], []
    for theirs, value in our_names(dump, table, rules):
        name = aliases.get(theirs, theirs)
        if name not in shapes:
            if theirs in mapped or (every_tap and table and table.ordered([name])):
                raise DumpError(
                    f"{label} holds {name}, and there is no such tap to judge it by.\n"
                    f"Check --model and --map. The taps are {_some(list(shapes))}."
                )
            unknown.append(theirs)
            continue
        value, flipped = conform(value, shapes[name])
        if name in tensors and not np.array_equal(tensors[name], value, equal_nan=True):
            raise DumpError(
                f"{label} holds two different tensors for {name}.\nKeep one, or rename one with --map."
            )
        tensors[name] = value
        transposed += [name] * flipped
    if not tensors:
        raise DumpError(
            f"{label} holds no known tap; it has {_some(unknown) or 'no tensors'}.\n"
            f"Name them with --map THEIRS=OURS. The taps are {_some(list(shapes))}."
        )
    listed = Dump(dict.fromkeys([*dump.tensors, *dump.promised], np.zeros(0)))
    promised = [aliases.get(name, name) for name, _ in our_names(listed, table, rules)]
    notes = [f"read transposed: {_some(transposed)}"] * bool(transposed)
    notes += [f"not judged, as no expected tap has the name: {_some(unknown)}"] * bool(unknown)
    return Aligned(tensors, {*promised, list(shapes)[-1]} if table else set(shapes), notes)


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def measured(name: str, actual: Array, expected: Array, floor: Floor, ceiling: float = CEILING) -> Row:
    """One tap against the limit that its floor gives."""
    limit = limit_of(floor, ceiling)
    row = Row(name, "fail", shape=actual.shape, floor=Distance(*floor.parts), limit=limit)
    row.description = unusable(actual, expected.shape)
    if row.description is None and (flaw := unusable(expected, expected.shape)):
        row.description = f"the expected tensor cannot judge it: {flaw}"
    if row.description is None:
        row.error = floor.measure(actual, expected)
        if row.error.within(limit):
            row.status = "pass"
        else:
            row.description = describe(actual, expected, floor, limit)
            if ceiling == CEILING and too_coarse(floor):
                row.description += (
                    "; honest engines may fail too at this precision, so dump more taps or use a finer one"
                )
    return row


def tabulate(
    taps: Sequence[str],
    held: Collection[str],
    required: Collection[str],
    table: TapTable | None,
    judge: Callable[[str], Row],
) -> list[Row]:
    """A row for every tap: judged if the engine gave it, else missing or left to the next one that it gave."""
    aliases = table.aliases(taps) if table else {}
    constants = table.constants if table else ()
    rows: list[Row] = []
    absent: list[str] = []
    for name in taps:
        if name in held:
            row = judge(name)
            if name not in constants:
                row.covers, absent = absent, []
        else:
            absent.append(name)
            row = (
                Row(name, "fail", description="missing from the dump")
                if name in required
                else Row(name, "skipped")
            )
        row.aliases = [alias for alias, target in aliases.items() if target == name]
        rows.append(row)
    return rows


def mark_echoes(rows: Sequence[Row], held: Collection[str]) -> None:
    """With no replay, a later failure may be the first one's echo."""
    for row in [row for row in rows if row.status == "fail"][1:]:
        row.follows = row.name in held


def coverage(rows: Sequence[Row]) -> list[str]:
    skipped = sum(row.status == "skipped" for row in rows)
    note = f"the dump holds {len(rows) - skipped} of {len(rows)} taps; each row also covers the absent ones before it"
    return [note] * bool(skipped)


def attach_tensors(
    case: Case, actual: Mapping[str, Array], expected: Mapping[str, Array], floors: Mapping[str, Floor]
) -> None:
    """Keep what a report needs to draw the error."""
    case.tensors = {name: (expected[name], value) for name, value in actual.items()}
    for name in (row.name for row in case.rows if row.error):
        case.profiles[name] = floors[name].weigh(*slice_errors(actual[name], expected[name])[1:])
