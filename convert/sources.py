"""From what the user typed to an open checkpoint."""

import os
from pathlib import Path

from convert import seeded
from convert.checkpoint import Checkpoint, adapter_settings, hub, lora, read_checkpoint
from convert.checkpoint.folders import is_weight_name
from convert.checkpoint.packed import refuse_packed
from convert.errors import ConvertError
from convert.models import architecture, other_layouts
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
    checkpoint = _read(folder, arch, source)
    if base is not None:
        checkpoint.inherit(open_from(folder, arch, base))
    elif lora.is_adapter(checkpoint):
        adapter_settings.refuse_other_methods(checkpoint, alone=True)  # before a base is fetched for nothing
        checkpoint.inherit(_named_base(folder, arch, checkpoint))
    return _completed(arch, checkpoint)


def read_source(folder: Path, source: str) -> Checkpoint:
    """The files of a source as they are, whatever model they hold."""
    if source in seeded.SIZES:
        raise ConvertError(
            f"there is no `{source}` model but of our own architectures. Pass a folder or a hub id."
        )
    return _read(folder, "auto", source)


def _completed(arch: str, checkpoint: Checkpoint) -> Checkpoint:
    refuse_packed(checkpoint)
    lora.merge(checkpoint)
    other_layouts.translate(checkpoint)
    if checkpoint.base:
        recognise(recognise(arch, checkpoint)[0], checkpoint.base)
    restore_published_names(arch, checkpoint)
    plan_model(arch, checkpoint)
    return checkpoint


def _named_base(folder: Path, arch: str, adapter: Checkpoint) -> Checkpoint:
    config = adapter.side_json(adapter_settings.FILE) or {}
    named, revision = config.get("base_model_name_or_path"), config.get("revision")
    alone = f"{adapter.label} is a LoRA adapter alone. Give its base model with --base"
    if not isinstance(named, str) or not named or not named.isprintable():
        raise ConvertError(f"{alone}.")
    if isinstance(revision, str) and not local_path(folder, named):
        named += f"@{revision}"
    try:
        base = _read(folder, arch, Path(named) if named in seeded.SIZES else named)
        if lora.is_adapter(base):
            raise ConvertError("that is an adapter too.")
        _completed(arch, base)
    except ConvertError as error:
        raise ConvertError(
            f"{alone}, since the one that its config names, {named!r:.200}, failed: {error}"
        ) from error
    adapter.note(f"the base is {base.label}, which the adapter names; --base gives another")
    return base


def local_path(folder: Path, source: str) -> Path | None:
    """The file or folder that `source` names, if there is one."""
    path = folder / os.path.expanduser(source)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    return path if source and os.path.lexists(path) else None


def _read(folder: Path, arch: str, source: Source | None) -> Checkpoint:
    if source in (None, *seeded.SIZES) and arch == "auto":
        raise ConvertError(
            f"`auto` needs a checkpoint to look at, and {source} is none. Name the architecture."
        )
    if source is None:
        published = architecture(arch).published
        fix = "Pass a local copy with --model, or use `--model seeded` for random weights in the same layout."
        return _fetch(hub.Address(published), published, f"cannot fetch {published}", fix)
    if isinstance(source, str) and source in seeded.SIZES:
        return read_checkpoint(seeded.folder(arch, source), source)

    label = os.fspath(source)
    if path := local_path(folder, label):
        return read_checkpoint(path, label)
    text = label.removeprefix(HUB_PREFIX + "//").removeprefix(HUB_PREFIX)
    address, explicit = hub.Address.parse(text), text != label or hub.is_url(text)
    if not address or not isinstance(source, str) or (not explicit and is_weight_name(Path(text).name)):
        raise ConvertError(
            f"{label or repr(label)} does not exist. Pass a folder, a weight file, a hub id (owner/name) or `seeded`."
        )
    owner = address.repository.partition("/")[0]
    if not explicit and os.path.isdir(folder / owner):  # noqa: PTH112
        raise ConvertError(
            f"{label} does not exist in the folder {owner}. "
            f"Correct the path, or write {HUB_PREFIX}{label} for the hub model of that name."
        )
    label = f"{HUB_PREFIX}{address}" if hub.is_url(text) else label
    fix = "Check the name and the connection, or use `--model seeded` (SOURCE `seeded`) for random weights."
    return _fetch(address, label, f"{label} does not exist here, and cannot be fetched from the hub", fix)


def _fetch(address: hub.Address, label: str, failure: str, fix: str) -> Checkpoint:
    fetched = hub.fetch(address, failure, fix)
    checkpoint = read_checkpoint(fetched.path, label)
    checkpoint.commit = fetched.commit
    if fetched.unchecked:
        checkpoint.note(
            "the hub did not answer, so this is the copy that another program cached; it may lack side files"
        )
    return checkpoint
