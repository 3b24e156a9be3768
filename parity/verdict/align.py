"""Bring an engine's tensors under our names and into our layout."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dumps import Dump, DumpError
from dumps.format import Array
from dumps.masks import HIDING, blanked
from dumps.spool import Spool
from dumps.taps import TapTable, conform, rename


@dataclass(frozen=True)
class TapNames:
    """How an engine's dumps are to be read."""

    label: str = "the engine's dump"
    renames: Sequence[str] = ()  # the rules of --map
    complete: bool = False  # it gives every tap, so that an absent one is a failure
    by_value: bool = False  # tensors under other names may be taps too


@dataclass
class Aligned:
    tensors: Mapping[str, Array]
    required: set[str]  # taps whose absence is a failure
    unknown: Mapping[str, Array] = field(default_factory=dict)  # its tensors that are no taps
    notes: list[str] = field(default_factory=list)
    flaws: dict[str, str] = field(default_factory=dict)  # of the taps whose mask values are out of place

    def shaped(self, shapes: Mapping[str, tuple[int, ...]], masks: Mapping[str, Array]) -> "Aligned":
        """With each tensor in its tap's shape, if `conform` finds that, and with zeros for its mask values."""
        found, tensors, transposed = replace(self, notes=list(self.notes), flaws={}), Spool(), []
        for name, value in self.tensors.items():
            value, flipped = conform(value, shapes[name])
            transposed += [name] if flipped else []
            mask = masks.get(name) if value.shape == shapes[name] else None
            if mask is not None and len(shown := np.argwhere(mask & ~(value <= HIDING))):
                found.flaws[name] = (
                    f"{len(shown)} values that upstream masks are not masked; the first is at {shown[0].tolist()}"
                )
            tensors[name] = blanked(value, mask)
        found.notes += [f"read transposed: {some(transposed)}"] if transposed else []
        return replace(found, tensors=tensors)


def our_names(dump: Dump, table: TapTable | None, renames: Sequence[str] = ()) -> list[tuple[str, Array]]:
    renamed = rename([*dump.tensors, *dump.promised], renames)
    named = [(renamed[name], value) for name, value in dump.tensors.items()]
    return [table.translate(*tensor) for tensor in named] if table else named


def align(
    dump: Dump, taps: Collection[str], table: TapTable, names: TapNames, every_tap: bool = True
) -> Aligned:
    """Name a dump's tensors by the expected taps. `every_tap`: the model has no others."""
    aliases, label, renames = table.aliases(taps), names.label, names.renames
    listed = Dump(dict.fromkeys([*dump.tensors, *dump.promised], np.zeros(0)))
    mapped = {ours for theirs, ours in rename(listed.tensors, renames).items() if ours != theirs}
    tensors: dict[str, Array] = {}
    unknown: dict[str, Array] = {}
    for theirs, value in our_names(dump, table, renames):
        name = aliases.get(theirs, theirs)
        if name not in taps:
            if theirs in mapped or (every_tap and table.ordered([name])):
                raise DumpError(
                    f"{label} holds {name}, and there is no such tap to judge it by.\n"
                    f"Check --model and --map. The taps are {some(list(taps))}."
                )
            unknown[theirs] = value
            continue
        if name in tensors and not np.array_equal(
            tensors[name], conform(value, tensors[name].shape)[0], equal_nan=True
        ):
            raise DumpError(
                f"{label} holds two different tensors for {name}.\nKeep one, or rename one with --map."
            )
        tensors[name] = value
    table.supply_results(tensors, unknown)
    if not tensors:
        raise DumpError(
            f"{label} holds no known tap; it has {some(list(unknown)) or 'no tensors'}.\n"
            f"Name them with --map THEIRS=OURS. The taps are {some(list(taps))}."
        )
    lost = (name for name, _ in our_names(listed, table, renames)[len(dump.tensors) :])
    notes = [f"not judged, as no expected tap has the name: {some(list(unknown))}"] if unknown else []
    required = set(taps) if names.complete else {*(aliases.get(name, name) for name in lost), *table.results}
    return Aligned(tensors, required, unknown, notes)


def require_fresh(dump: Dump, label: str, arch: str | None, input_hash: str | None, other: str) -> None:
    """Refuse a dump that says that it is of another architecture, or of another input than `other`."""
    made = dump.manifest
    if arch and made.get("arch") not in (None, arch):
        raise DumpError(
            f"{label} is a dump of {made['arch']}, not of {arch}.\nCheck --arch, or dump it again."
        )
    if input_hash and made.get("input_hash") not in (None, input_hash):
        raise DumpError(
            f"{label} is stale: it was made from another input than {other}.\n"
            "Pass the input that it was made from, or dump it again."
        )


def some(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
