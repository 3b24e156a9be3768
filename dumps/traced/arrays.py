"""A traced model's input: several named arrays, held in one record so that it travels as any other input does."""

from collections.abc import Mapping

import numpy as np

from dumps.format import Array

# What the arguments were made from. An engine may want these, and the model never gets them.
AUDIO, TEXT = ".audio", ".text"
# How a runtime runs a text model: the places whose logits it computes, or that it pools. No engine gets these.
SCORED, POOLED = "scored_rows", "pooled"


def packed(arrays: Mapping[str, Array]) -> Array:
    record = np.zeros(1, [(name, arrays[name].dtype, arrays[name].shape) for name in sorted(arrays)])
    for name, value in arrays.items():
        record[name][0] = value
    return record


def unpacked(source: Array) -> dict[str, Array]:
    return {name: np.array(source[name][0]) for name in source.dtype.names or ()}


def arguments(source: Array) -> dict[str, Array]:
    return {name: value for name, value in unpacked(source).items() if name not in (AUDIO, TEXT)}
