"""A dump that an engine has already written, or arrays in memory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import dumps
from dumps import Dump
from dumps.format import Array
from dumps.importers import from_arrays
from dumps.taps import conform
from parity.capture.candidates import Candidate
from parity.capture.matching import Matcher
from parity.capture.notes import matching_notes, sources_of
from parity.engines.base import MAP, Engine, EngineInfo
from parity.errors import ParityError
from parity.flags import Flag
from parity.inputs.clip import Clip
from parity.verdict.align import Reading, our_names, require_fresh

DUMP = Flag(
    "dump",
    "judge what another engine already dumped",
    Path,
    metavar="PATH",
    in_memory=lambda value: isinstance(value, Mapping | Dump),
)


def read_dump(given: Any, unnamed: str, folder: Path = Path()) -> tuple[Dump, str]:
    """The dump that a checked value of `DUMP` stands for, and what to call it."""
    if isinstance(given, Path):
        return dumps.load(folder / given), str(given)
    if isinstance(given, Dump):
        return Dump(from_arrays(given.tensors, unnamed).tensors, given.manifest), unnamed
    return from_arrays(given, unnamed), unnamed


class StoredDump(Engine):
    name, flags, chosen_by, one_input = "dump", (DUMP, MAP), DUMP, True
    _matcher: Matcher | None = None  # of the last window, if some of its tensors have names of their own

    def open(self) -> EngineInfo:
        self._dump, self._label = read_dump(self.settings["dump"], "the dump in memory", self.task.folder)
        manifest = self._dump.manifest
        name = f"dump {self._label}" if isinstance(self.settings["dump"], Path) else self._label
        maker = f" (made by {manifest['engine']})" if manifest.get("engine") else ""
        reading = Reading(self._label, self.settings["map"])
        return EngineInfo(name + maker, manifest.get("device") or "unknown", reading=reading)

    def begin(self, clip: Clip) -> None:
        dump, count = self._dump, len(clip.windows(self.task.architecture))
        arch = self.task.architecture  # one traced model can be reached by several names
        require_fresh(dump, self._label, None if arch.traced else arch.name, clip.digest, clip.name)
        if count == 1:
            self._windows = iter([dump])
            return
        if dump.manifest.get("windows") != count or any(value.ndim != 2 for value in dump.tensors.values()):
            raise ParityError(
                f"{clip.name} fills {count} windows, and {self._label} does not say that it holds them all.\n"
                "Cut the audio to one window, or pass the engine as --command, which is run on each."
            )
        pieces = {name: np.array_split(value, count) for name, value in dump.tensors.items()}
        self._windows = iter(
            [Dump({name: parts[n] for name, parts in pieces.items()}, dump.manifest) for n in range(count)]
        )

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[Dump]:
        dump, table = next(self._windows), self.task.architecture.taps
        self._matcher = None
        ours = dict(zip(dump.tensors, our_names(dump, table, self.settings["map"]), strict=True))
        strangers = [
            theirs for theirs, (name, _) in ours.items() if name == theirs and not table.ordered([name])
        ]
        if not strangers:
            return [dump]
        guide = self.guide(sources[0])
        table = guide.table or table
        ours = dict(zip(dump.tensors, our_names(dump, table, self.settings["map"]), strict=True))
        strangers = [name for name in strangers if not (table.ordered([name]) or guide.knows(name))]
        if not strangers:
            return [dump]
        aliases = table.aliases(guide.shapes)
        named = {aliases.get(name, name): value for name, value in ours.values()}
        table.supply_output(named)
        named = {tap: conform(named[tap], shape)[0] for tap, shape in guide.shapes.items() if tap in named}
        matcher = Matcher(guide, ordered=False, named=named)
        matcher.add([Candidate(name, dump.tensors[name]) for name in strangers])
        self._matcher = matcher if matcher.found or matcher.doubts else None
        taken = {match.view.candidate.name for match in matcher.found.values()}
        others = {name: value for name, value in dump.tensors.items() if name not in taken}
        return [Dump(matcher.tensors() | others, dump.manifest)]

    def notes(self) -> list[str]:
        return matching_notes(self._matcher) if self._matcher else []

    def matches(self) -> dict[str, str]:
        return sources_of(self._matcher) if self._matcher else {}
