"""From a checkpoint to the plan of its file: recognise it, and account for every tensor."""

import numpy as np

from convert.checkpoint import Checkpoint
from convert.checkpoint.settings import Settings
from convert.errors import ConvertError
from convert.models import REGISTRY, architecture
from convert.spec import Naming, Plan, row_chunks


def recognise(arch: str, checkpoint: Checkpoint) -> tuple[str, Naming, str]:
    """The architecture, its naming and the prefix that the names have. `arch` is a name or "auto"."""
    if arch != "auto":
        architecture(arch)
    names = checkpoint.names
    for name, candidate in REGISTRY.items():
        for naming in candidate.namings:
            if (prefix := naming.prefix_in(names)) is None:
                continue
            if arch not in ("auto", name):
                raise ConvertError(
                    f"{checkpoint.label} is a {name} checkpoint, not {arch}. Use {name} as ARCH."
                )
            return name, naming, prefix
    wanted = " or ".join(REGISTRY) if arch == "auto" else arch
    raise ConvertError(
        f"{checkpoint.label} is not a whole {wanted} model: its tensors are named like "
        f"{', '.join(sorted(names)[:2]) or 'nothing'}. Pass a checkpoint in one of the published layouts."
    )


def restore_published_names(arch: str, checkpoint: Checkpoint) -> None:
    """Undo a prefix that a wrapping module added or a bare one left out, and a tied pair stored as its head."""
    _, naming, prefix = recognise(arch, checkpoint)
    if f".{prefix}".endswith(f".{naming.root}"):
        checkpoint.rename(lambda name: name.removeprefix(prefix.removesuffix(naming.root)))
    else:
        checkpoint.rename(lambda name: naming.root + name[len(prefix) :] if name.startswith(prefix) else name)
    if naming.head in checkpoint.tensors and naming.embedding not in checkpoint.tensors:
        checkpoint.tensors[naming.embedding] = checkpoint.tensors.pop(naming.head)


def plan_model(arch: str, checkpoint: Checkpoint) -> Plan:
    """The plan without its tokenizer. It reads no weights, and completes `checkpoint.config`."""
    arch, naming, _ = recognise(arch, checkpoint)
    result = Plan(arch, checkpoint, naming)
    REGISTRY[arch].model(result)
    known = (
        {source for tensor in result.tensors for source in tensor.sources} | result.dropped | {naming.head}
    )
    if unknown := sorted(set(checkpoint.names) - known):
        more = f" and {len(unknown) - 3} more" if len(unknown) > 3 else ""
        raise ConvertError(
            f"{checkpoint.label} holds {', '.join(unknown[:3])}{more}, for which {arch} has no place. "
            "If the model does not need them, save it without them."
        )
    return result


def plan(arch: str, checkpoint: Checkpoint) -> Plan:
    """Every tensor and metadata entry of the GGUF for this checkpoint."""
    result = plan_model(arch, checkpoint)
    _require_tied_head(checkpoint, result.naming)
    REGISTRY[result.arch].tokenizer(result)
    return result


@np.errstate(all="ignore")  # the writer names what is not finite
def _require_tied_head(checkpoint: Checkpoint, naming: Naming) -> None:
    if naming.head not in checkpoint.tensors:
        _refuse_retrained_embedding(checkpoint, naming)
        return
    head, embedding = checkpoint.tensor(naming.head), checkpoint.tensor(naming.embedding)
    if head.shape != embedding.shape or not all(
        np.array_equal(a.astype(np.float32), b.astype(np.float32), equal_nan=True)
        for a, b in zip(row_chunks(head), row_chunks(embedding), strict=True)
    ):
        raise ConvertError(
            f"{checkpoint.label}: {naming.head} differs from {naming.embedding}, and the GGUF layout has one "
            "tensor for both. Train with the two tied."
        )


def _refuse_retrained_embedding(checkpoint: Checkpoint, naming: Naming) -> None:
    """PEFT trains a copy of a module to save, and a head that was tied to it keeps the old values."""
    base = checkpoint.base
    embedding = naming.embedding
    if not (naming.head and base) or checkpoint.tensors[embedding] is base.tensors.get(embedding):
        return
    adapter = Settings.of(checkpoint, "adapter_config.json")
    if "embed_tokens" in str(adapter.values.get("modules_to_save")) and not adapter.values.get(
        "ensure_weight_tying"
    ):
        raise adapter.refuse(
            "modules_to_save",
            f"that unties embed_tokens from {naming.head}, and the converted file has one tensor for both. "
            "Train with ensure_weight_tying.",
        )
