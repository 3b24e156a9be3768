"""Reading checkpoints: named tensors and side files, as transformers, funasr and others save them.

Nothing in this folder knows a model's tensor names, so the references may read through it too.
"""

import copy
import dataclasses
import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from convert.checkpoint.containers import Array
from convert.checkpoint.containers import LazyTensor as LazyTensor
from convert.checkpoint.folders import WeightFiles, open_weights
from convert.checkpoint.side_files import (
    PATTERNS,
    SEEDED_MARKER,
    SideFiles,
    funasr_files,
    funasr_paths,
    read_json,
    read_yaml,
    with_contents,
)
from convert.errors import ConvertError
from convert.system.files import file_digest, unreadable

__all__ = ["Checkpoint", "ConvertError"]

# What DataParallel, torch.compile, FSDP and PEFT add to names.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|base_model\.model|base_layer)\.")
ESPNET_WHISPER = "encoder.encoders.conv1.weight"
# Where funasr's config names a file or a folder.
_FUNASR_PATHS = (
    ("frontend_conf", "cmvn_file"),
    ("tokenizer_conf", "bpemodel"),
    ("llm_conf", "init_param_path"),
)


@dataclass(frozen=True)
class Saved:
    """What the files hold, before anything is renamed, merged or completed. The reference starts from this."""

    path: Path  # as it was asked for: a folder or a file
    tensors: dict[str, LazyTensor]
    config: dict[str, Any]

    def beside(self, path: Path) -> "Saved":
        """With the tensors of another weight file."""
        return Saved(path, open_weights(path).container.tensors, self.config)


@dataclass(eq=False, repr=False)
class Checkpoint:
    label: str  # the source as the user typed it
    tensors: dict[str, LazyTensor]
    config: dict[str, Any]
    side: SideFiles
    weight_files: list[Path]
    base: "Checkpoint | None" = None
    notes: list[str] = field(default_factory=list)  # what was derived or borrowed, for the user to see
    _digest: str | None = None
    commit: str | None = None  # if it came from the hub
    saved: "Saved | None" = None
    maker: str | None = None  # the program that laid it out, if that is not upstream

    def __repr__(self) -> str:
        return f"<Checkpoint {self.label}: {len(self.tensors)} tensors>"

    @property
    def names(self) -> list[str]:
        return list(self.tensors)

    @property
    def sides(self) -> list[SideFiles]:
        """Its own side files, then those of its base."""
        return [self.side, *(self.base.sides if self.base else [])]

    @property
    def seeded(self) -> bool:
        return self.side_file(SEEDED_MARKER) is not None

    @property
    def files(self) -> list[Path]:
        inherited = self.base.files if self.base else []
        return list(dict.fromkeys([*self.weight_files, *self._side_files().values(), *inherited]))

    def lazy(self, name: str) -> LazyTensor:
        if name not in self.tensors:
            raise ConvertError(f"{self.label} lacks the tensor {name}. Pass a checkpoint of the whole model.")
        return self.tensors[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.lazy(name).shape

    def tensor(self, name: str) -> Array:
        """The values in their stored type, usually a read-only view of the file."""
        return self.lazy(name).read()

    def side_file(self, name: str) -> Path | None:
        return next(filter(None, (side.file(name) for side in self.sides)), None)

    def side_json(self, name: str) -> dict[str, Any] | None:
        path = self.side_file(name)
        return read_json(path) if path else None

    def funasr_name(self, section: str, key: str) -> str | None:
        """The side file or folder that configuration.json, or else config.yaml, gives as `section.key`."""
        for side in self.sides:
            for settings in (funasr_files(side), self.config):
                part = settings.get(section) if isinstance(settings, dict) else None
                if isinstance(part, dict) and (name := side.named(part.get(key))):
                    return name
        return None

    def cmvn_file(self) -> Path | None:
        """The Kaldi CMVN file. Like funasr, take an unnamed am.mvn only if there is no configuration.json."""
        if name := self.funasr_name("frontend_conf", "cmvn_file"):
            return self.side_file(name)
        unlisted = (side.file("am.mvn") for side in self.sides if not side.file("configuration.json"))
        return next(filter(None, unlisted), None)

    def digest(self) -> str:
        """SHA-256 of the tensors and side files. Their location and the weights' container do not enter."""
        if self._digest is None:
            state = hashlib.sha256()
            for name, tensor in sorted(self.tensors.items()):
                state.update(f"{name!a} {tensor.dtype} {tensor.shape}\n".encode())
                state.update(np.ascontiguousarray(tensor.read()).reshape(-1).view(np.uint8).data)
            for name, path in sorted(self._side_files().items()):
                state.update(f"{name!a} {file_digest(path)}\n".encode())
            self._digest = state.hexdigest()
        return self._digest

    def identity(self) -> list[object]:
        """All that a model is built from, as JSON. `digest` leaves out a pickle's config and some side files."""
        named = [self.funasr_name(*place) for place in _FUNASR_PATHS]
        patterns = with_contents(filter(None, named)) + [p for side in self.sides for p in funasr_paths(side)]
        sides = [
            {name: file_digest(path) for name, path in side.known([*PATTERNS, *patterns]).items()}
            for side in self.sides
        ]
        # The weight file's name decides between config.json and config.yaml.
        first = self.weight_files[0].name if self.weight_files else None
        return [self.digest(), first, repr(self.config.get("dims")), sides]

    def inherit(self, base: "Checkpoint") -> None:
        """Take from `base` the side files that this one lacks, and its config if this one has none."""
        self.base = base
        if not self.config:
            self.config = copy.deepcopy(base.config)
            self.note(f"the config is that of {base.label}")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def with_tensors(self, replaced: Mapping[str, LazyTensor]) -> "Checkpoint":
        """A view in which some tensors have other values."""
        return dataclasses.replace(self, tensors={**self.tensors, **replaced}, _digest=None)

    def rename(self, new_name: Callable[[str], str]) -> None:
        renamed: dict[str, LazyTensor] = {}
        for name, tensor in self.tensors.items():
            if renamed.setdefault(new_name(name), tensor) is not tensor:
                raise ConvertError(
                    f"{self.label} holds {new_name(name)} twice, under different prefixes. Save one model alone."
                )
        self.tensors = renamed

    def _side_files(self) -> dict[str, Path]:
        return {name: path for side in reversed(self.sides) for name, path in side.known().items()}


def read_checkpoint(path: Path, label: str) -> Checkpoint:
    """Open the files at `path`. `convert.open_source` goes on to merge adapters and complete the config."""
    try:
        weights = open_weights(path)
    except OSError as error:
        raise unreadable(path, error) from error
    container, side = weights.container, weights.side
    config = {"dims": container.dims} if container.dims is not None else _config(weights)
    checkpoint = Checkpoint(label, container.tensors, config, side, weights.files, notes=weights.notes)
    checkpoint.saved = Saved(path, dict(container.tensors), copy.deepcopy(config))
    checkpoint.maker = container.maker
    checkpoint.rename(lambda name: _WRAPPERS.sub("", name))
    return checkpoint


def _config(weights: WeightFiles) -> dict[str, Any]:
    if any(name.endswith(ESPNET_WHISPER) for name in weights.container.tensors):
        return {}  # its config.yaml is a training run's, with the whole vocabulary in it
    side = weights.side
    readers = {
        "config.json": read_json,
        side.named(funasr_files(side).get("config")) or "config.yaml": read_yaml,
    }
    funasr = ".pt" in weights.files[0].suffixes  # its pickles go with its YAML
    order = reversed(readers) if funasr else iter(readers)
    return next((readers[name](file) for name in order if (file := side.file(name))), {})
