"""References whose taps are found by tracing: a transformers model, or a module of the user's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from convert.checkpoint import Checkpoint
from convert.checkpoint.side_files import SideFiles
from convert.sources import local_path
from dumps.format import Array
from dumps.traced.table import UNTRACED
from dumps.traced.workspace import Workspace
from dumps.upstream import Architecture, NamedInput
from parity import plugins
from parity.errors import ParityError
from parity.inputs import signals
from parity.subjects.reference import Reference
from parity.subjects.traced_base import TracedReference
from parity.subjects.transformers import Asked, TransformersReference

if TYPE_CHECKING:
    from dumps.traced.own_module import UserModule
    from dumps.traced.subject import Subject
    from parity.subjects.file import ModelFile

TRANSFORMERS = "transformers"


def file_and_name(arch: str) -> tuple[Path, str] | None:
    file, _, name = arch.rpartition(":")
    return (Path(file), name) if file.endswith(".py") and name.isidentifier() else None


def is_traced(arch: str) -> bool:
    return (
        arch == TRANSFORMERS or bool(file_and_name(arch)) or arch in plugins.installed(plugins.ARCHITECTURES)
    )


def traced_architecture(arch: str) -> Architecture:
    def load(checkpoint: Checkpoint) -> NoReturn:
        raise ParityError(
            f"this needs a converter or an engine of ours, and {arch} has none.\n"
            "Judge your own port, with parity run --capture, --command or --dump."
        )

    name = f"{found[0].name}:{found[1]}" if (found := file_and_name(arch)) else arch
    return Architecture(name, UNTRACED, load, NamedInput())


def traced_reference(
    arch: str, source: str | None, folder: Path, file: ModelFile | None, asked: Asked
) -> Reference:
    if arch == TRANSFORMERS:
        return TransformersReference(
            traced_architecture(arch), source, folder=folder, recorded_by=file, asked=asked
        )

    found, beside = file_and_name(arch), folder / source if source and (folder / source).exists() else None
    if found and not (folder / found[0]).is_file():
        raise ParityError(
            f"{folder / found[0]} does not exist.\nName a Python file, and a module or a function in it."
        )
    workspace = Workspace(folder / found[0], filter(None, [folder, beside])) if found else None

    def build() -> UserModule:
        from dumps.traced.own_module import UserModule

        given = str(beside) if beside else source
        if found and workspace:
            return UserModule.in_file(workspace, found[1], arch, given)
        return UserModule.built(plugins.installed(plugins.ARCHITECTURES)[arch].load, arch, given)

    return OwnReference(traced_architecture(arch), source, folder=folder, build=build, workspace=workspace)


@dataclass(eq=False, kw_only=True)
class OwnReference(TracedReference):
    build: Callable[[], UserModule]
    workspace: Workspace | None = None  # of the file that it is built in

    cacheable = False  # its code may import or read anything

    @cached_property
    def _own(self) -> UserModule:
        return self.build()

    @cached_property
    def checkpoint(self) -> Checkpoint:
        label = " from ".join(filter(None, [type(self._own.subject.module).__name__, self.source]))
        return Checkpoint(label, self._own.stored, {}, SideFiles([]), [])

    @property
    def is_local(self) -> bool:
        """Its weights cannot be looked at without running its code."""
        return False

    def identity(self) -> list[object]:
        return []

    def files(self) -> list[Path]:
        named = local_path(self.folder, self.source or "")
        own = [named] if named and named.is_file() else []
        return own + (self.workspace.files if self._own and self.workspace else [])

    def subject(self) -> Subject:
        from dumps.traced.text_model import as_a_runtime_runs_it

        return replace(self._own.subject, call=as_a_runtime_runs_it(self._own.subject.call))

    @property
    def ids_argument(self) -> str | None:
        ((name, value), *others) = (self._own.example or {"": np.zeros(0)}).items()
        return (
            name
            if value.dtype.kind == "i"
            and value.size == value.shape[-1]
            and not others
            and self.embedding_shape()
            else None
        )

    def sweep(self) -> list[tuple[str, int]]:
        if not self.ids_argument:
            raise ParityError(
                f"no inputs can be made up for {self.architecture.name}, which does not take one row of token ids.\n"
                "Pass inputs of several lengths as --input, in place of --sweep."
            )
        longest = (self._own.example or {})[self.ids_argument].size
        return [("tokens", length) for length in sorted({*self.lengths(), longest}) if length <= longest]

    def arguments(self, given: Mapping[str, Array] | None = None, **others: Any) -> Mapping[str, Array]:
        found = None if others else given or self._own.example
        if (tokens := others.get("tokens")) and (name := self.ids_argument):
            example = (self._own.example or {})[name]
            ids = signals.make(f"tokens:{tokens}", lambda: self.embedding_shape()[0])
            found = {name: ids.reshape(*example.shape[:-1], -1).astype(example.dtype)}
        if not found:
            lacks = "no processor for recordings or texts" if others else "no inputs of its own"
            raise ParityError(
                f"{self.architecture.name} has {lacks}.\n"
                "Pass its arrays as --input FILE.npz, or have it give the module and its inputs as a pair."
            )
        return found
