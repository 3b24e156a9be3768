"""Holds the converter's reading of a checkpoint against upstream's, since a file is compared with the first."""

import json
from collections.abc import Callable

from convert import planning
from convert.checkpoint import Checkpoint
from convert.formats.stored import Mismatch
from dumps.loaders import audit
from parity import cache

_OURS = "; this is a fault in ggml-parity's converter"


def converter_faults(
    arch: str, ours: Checkpoint, theirs: Callable[[], Checkpoint], identity: object
) -> list[Mismatch]:
    """Upstream's loaders import torch, so the answer is cached."""
    plan = planning.plan_model(arch, ours)
    sources = {tensor.name: tensor.sources for tensor in plan.tensors}

    def compute() -> str:
        found = [*audit.weights(ours, theirs()), *audit.decoder_names(sources)]
        return json.dumps(found + list(audit.settings(theirs(), plan.metadata)))

    with cache.Cache() as store:
        stored = store.text(cache.key(("convert", "dumps"), identity, sources, plan.metadata), compute)
    return [Mismatch(name, message + _OURS) for name, message in json.loads(stored)]
