"""The reference: an architecture, a checkpoint and options. Each part is loaded when first used."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

import convert
from convert import seeded
from convert.checkpoint import Checkpoint
from convert.checkpoint.side_files import PATTERNS
from convert.formats.base import Format
from convert.formats.stored import Verification
from convert.sources import local_path, open_from
from convert.system.files import file_digest
from dumps import loaders
from dumps.format import Array
from dumps.upstream import Architecture, AudioInput, Options
from parity import cache
from parity.graph.arrangements import Derived, Pool
from parity.graph.binding import Binder
from parity.inputs.kinds import Inputs
from parity.inputs.registry import kind_of
from parity.progress import log, waiting
from parity.subjects.audit import converter_faults
from parity.subjects.file import ModelFile
from parity.subjects.recorded import open_recorded

if TYPE_CHECKING:
    from dumps.reference import HookedModel

_DIGESTS = "sha256"


@dataclass(eq=False)
class Reference:
    architecture: Architecture
    source: str | None = None  # by default, the published model
    base: str | None = None
    options: Options = field(default_factory=dict)  # those left out get their defaults
    folder: Path = Path()  # relative paths start here
    recorded_by: ModelFile | None = None  # with no `source`, this file may name one

    cacheable = True  # `identity` covers all the code that it runs

    def __post_init__(self) -> None:
        self.options = {**self.architecture.defaults, **self.options}
        self._verified: dict[ModelFile, Verification] = {}
        self._binders: dict[HookedModel, Binder] = {}
        self._hooked: dict[ModelFile | None, HookedModel] = {}

    @cached_property
    def checkpoint(self) -> Checkpoint:
        if self.source is None and self.recorded_by:
            return open_recorded(self.recorded_by, self.architecture.name, self.base, self.folder)
        return open_from(self.folder, self.architecture.name, self.source, self.base)

    @cached_property
    def upstream(self) -> Checkpoint:
        """The source as upstream's loaders read it. `checkpoint` is the converter's reading."""
        return loaders.read(self.checkpoint)

    @property
    def is_local(self) -> bool:
        return any(local_path(self.folder, source) for source in (self.source, self.base) if source)

    @property
    def inputs(self) -> Inputs:
        return kind_of(self.architecture)(
            self.architecture, lambda: self.checkpoint, self.folder, self._window
        )

    def _window(self) -> int | None:
        """An engine that runs on a file alone needs no checkpoint, so then the file says."""
        declared, file = self.architecture.input, self.recorded_by if self.source is None else None
        if not isinstance(declared, AudioInput) or declared.window_of is None:
            return None
        return declared.window_of(file.format.open(file.path).tensors if file else self.checkpoint.tensors)

    def identity(self) -> list[object]:
        """Everything that builds the reference, as JSON: what a cached result must be keyed by."""
        return [self.architecture.name, self._checkpoint_identity, dict(self.options)]

    @cached_property
    def _checkpoint_identity(self) -> list[object]:
        return self.checkpoint.identity()

    def files(self) -> list[Path]:
        """The user's own files that it has been built from, so far."""
        found, checkpoint = list[Path](), cast("Checkpoint | None", self.checkpoint)
        while checkpoint:
            if local_path(self.folder, checkpoint.label) and checkpoint.label not in seeded.SIZES:
                found += [*checkpoint.weight_files, *checkpoint.side.known(PATTERNS).values()]
            checkpoint = checkpoint.base
        return found

    def unreached(self, sources: Iterable[Array]) -> dict[str, str]:
        """Each feature of the model that none of these inputs shows, and what would."""
        return {}

    def binder(
        self, model: HookedModel, source: Callable[[], Array], options: Options | None = None
    ) -> Binder:
        """`source` serves to see what upstream computes of its weights, if that is ever asked."""
        from dumps.reference import Pass
        from dumps.reference.dispatched import constants_of, stored_values

        def derive() -> Derived:
            with waiting("finding what upstream computes from its weights"):
                found = constants_of(
                    model.on(given := source()), Pass(given, self.options if options is None else options)
                )
            return Derived(found.tensors, sorted(found.factors))

        if model not in self._binders:
            tensors = {
                name: each
                for name, each in model.tensors.items()
                if each.is_floating_point() and each.numel()
            }
            shapes = {name: tuple(each.shape) for name, each in tensors.items()}
            self._binders[model] = Binder(Pool(shapes, lambda name: stored_values(tensors[name]), derive))
        return self._binders[model]

    def require_usual_decoder(self) -> None:
        """Upstream's decoder is built with its head tied to its embedding, and a whole plan refuses any other."""
        convert.plan(self.architecture.name, self.checkpoint)

    def convert(self, format: Format, type: str, store: cache.Cache) -> ModelFile:
        """The checkpoint as a file, which is kept in the cache."""
        name = f"model{format.suffix}"

        def digests(folder: Path) -> bytes:
            files = sorted(file for file in folder.iterdir() if file.is_file() and file.name != _DIGESTS)
            return "".join(f"{file_digest(file)}  {file.name}\n" for file in files).encode()

        def fill(folder: Path) -> None:
            convert.convert(
                self.architecture.name, self.checkpoint, folder / name, type=type, format=format.name
            )
            (folder / _DIGESTS).write_bytes(digests(folder))

        def sound(folder: Path) -> bool:
            return (folder / _DIGESTS).is_file() and (folder / _DIGESTS).read_bytes() == digests(folder)

        key = cache.key(("convert",), self.identity(), self.checkpoint.label, format.name, type)
        with waiting("preparing the model file"):
            return ModelFile(format, store.folder(key, fill, sound) / name)

    def verify(self, file: ModelFile) -> Verification:
        if file not in self._verified:
            name = self.architecture.name
            with waiting("checking the model file against the checkpoint"):
                found = file.format.verify(name, self.checkpoint, file.path)
            faults, notes = converter_faults(
                name, self.checkpoint, lambda: self.upstream, self._checkpoint_identity
            )
            self._verified[file] = replace(
                found, problems=faults + found.problems, notes=(*found.notes, *notes)
            )
        return self._verified[file]

    def weights(self, file: ModelFile | None = None) -> Checkpoint:
        """Upstream's reading of the source, with the weights rounded as `file` stores them."""
        stored = self.verify(file).stored.tensors if file else {}
        rounded = {name for name, each in stored.items() if each is not self.checkpoint.tensors.get(name)}
        return self.upstream.with_tensors(
            {name: stored[name] for name in rounded & self.upstream.tensors.keys()}
        )

    def hooked(self, file: ModelFile | None = None) -> HookedModel:
        """Upstream's model, with the checkpoint's weights rounded as `file` stores them. This imports torch."""
        if file and not self.verify(file).lossy:
            file = None
        if file not in self._hooked:
            log(f"loading the {self.architecture.name} reference")
            from dumps.traced.named import NamedModel

            self._hooked[file] = NamedModel(self.architecture, self.weights(file))
        return self._hooked[file]
