"""A wrong constant or formula, and steps that are left out, repeated or out of order."""

import math

import numpy as np
import scipy.special


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def activation(function):
    return {"activation": lambda run, honest, kind, x: function(x)}


def epsilon_outside(run, honest, x, epsilon):
    x = x if run.rms else x - x.mean(-1, keepdims=True)
    return x / (np.sqrt((x * x).mean(-1, keepdims=True)) + epsilon)


def unbiased(run, honest, x, epsilon):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, ddof=1, keepdims=True) + epsilon)


def in_residual(which, form):
    """`form(norm, branch, x)` takes the place of those residual connections whose norm's name has `which`."""

    def residual(run, honest, norm, branch, x):
        if which not in norm:
            return honest(norm, branch, x)
        return form(lambda x: run.norm(norm, x), branch, x)

    return {"residual": residual}


def parallel(run, honest, name, x):
    first, second = (run.norm(f"{name}.{norm}", x) for norm in run.norms)
    return x + run.attend(name, first) + run.feed_forward(name, second)


def bias_last(run, honest, name, x):
    if not name.endswith("fc2"):
        return honest(name, x)
    return honest(name, x + run.model.weight(name.replace("fc2", "fc1.bias")))


def fc1_bias_times(factor):
    return {"weight": lambda run, honest, name: honest(name) * factor if "fc1.bias" in name else honest(name)}


def scaled(where, factor):
    def change(x):
        x = x.copy()
        x[where] *= factor
        return x

    return change


def interleaved(waves):
    return [np.stack(waves, -1).reshape(len(waves[0]), -1)]


def running_on(run, honest, chunks, rows, width):
    return honest(1, chunks * rows, width).reshape(chunks, rows, width)


MISTAKES = {
    "norm-epsilon": {"epsilon": 1e-12},
    "epsilon-outside-the-root": {"standardised": epsilon_outside},
    "tanh-gelu": activation(tanh_gelu),
    "quick-gelu": activation(lambda x: x * scipy.special.expit(1.702 * x)),
    "activation": {
        "activation": lambda run, honest, kind, x: honest("gelu" if kind == "relu" else "relu", x)
    },
    "attention-scale-missing": {"scale": 1},
    "attention-scale-twice": {"scale": lambda scale: scale * scale},
    "attention-scale": {"scale": lambda scale: scale * 1.01},
    "softmax-axis": {"mix": lambda run, honest, scores, v: scipy.special.softmax(scores, 1) @ v},
    "bias-dropped": fc1_bias_times(0),
    "residual-dropped": in_residual("attn", lambda norm, branch, x: branch(norm(x))),
    "residual-added": {"compute": lambda run, honest, function, x: honest(function, x) + x},
    "input-scale": {"input scale": 1},
    "mean-not-removed": {"rms": True},
    "unbiased-variance": {"standardised": unbiased},
    "gain-plus-one": {"gain": lambda gain: 1 + gain},
    "fsmn-skip-dropped": {"memory": lambda run, honest, name, v: honest(name, v) - v},
    "fsmn-dropped": {"memory": lambda run, honest, name, v: v},
    "first-position": {"first position": lambda first: 1 - first},
    "sinusoids-interleaved": {"waves": interleaved},
    "cosines-first": {"waves": lambda waves: waves[::-1]},
    "sinusoid-base": {"timescale": 1000},
    "positions-run-on": {"chunk_positions": running_on},
    "sinusoid-rates": {"rate steps": lambda steps: steps + 1},
    "positions-recomputed": {"position_table": lambda run, honest, x: run.sinusoids(0, *x.shape)},
    "positions-missing": {"positions": 0},
    "positions-scaled": {"positions": lambda table: 2 * table},
    "norm-after-rope": {"normed_and_turned": lambda run, honest, name, x: run.norm(name, run.rope(x))},
    "rope-base": {"rope base": 10000},
    "rope-pairing": {"rope pairs": (np.s_[..., ::2], np.s_[..., 1::2])},
    "rope-missing": {"rope": lambda run, honest, x: x},
    "norm-skipped": in_residual("ffn", lambda norm, branch, x: x + branch(x)),
    "norm-twice": in_residual("attn", lambda norm, branch, x: x + branch(norm(norm(x)))),
    "norm-not-scaled": {"norm": lambda run, honest, name, x: run.standardised(x, run.epsilon)},
    "activation-skipped": activation(lambda x: x),
    "step-skipped": {"compute": lambda run, honest, function, x: x},
    "branch-skipped": in_residual("attn", lambda norm, branch, x: x),
    "activation-added": {
        "compute": lambda run, honest, function, x: run.activation("gelu", honest(function, x))
    },
    "bias-twice": fc1_bias_times(2),
    "bias-after-activation": fc1_bias_times(0) | {"linear": bias_last},
    "residual-from-norm": in_residual("", lambda norm, branch, x: norm(x) + branch(norm(x))),
    "post-norm": in_residual("", lambda norm, branch, x: norm(x + branch(x))),
    "parallel-branches": {"block": parallel},
    "logarithm-missing": {"log_softmax": lambda run, honest, x: run.math.softmax(x)},
    "output-scaled": {"output": lambda x: x * 1.001},
    "output-offset": {"output": lambda x: x + 0.01},
    "one-frame": {"output": scaled(np.s_[17], 1.001)},
    "one-channel": {"output": scaled(np.s_[:, 42], 1.001)},
    "one-nan": {"output": scaled(np.s_[17, 42], np.nan)},
    "one-head": {"heads": scaled(1, 0)},
}
