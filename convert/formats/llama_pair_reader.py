"""Finds and reads llama.cpp's two files for Qwen3-ASR: the text model, and the projector with the encoder."""

import contextlib
from pathlib import Path

from convert.checkpoint.containers import Array
from convert.errors import ConvertError
from convert.formats.gguf_reader import GgufFile, stated_architecture
from convert.formats.stored import StoredModel

# The parts, as a command's placeholders name them, and their general.architecture.
PROJECTOR, TEXT = "mmproj", "text_model"
ARCHITECTURES = {PROJECTOR: "clip", TEXT: "qwen3vl"}
PREFIX = "mmproj-"
KIND_KEYS = ("clip.audio.projector_type", "clip.projector_type")


def part_of(path: Path) -> str | None:
    """Which part a file is, if any. Only a projector's header is read whole, as it has no vocabulary."""
    if (stated := stated_architecture(path)) == ARCHITECTURES[TEXT]:
        return TEXT
    with contextlib.suppress(OSError, ConvertError):
        if stated == ARCHITECTURES[PROJECTOR] and "qwen3a" in map(GgufFile(path).metadata.get, KIND_KEYS):
            return PROJECTOR
    return None


def projector_beside(text: Path) -> Path:
    return text.with_name(PREFIX + text.name)


def parts(path: Path) -> dict[str, Path]:
    """The file and its partner: the one that llama.cpp's converter would name so, or else the only one there."""
    part = part_of(path) or PROJECTOR
    other = TEXT if part == PROJECTOR else PROJECTOR
    named = path.with_name(path.name.removeprefix(PREFIX) or "-") if other == TEXT else projector_beside(path)
    if part_of(named) == other:
        return {part: path, other: named}
    if named != path and named.is_file():
        GgufFile(named)  # which says what is wrong with a partner that is damaged
    beside = {each: part_of(each) for each in path.parent.glob("*.gguf")}
    # One that has a partner of its own name belongs to that.
    free = [
        each
        for each, kind in beside.items()
        if kind == other
        and (projector_beside(each) if kind == TEXT else each.parent / each.name.removeprefix(PREFIX))
        not in beside.keys() - {each}
    ]
    return {part: path, other: free[0]} if len(free) == 1 else {part: path}


class Pair(StoredModel):
    """Both files as one. Where their keys are the same, the text model's get a prefix."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.files = {part: GgufFile(each) for part, each in sorted(parts(path).items())}
        self._holders: dict[str, GgufFile] = {}
        for part, file in self.files.items():
            for key, value in file.metadata.items():
                name = f"{key} ({part})" if key in self.metadata else key
                self.metadata[name], self.value_types[name] = value, file.value_types[key]
            if shared := self.tensors.keys() & file.tensors.keys():
                raise ConvertError(f"{path} and its partner both hold {min(shared):.80}. Convert them again.")
            self.tensors |= file.tensors
            self._holders |= dict.fromkeys(file.tensors, file)

    def rows(self, name: str) -> Array:
        return self._holders[name].rows(name) if name in self._holders else super().rows(name)
