"""A model that reads token ids, as a runtime of language models runs it: it scores some rows, or pools them all."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dumps.errors import DumpError
from dumps.traced import nested
from dumps.traced.arrays import POOLED, SCORED
from dumps.upstream import require

Call = Callable[[nn.Module, Mapping[str, Tensor]], Any]
_AFTER = "pooling"  # the attribute that holds the modules after the model


def sentence_modules(listing: Path) -> tuple[nn.ModuleList, bool]:
    """What sentence-transformers runs after the model, short of a last normalisation; and whether there is one."""
    entries, found = json.loads(listing.read_bytes()), nn.ModuleList()
    kinds = [str(each["type"]).rpartition(".")[2] for each in entries]
    normalises = kinds[-1] == "Normalize"
    for entry, kind in list(zip(entries, kinds, strict=True))[1 : len(kinds) - normalises]:
        if kind not in ("Pooling", "Dense", "Normalize", "LayerNorm"):
            raise DumpError(
                f"{listing} names the module {kind}, which is not run here.\nBuild the model in a file of yours."
            )
        found.append(getattr(_modules(), kind).load(str(listing.parent / entry["path"])))
    return found, normalises


def last_token(width: int) -> nn.ModuleList:
    return nn.ModuleList([_modules().Pooling(width, "lasttoken")])


def _modules() -> Any:
    return require("sentence_transformers.sentence_transformer.modules", "sentence-transformers")


def embedding_of(model: nn.Module) -> Tensor | None:
    tables = [each.weight for each in model.modules() if isinstance(each, nn.Embedding)]
    named = getattr(model, "get_input_embeddings", None)
    return named().weight if named else max(tables, key=len, default=None)


def weights_in_use(model: Any, pooled: bool) -> dict[str, Tensor]:
    """An embedder has no use for the model's own head, or for BERT's pooler."""
    used = [model.base_model, getattr(model, _AFTER)] if pooled else [model]
    own = {id(each) for module in used for each in module.parameters()}
    return {
        name: each
        for name, each in model.named_parameters()
        if id(each) in own and not (pooled and "pooler." in name)
    }


def with_pooling(model: nn.Module, after: nn.ModuleList) -> None:
    model.add_module(_AFTER, after)


def as_a_runtime_runs_it(call: Call, keeps_rows: bool = False) -> Call:
    """It takes two more arguments. With `keeps_rows`, the model can be told which rows to score."""

    def run(module: Any, given: Mapping[str, Tensor]) -> Any:
        own = {name: each for name, each in given.items() if name not in (POOLED, SCORED)}
        if POOLED in given:
            rows = call(module.base_model, own)[0]
            features = {
                "token_embeddings": rows,
                "attention_mask": torch.ones(rows.shape[:2], dtype=torch.int64),
            }
            for each in getattr(module, _AFTER):
                features = each(features)
            return features["sentence_embedding"]
        if SCORED not in given:
            return call(module, own)
        result = call(module, own | ({"logits_to_keep": given[SCORED]} if keeps_rows else {}))
        logits = next(each for _, each in nested.leaves(result) if isinstance(each, Tensor))
        return logits if keeps_rows else logits[..., given[SCORED], :]

    return run
