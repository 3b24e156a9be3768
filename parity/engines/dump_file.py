"""A dump that an engine has already written, or arrays in memory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import dumps
from dumps import Dump
from dumps.format import Array
from dumps.importers import from_arrays
from parity.engines.base import MAP, Engine, EngineInfo
from parity.errors import ParityError
from parity.flags import Flag
from parity.inputs.clip import Clip
from parity.verdict.align import TapNames, require_fresh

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


class DumpFile(Engine):
    name, flags, chosen_by, one_input = "dump", (DUMP, MAP), DUMP, True

    def open(self) -> EngineInfo:
        self._dump, self._label = read_dump(self.settings["dump"], "the dump in memory", self.task.folder)
        manifest = self._dump.manifest
        name = f"dump {self._label}" if isinstance(self.settings["dump"], Path) else self._label
        maker = f" (made by {manifest['engine']})" if manifest.get("engine") else ""
        names = TapNames(self._label, self.settings["map"], by_value=True)
        return EngineInfo(name + maker, manifest.get("device") or "unknown", names=names)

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
        return [next(self._windows)]
