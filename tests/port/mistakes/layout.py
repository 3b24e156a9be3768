"""The right numbers in the wrong order, and the wrong weights."""

import re


def matrix(change):
    """Of attention's output."""

    def weight(run, honest, name):
        return change(honest(name)) if re.search(r"attn.out(put)?\.weight", name) else honest(name)

    return {"weight": weight}


def renamed(names):
    pattern = "|".join(map(re.escape, names))
    return {"weight": lambda run, honest, name: honest(re.sub(pattern, lambda part: names[part[0]], name))}


def next_layer(run, honest, name, x):
    stack, _, number = name.rpartition(".")
    return honest(f"{stack}.{int(number) + 1}", x)


MISTAKES = {
    "weight-transposed": matrix(lambda w: w.T.reshape(w.shape)),
    "weight-scaled": matrix(lambda w: w * 1.001),
    "kernel-reversed": {"kernel": lambda kernel: kernel[..., ::-1]},
    "kernel-axes-swapped": {"kernel": lambda kernel: kernel.swapaxes(2, 3)},
    "q-and-k-swapped": {"attention": lambda run, honest, q, k, v: honest(k, q, v)},
    "heads-interleaved": {
        "split": lambda run, honest, x, heads: x.reshape(len(x), -1, heads).transpose(2, 0, 1),
        "joined": lambda run, honest, x: x.transpose(1, 2, 0).reshape(x.shape[1], -1),
    },
    "key-heads-tiled": {"shared": lambda run, honest, x, heads: x[[n % len(x) for n in range(heads)]]},
    "flatten-order": {"flatten": (0, 2, 1, 3)},
    "modules-swapped": renamed({"norm_attn": "norm_ffn", "norm_ffn": "norm_attn"}),
    "wrong-weights": renamed({"norm_attn": "norm_ffn"}),
    "layers-swapped": {"block": next_layer},
    "output-transposed": {"output": lambda x: x.T.reshape(x.shape)},
}
