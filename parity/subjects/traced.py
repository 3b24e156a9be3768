"""References whose taps are found by tracing: a transformers model, or a module of the user's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from convert.checkpoint import Checkpoint, lora
from convert.checkpoint.packed import refuse_packed
from convert.checkpoint.side_files import SideFiles
from convert.sources import local_path, read_source
from dumps.format import Array
from dumps.traced import arrays
from dumps.traced.table import UNTRACED
from dumps.traced.workspace import Workspace
from dumps.upstream import Architecture, NamedInput
from parity import plugins
from parity.errors import ParityError
from parity.inputs import audio, signals
from parity.inputs.arguments import Arguments
from parity.inputs.kinds import Inputs, Texts
from parity.progress import log
from parity.subjects.reference import Reference

if TYPE_CHECKING:
    from dumps.reference import HookedModel
    from dumps.traced.own_module import UserModule
    from dumps.traced.pretrained import Pretrained
    from dumps.traced.subject import Subject
    from parity.subjects.file import ModelFile

TRANSFORMERS = "transformers"
_DEFAULT_TOKENS = 32


def file_and_name(arch: str) -> tuple[Path, str] | None:
    file, _, name = arch.rpartition(":")
    return (Path(file), name) if file.endswith(".py") and name.isidentifier() else None


def is_traced(arch: str) -> bool:
    return (
        arch == TRANSFORMERS or bool(file_and_name(arch)) or arch in plugins.installed(plugins.ARCHITECTURES)
    )


def traced_architecture(arch: str) -> Architecture:
    def load(checkpoint: Checkpoint) -> NoReturn:
        raise ParityError(f"this needs a converter or an engine of ours, and {arch} has none.")

    name = f"{found[0].name}:{found[1]}" if (found := file_and_name(arch)) else arch
    return Architecture(name, UNTRACED, load, NamedInput())


def traced_reference(arch: str, source: str | None, folder: Path) -> Reference:
    if arch == TRANSFORMERS:
        return TransformersReference(traced_architecture(arch), source, folder=folder)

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


class TracedReference(Reference):
    @property
    def inputs(self) -> Inputs:
        return Arguments(self.architecture, self, self.folder)

    def arguments(self, **what: Any) -> Mapping[str, Array]:
        raise NotImplementedError

    def subject(self) -> Subject:
        raise NotImplementedError

    def hooked(self, file: ModelFile | None = None) -> HookedModel:
        if None not in self._hooked:
            log(f"loading the {self.architecture.name} reference")
            from dumps.traced.model import TracedModel

            self._hooked[None] = TracedModel(self.architecture, self.subject())
        return self._hooked[None]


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
        return self._own.subject

    def arguments(self, given: Mapping[str, Array] | None = None, **others: Any) -> Mapping[str, Array]:
        found = None if others else given or self._own.example
        if not found:
            lacks = "no processor for recordings or texts" if others else "no inputs of its own"
            raise ParityError(
                f"{self.architecture.name} has {lacks}.\n"
                "Pass its arrays as --input FILE.npz, or have it give the module and its inputs as a pair."
            )
        return found


class TransformersReference(TracedReference):
    @cached_property
    def checkpoint(self) -> Checkpoint:
        assert self.source
        checkpoint = read_source(self.folder, self.source)
        refuse_packed(checkpoint)
        if lora.is_adapter(checkpoint):
            raise ParityError(
                f"{checkpoint.label} is an adapter, which --arch transformers does not merge.\n"
                "Save the merged model, or load it in a file of yours and pass --arch FILE.py:NAME."
            )
        return checkpoint

    @cached_property
    def _model(self) -> Pretrained:
        checkpoint = self.checkpoint
        from dumps.traced.pretrained import Pretrained

        return Pretrained(checkpoint)

    def subject(self) -> Subject:
        return self._model.subject()

    def arguments(
        self,
        given: Mapping[str, Array] | None = None,
        samples: Array | None = None,
        text: str | None = None,
        tokens: int | None = None,
        **others: Any,
    ) -> Mapping[str, Array]:
        model = self._model
        from dumps.traced.pretrained import AUDIO_ARGUMENTS, IMAGE, TOKENS

        hears, reads = set(AUDIO_ARGUMENTS) & set(model.takes), TOKENS in model.takes
        if given:
            self._refuse([name for name in given if name not in model.takes])
        self._refuse([] if samples is None or hears else ["audio"])
        self._refuse([] if (text, tokens) == (None, None) or reads or model.has_decoder else ["text"])
        if text is None and tokens is None and model.has_tokenizer:
            text = Texts.bundled()

        def ids() -> Array:
            made_up = f"tokens:{tokens or _DEFAULT_TOKENS}"
            return (
                signals.make(made_up, lambda: model.vocabulary)[None] if text is None else model.tokens(text)
            )

        found = dict(given or {})
        if not given:
            if samples is not None or model.main in AUDIO_ARGUMENTS:
                samples = audio.decode(audio.SPEECH) if samples is None else samples
                found |= model.features(samples) | {arrays.AUDIO: samples}
            if model.main == IMAGE or (IMAGE in model.takes and hasattr(model.kind, "get_text_features")):
                found[IMAGE] = signals.picture(model.image_shape())
            if reads:
                found[TOKENS] = ids()
                found |= {arrays.TEXT: np.frombuffer(text.encode(), np.uint8)} if text else {}
        if not found:
            raise ParityError(
                f"no {model.main} can be made up for {self.source}.\nPass it with --input FILE.npz."
            )
        if model.has_decoder and not any(name.startswith("decoder_input") for name in found):
            found = model.with_decoder_input(found, found[TOKENS] if TOKENS in found else ids())
        return found

    def _refuse(self, untaken: list[str]) -> None:
        if untaken:
            takes = ", ".join(name for name in self._model.takes if name != "kwargs")
            raise ParityError(
                f"{self.source} takes no {untaken[0]}.\nIts arguments, for --input FILE.npz, are {takes}."
            )
