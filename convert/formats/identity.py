"""Tells a file of plainly another model from a faulty file of the right one."""

import re
from collections import defaultdict
from collections.abc import Iterable

from convert.errors import ConvertError
from convert.formats.stored import StoredModel
from convert.spec import Plan

_WIDTH = re.compile(r"\b(d_model|hidden_size|embedding_length|llm_dim|n_audio_state|n_text_state)$")
_DEPTH = re.compile(
    r"\b(n_layers|n_blocks|n_blocks_base|n_blocks_tp|tp_blocks|block_count|n_audio_layer|n_text_layer)$"
)
_IN_BLOCK = re.compile(r"(.*?)\.([0-9]{1,6})\.")


def refuse_another_model(plan: Plan, file: StoredModel, source: str | None) -> None:
    """Another width or depth counts only when the file's settings and its tensors both show it.

    One without the other is a converter's mistake, which the comparison names.
    """
    shapes = {tensor.name: tensor.shape for tensor in plan.tensors}
    ours, theirs = _stacks(shapes), _stacks(file.tensors)
    deeper = {len(theirs[stack]) - len(blocks) for stack, blocks in ours.items()}
    wider = False
    for blocks in ours.values():
        shared = [name for block in blocks.values() for name in block if name in file.tensors]
        wider |= 2 * sum(file.tensors[name].shape != shapes[name] for name in shared) > len(shared)

    for what, pattern in (("width", _WIDTH), ("depth", _DEPTH)):
        for key in filter(pattern.search, plan.metadata):
            found, expected = file.metadata.get(key), plan.metadata[key]
            if type(found) is not int or type(expected) is not int or found == expected:
                continue
            if wider if what == "width" else found - expected in deeper:
                named = f", which it records as {source:.200}," if source else ""
                raise ConvertError(
                    f"{file.path} is a model of another {what} than {plan.checkpoint.label} "
                    f"({key} is {found}, not {expected}), so name its own checkpoint{named} with --model."
                )


def _stacks(names: Iterable[str]) -> dict[str, dict[str, list[str]]]:
    """Stack -> block number -> the names in that block."""
    stacks: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        if match := _IN_BLOCK.match(name):
            stacks[match[1]][match[2]].append(name)
    return stacks
