"""The reference: an architecture, a checkpoint and options. Each part is loaded when first used."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from convert.checkpoint import Checkpoint
from convert.formats.stored import Verification
from convert.sources import local_path, open_from
from dumps.upstream import Architecture, Options
from parity.inputs.kinds import Inputs, kind_of
from parity.models.recorded import open_recorded
from parity.progress import log

if TYPE_CHECKING:
    from dumps.reference import HookedModel
    from parity.models.file import ModelFile


@dataclass(eq=False)
class Reference:
    architecture: Architecture
    source: str | None = None  # by default, the published model
    base: str | None = None
    options: Options = field(default_factory=dict)  # those left out get their defaults
    folder: Path = Path()  # relative paths start here
    recorded_by: ModelFile | None = None  # with no `source`, this file may name one

    def __post_init__(self) -> None:
        self.options = {**self.architecture.defaults, **self.options}
        self._verified: dict[ModelFile, Verification] = {}
        self._hooked: dict[ModelFile | None, HookedModel] = {}

    @cached_property
    def checkpoint(self) -> Checkpoint:
        if self.source is None and self.recorded_by:
            return open_recorded(self.recorded_by, self.architecture.name, self.base, self.folder)
        return open_from(self.folder, self.architecture.name, self.source, self.base)

    @property
    def is_local(self) -> bool:
        return any(local_path(self.folder, source) for source in (self.source, self.base) if source)

    @property
    def inputs(self) -> Inputs:
        return kind_of(self.architecture)(self.architecture, lambda: self.checkpoint, self.folder)

    def identity(self) -> list[object]:
        """Everything that builds the reference, as JSON: what a cached result must be keyed by."""
        return [self.architecture.name, self._checkpoint_identity, dict(self.options)]

    @cached_property
    def _checkpoint_identity(self) -> list[object]:
        return self.checkpoint.identity()

    def verify(self, file: ModelFile) -> Verification:
        if file not in self._verified:
            self._verified[file] = file.format.verify(self.architecture.name, self.checkpoint, file.path)
        return self._verified[file]

    def hooked(self, file: ModelFile | None = None) -> HookedModel:
        """Upstream's model, with the checkpoint's weights rounded as `file` stores them. This imports torch."""
        if file and not self.verify(file).lossy:
            file = None
        if file not in self._hooked:
            log(f"loading the {self.architecture.name} reference")
            from dumps.reference import HookedModel

            weights = self.verify(file).stored if file else self.checkpoint
            self._hooked[file] = HookedModel(self.architecture, weights)
        return self._hooked[file]
