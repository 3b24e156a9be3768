"""Holds the converter's reading of a checkpoint against upstream's, since a file is compared with the first."""

import json
from collections.abc import Callable

from convert import planning
from convert.checkpoint import Checkpoint
from convert.formats.stored import Mismatch
from dumps.loaders import audit
from parity import cache
from parity.tokens.stored import vocabulary_faults

_OURS = "; this is a fault in ggml-parity's converter"
_TOKENIZER = "taken on trust: the tokenizer, as transformers is not installed or cannot load the checkpoint's"


def converter_faults(
    arch: str, ours: Checkpoint, theirs: Callable[[], Checkpoint], identity: object
) -> tuple[list[Mismatch], list[str]]:
    """And what nothing of upstream's could check. Its loaders import torch, so the answer is cached."""
    plan = planning.plan_model(arch, ours)
    sources = {tensor.name: tensor.sources for tensor in plan.tensors}

    def compute() -> str:
        found = [*audit.weights(ours, theirs()), *audit.decoder_names(sources)]
        found += audit.settings(theirs(), plan.metadata)
        whole = planning.plan(arch, ours).metadata
        if whole.get("tokenizer.ggml.model") != "gpt2":  # SentencePiece itself has read it
            return json.dumps([found, []])
        tokenizer = audit.tokenizer(theirs(), arch)
        found += (
            [(each.name, each.message) for each in vocabulary_faults(whole, tokenizer)] if tokenizer else []
        )
        return json.dumps([found, [] if tokenizer else [_TOKENIZER]])

    with cache.Cache() as store:
        stored = store.text(
            cache.key(("convert", "dumps", "parity"), identity, sources, plan.metadata), compute
        )
    found, trusted = json.loads(stored)
    return [Mismatch(name, message + _OURS) for name, message in found], trusted
