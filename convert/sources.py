"""From what the user typed to an open checkpoint."""

import os
import re
from pathlib import Path

from convert import seeded
from convert.checkpoint import Checkpoint, hub, lora, read_checkpoint
from convert.checkpoint.folders import is_weight_name
from convert.errors import ConvertError
from convert.models import architecture
from convert.planning import plan_model, recognise, restore_published_names

Source = str | os.PathLike[str]

HUB_PREFIX = "hf:"


def open_source(arch: str, source: Source | None = None, *, base: Source | None = None) -> Checkpoint:
    """Open a folder, a weight file, a hub id, "seeded" or "seeded-full"; by default, the published model.

    `base` supplies what a fine-tune lacks. The checkpoint's names and shapes are checked against `arch`.
    """
    return open_from(Path(), arch, source, base)


def open_from(folder: Path, arch: str, source: Source | None, base: Source | None = None) -> Checkpoint:
    """`open_source`, with relative paths taken from `folder`."""
    if arch != "auto":
        architecture(arch)
    label, path = _locate(folder, arch, source)
    checkpoint = read_checkpoint(path, label, None if base is None else open_from(folder, arch, base))
    if lora.is_adapter(checkpoint):
        lora.apply_to_base(checkpoint)
    if checkpoint.base:
        recognise(recognise(arch, checkpoint)[0], checkpoint.base)
    lora.merge(checkpoint)
    restore_published_names(arch, checkpoint)
    plan_model(arch, checkpoint)
    return checkpoint


def local_path(folder: Path, source: str) -> Path | None:
    """The file or folder that `source` names, if there is one."""
    path = folder / os.path.expanduser(source)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    return path if source and os.path.lexists(path) else None


def _locate(folder: Path, arch: str, source: Source | None) -> tuple[str, Path]:
    if source in (None, *seeded.SIZES) and arch == "auto":
        raise ConvertError(
            f"`auto` needs a checkpoint to look at, and {source} is none. Name the architecture."
        )
    if source is None:
        published = architecture(arch).published
        fix = "Pass a local copy with --model, or use `--model seeded` for random weights in the same layout."
        return published, hub.fetch(published, f"cannot fetch {published}", fix)
    if isinstance(source, str) and source in seeded.SIZES:
        return source, seeded.folder(arch, source)

    label = os.fspath(source)
    if path := local_path(folder, label):
        return label, path
    repository = label.removeprefix(HUB_PREFIX)
    parts = re.fullmatch(r"(\w[\w.-]*)/(\w[\w.-]*)", repository, re.ASCII)
    if not parts or not isinstance(source, str) or (repository == label and is_weight_name(parts[2])):
        raise ConvertError(
            f"{label or repr(label)} does not exist. Pass a folder, a weight file, a hub id (owner/name) or `seeded`."
        )
    if repository == label and os.path.isdir(folder / parts[1]):  # noqa: PTH112
        raise ConvertError(
            f"{label} does not exist in the folder {parts[1]}. "
            f"Correct the path, or write {HUB_PREFIX}{label} for the hub model of that name."
        )
    fix = "Check the name and the connection, or use `--model seeded` (SOURCE `seeded`) for random weights."
    return label, hub.fetch(
        repository, f"{label} is not a path here, and cannot be fetched from the hub", fix
    )
