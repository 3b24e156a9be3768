"""Mistakes in masks, padding, chunks and the count of rows."""

import numpy as np


def at_end(x, count, **how):
    """Rows are the last axis but one."""
    return np.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, count), (0, 0)], **how)


def mask(rule):
    return {"visible": lambda run, honest, query, key: honest(query, key) & rule(query, key)}


def padding_visible(run, honest, q, k, v):
    """As flash attention pads its keys and values."""
    return honest(q, at_end(k, -k.shape[1] % 256), at_end(v, -v.shape[1] % 256))


def padded_block(run, honest, name, x):
    """As in a batch: attention masks the padding, and the convolution does not."""
    run.rows = len(x)
    return honest(name, at_end(x, 20))[: len(x)]


def ragged(run, honest, mel):
    parts = [run.convolved(mel[None, at : at + run.chunk]) for at in range(0, len(mel), run.chunk)]
    return np.concatenate([at_end(part, parts[0].shape[1] - part.shape[1]) for part in parts])


def last_chunk(**how):
    return {"chunks": lambda run, honest, mel, size: honest(at_end(mel, -len(mel) % size, **how), size)}


def convolution_padding(form):
    return {"padded": lambda run, honest, x, widths: form(x, widths)}


def early(x, widths):
    before, after = widths[-2]
    return np.pad(x, [*widths[:-2], (before + 1, after - 1), (0, 0)])


def same(x, widths):
    """For a kernel of 3 and a stride of 2, TensorFlow pads the start of an axis only if its length is odd."""
    return np.pad(
        x, [(before * (size % 2), after) for size, (before, after) in zip(x.shape, widths, strict=True)]
    )


MISTAKES = {
    "causal-mask": mask(lambda query, key: key <= query),
    "attention-windows": mask(lambda query, key: query // 16 == key // 16),
    "sliding-window": mask(lambda query, key: abs(query - key) <= 20),
    "padding-visible": {"attention": padding_visible},
    "last-keys-hidden": mask(lambda query, key: key < key.max()),
    "causal-mask-off-by-one": {"visible": lambda run, honest, query, key: key <= query + 1},
    "fsmn-leak": {"block": padded_block, "visible": lambda run, honest, query, key: key < run.rows},
    "ragged-chunk": {"subsample": ragged},
    "chunk-padding-value": last_chunk(constant_values=-1.5),
    "chunk-padding-repeated": last_chunk(mode="edge"),
    "not-chunked": {"chunks": lambda run, honest, mel, size: mel[None]},
    "chunk-size": {"chunks": lambda run, honest, mel, size: honest(mel, size // 2)},
    "convolution-padding": convolution_padding(lambda x, widths: np.pad(x, widths, "reflect")),
    "convolution-shifted": convolution_padding(early),
    "same-padding": convolution_padding(same),
    "convolution-unpadded": convolution_padding(lambda x, widths: np.pad(x, [*widths[:-2], (0, 0), (0, 0)])),
    "padding-not-trimmed": {"kept rows": None},
    "padding-partly-trimmed": {"kept rows": lambda count: count + 1},
    "rows-lost": {"output": lambda x: x[:-2]},
    "rows-added": {"output": lambda x: at_end(x, 3)},
    "rows-zeroed": {"output": lambda x: at_end(x[:-2], 2)},
    "output-shifted": {"output": lambda x: np.concatenate([x[:1], x[:-1]])},
}
