"""A source as upstream's own loaders read it, with none of the converter's merging, renaming or defaults.

The two share only the readers of weight files and of JSON and YAML.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections import Counter
from typing import TYPE_CHECKING, Any

from dumps.loaders import adapters, configs

if TYPE_CHECKING:
    from convert.checkpoint import Checkpoint, LazyTensor

_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "base_layer"}
_HEAD = re.compile(r"(.*\.)?(lm_head|proj_out)\.weight")


def trusted(checkpoint: Checkpoint) -> list[str]:
    """The parts of a source for which upstream has no loader."""
    own = [f"the converter's reading of {checkpoint.maker}'s layout"] if checkpoint.maker else []
    return own + (trusted(checkpoint.base) if checkpoint.base else [])


def read(checkpoint: Checkpoint) -> Checkpoint:
    """Upstream's tensors, each read on demand, and its config, starting again from what the files hold."""
    if checkpoint.maker or checkpoint.saved is None:
        return checkpoint
    base = read(checkpoint.base) if checkpoint.base else None
    saved = configs.as_funasr_resolves(checkpoint)
    config = configs.completed(saved.config, base.config if base else {})
    tensors: dict[str, Any] = {_unwrapped(name): tensor for name, tensor in saved.tensors.items()}
    tensors = adapters.merged(checkpoint, tensors, base, config)
    tensors = _prefixed_like(checkpoint, tensors)
    if base and not any(name.startswith("llm.") for name in tensors):  # funasr's trainer left it out
        tensors |= {name: tensor for name, tensor in base.tensors.items() if name.startswith("llm.")}
    return dataclasses.replace(checkpoint, tensors=tensors, config=config, base=base, _digest=None)


def _unwrapped(name: str) -> str:
    parts = f".{name}".replace(".base_model.model.", ".").split(".")[1:]
    return ".".join(part for part in parts if part not in _WRAPPERS)


def _prefixed_like(checkpoint: Checkpoint, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """A loader adds or drops one prefix for the whole model. Use that of `checkpoint`, so that the two compare."""
    theirs = {id(tensor): name.split(".") for name, tensor in checkpoint.tensors.items()}
    swaps = Counter[tuple[str, str]]()
    for name, tensor in tensors.items():
        if other := theirs.get(id(tensor)):
            own = name.split(".")
            shared = len(os.path.commonprefix([own[::-1], other[::-1]]))  # noqa: RUF071 (lists, not paths)
            old, new = ("".join(f"{part}." for part in each[: len(each) - shared]) for each in (own, other))
            swaps[old, new] += 1
    old, new = max(swaps, key=lambda swap: swaps[swap], default=("", ""))
    renamed = {name: new + name.removeprefix(old) for name in tensors if name.startswith(old)}
    found = {
        renamed.get(name, name) if name not in checkpoint.tensors else name: t for name, t in tensors.items()
    }
    # Of a tied pair, either may be the one that was saved.
    head = next((name for name in found if _HEAD.fullmatch(name)), None)
    table = next((name for name in checkpoint.tensors if name.endswith("embed_tokens.weight")), None)
    if head and table and table not in found:
        found[table] = found.pop(head)
    return found
