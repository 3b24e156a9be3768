"""Random weights and small tokenizers for seeded checkpoints.

Upstream's classes give the names and shapes. The values come from integer arithmetic on a generator keyed by
the tensor's name, so they are the same on every processor and with any number of threads.
"""

import contextlib
import hashlib
import json
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from convert.checkpoint.containers import Array, numpy_type
from convert.models.bpe import BYTE_ALPHABET

Shapes = dict[str, tuple[int, ...]]

QUERY_KEY_GAIN = 1.8  # attention logits spread by its square, so that a few keys take most of the weight
OUTLIER_GAIN = 12.0
_WORDS = ("system", "user", "assistant", "language", " English", " the", " and", "ing", "##")


def shapes_of(build: Callable[[], Any], prefix: str = "") -> Shapes:
    """The state dict's shapes for a module, without allocating it."""
    import torch

    with contextlib.redirect_stdout(sys.stderr), torch.device("meta"):
        return {prefix + name: tuple(tensor.shape) for name, tensor in build().state_dict().items()}


def noise(name: str, shape: tuple[int, ...]) -> Array:
    """Nearly normal values of variance 1: the sum of four uniform 16-bit integers."""
    generator = np.random.PCG64(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little"))
    values = np.empty(math.prod(shape), np.float32)
    for start in range(0, values.size, 1 << 16):
        piece = values[start : start + (1 << 16)]
        piece[:] = generator.random_raw(piece.size).view(np.int16).reshape(4, -1).sum(axis=0, dtype=np.int32)
    values *= np.float32(math.sqrt(3) / 65536)
    return values.reshape(shape)


def row_means(values: Array) -> Array:
    """Means along the last axis, summed as integers so that the order of the sum cannot matter."""
    total = np.rint(values * np.float32(1 << 24)).astype(np.int64).sum(axis=-1, keepdims=True)
    return np.asarray(total / (values.shape[-1] << 24), np.float32)


def weights(
    shapes: Shapes, gains: Mapping[str, float], outliers: str, dtype: str = "float32"
) -> dict[str, Array]:
    """Values for every tensor, such that a layer keeps the scale of its input.

    Each expression of `gains` that is found in a name scales that tensor. Small gains on the layers that write
    to a residual stream keep its variance low, and only there does a norm's epsilon show. The layers that match
    `outliers` write far more into two channels than into the others, as trained models do.
    """
    result = {}
    for name, shape in shapes.items():
        values = noise(name, shape)
        if name.endswith("bias"):
            values *= np.float32(0.2)
        elif len(shape) == 1:
            values = 1 + np.float32(0.2) * values
        else:
            values /= np.float32(math.sqrt(math.prod(shape[1:])))
        if re.search(r"(fc2|w_2)\.weight", name):
            values -= row_means(values)  # or the activation's mean adds up until every frame looks the same
        if re.search(outliers, name):
            channels = [5, shape[0] - 19]
            values[channels] = (1, -1) if name.endswith("bias") else values[channels]
            values[channels] *= np.float32(OUTLIER_GAIN)
        values *= np.float32(math.prod(gain for pattern, gain in gains.items() if re.search(pattern, name)))
        result[name] = values.astype(numpy_type(dtype), copy=False)
    return result


def as_torch(tensors: Mapping[str, Array]) -> dict[str, Any]:
    import torch

    return {
        name: torch.from_numpy(a.view(np.int16)).view(torch.bfloat16)
        if a.dtype.name == "bfloat16"
        else torch.from_numpy(a)
        for name, a in tensors.items()
    }


def save_weights(path: Path, tensors: Mapping[str, Array], wrapper: str | None = None) -> None:
    """As safetensors or as a pickle, by the name of `path`."""
    import safetensors.torch
    import torch

    state = as_torch(tensors)
    try:
        if path.suffix == ".safetensors":
            safetensors.torch.save_file(state, path, metadata={"format": "pt"})
        else:
            torch.save({wrapper: state} if wrapper else state, path)
    except (RuntimeError, safetensors.SafetensorError) as error:  # how these two report a full disk
        raise OSError(str(error)) from error


def save_text(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="\n")


def save_json(path: Path, content: Mapping[str, Any]) -> None:
    save_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def save_tokenizer(
    folder: Path, added: Mapping[str, bool], settings: Mapping[str, Any], append: Sequence[str] = ()
) -> dict[str, int]:
    """A byte-level BPE of a few words, then `added` (token -> special). Returns every token's id.

    `append` are the tokens that tokenizer.json puts after each text.
    """
    tokens, merges = sorted(BYTE_ALPHABET), []
    for word in _WORDS:
        spelled = "".join(BYTE_ALPHABET[byte] for byte in word.encode())
        for end in range(2, len(spelled) + 1):
            if spelled[:end] not in tokens:
                tokens.append(spelled[:end])
                merges.append([spelled[: end - 1], spelled[end - 1]])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    ids = {token: index for index, token in enumerate([*tokens, *added])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    records = {
        ids[token]: {"content": token, **flags, "special": special} for token, special in added.items()
    }
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    first, second = ({"Sequence": {"id": part, "type_id": 0}} for part in "AB")
    ending = [{"SpecialToken": {"id": token, "type_id": 0}} for token in append]
    template = {"type": "TemplateProcessing", "single": [first, *ending], "pair": [first, second, *ending]}
    specials = {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in append}
    whole = {
        "version": "1.0",
        "added_tokens": [{"id": index, **record} for index, record in records.items()],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": byte_level,
        "post_processor": {**template, "special_tokens": specials},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
    save_json(folder / "tokenizer.json", whole)
    save_json(folder / "vocab.json", vocabulary)
    save_text(folder / "merges.txt", "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))
    save_json(folder / "tokenizer_config.json", {**settings, "added_tokens_decoder": records})
    return ids
