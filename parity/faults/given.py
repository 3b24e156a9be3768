"""The engine was given another input. That is tried before anything that reads it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dumps.front_end import SAMPLE_RATE
from dumps.reference.ops import Input, Lookup, Proceed
from parity.faults.fault import Clues, Fault
from parity.verdict.limits import as_rows

_EPSILON = 1e-7  # of the processors that normalise audio


def _is_floats(op: Input) -> bool:
    return op.x.is_floating_point()


def _is_samples(op: Input) -> bool:
    return op.name == "input_values"


def _raw(op: Input) -> Tensor | None:
    """The recording, if the model reads its samples and the processor has changed them."""
    if op.audio is None or op.audio.size != op.x.numel():
        return None
    raw = torch.tensor(op.audio, dtype=op.x.dtype).reshape(op.x.shape)
    return None if torch.equal(raw, op.x) else raw


def _normalised(x: Tensor) -> Tensor:
    return (x - x.mean()) / (x.var(correction=0) + _EPSILON).sqrt()


def _resized(op: Input, length: int, run: Proceed) -> Any:
    x = torch.nn.functional.pad(op.x if (raw := _raw(op)) is None else raw, (0, length - op.x.shape[-1]))
    return x if raw is None else _normalised(x)


def _lengths(op: Input, clues: Clues) -> list[int]:
    """Those that give as many frames as the engine has, the roundest first."""
    frames, own = len(as_rows(clues.actual)), len(as_rows(clues.expected))
    if clues.actual.shape[-1] != clues.expected.shape[-1]:
        frames, own = clues.actual.shape[-1], clues.expected.shape[-1]
    rough = op.x.shape[-1] * frames / own
    steps = (SAMPLE_RATE, SAMPLE_RATE // 10, 1024, 160)
    return [] if frames == own else list(dict.fromkeys(max(round(rough / each), 1) * each for each in steps))


def _other_ends(op: Input, how: tuple[str, int], run: Proceed) -> Any:
    (way, number), ids = how, op.x
    if way in ("first", "last"):
        return ids[..., number:] if way == "first" else ids[..., :-number]
    return torch.nn.functional.pad(ids, (1, 0) if way == "before" else (0, 1), value=number)


def _ends(op: Input, clues: Clues) -> list[tuple[str, int]]:
    actual = as_rows(clues.actual)
    if (more := len(actual) - len(as_rows(clues.expected))) <= 0:
        return [(end, -more) for end in ("first", "last") if more]
    lookup = next(each for each in clues.ops if isinstance(each, Lookup))
    table = lookup.context.parameters[lookup.table].numpy()
    alike = actual[[0, -1]] @ table.T / (np.linalg.norm(table, axis=1) + 1e-30)
    ids = [
        [*np.argsort(-each)[:2].tolist(), int(op.x.ravel()[at])]
        for each, at in zip(alike, (0, -1), strict=True)
    ]
    return [(way, id) for way, own in zip(("before", "after"), ids, strict=True) for id in own if more == 1]


def _ends_words(op: Input, how: tuple[str, int]) -> str:
    way, number = how
    if way in ("before", "after"):
        return f"the engine was given other tokens: {number} is added {way} the others"
    return f"the engine was given other tokens: the {way} {'is' if number == 1 else f'{number} are'} missing"


MEASURED = [
    Fault(
        "input not normalised",
        Input,
        "the input is the raw audio: the processor's normalisation to zero mean and unit variance is missing",
        lambda op, _, run: _raw(op),
        when=lambda op: _raw(op) is not None,
    ),
    Fault(
        "input normalised",
        Input,
        "the input is normalised to zero mean and unit variance, and should not be",
        lambda op, _, run: _normalised(op.x),
        when=lambda op: _is_floats(op) and bool(op.name.startswith("input_")),
    ),
    Fault(
        "input scaled",
        Input,
        "the input is scaled by {v:.7g}, or equally the first weights that read it",
        lambda op, factor, run: op.x * factor,
        when=lambda op: _is_floats(op) and op.name.startswith(("input_", "pixel_")),
        values=(32768.0, 1 / 32768, 255.0, 0.5, 0.1, 2.0),
        neutral=lambda op: 1.0,
    ),
    Fault(
        "input length",
        Input,
        lambda op, n: (
            f"the audio is {'cut' if n < op.x.shape[-1] else 'padded'} to {n} samples, from {op.x.shape[-1]}"
        ),
        _resized,
        when=_is_samples,
        values=(SAMPLE_RATE,),
        guess=_lengths,
        reshapes=True,
    ),
    Fault(
        "input tokens",
        Input,
        _ends_words,
        _other_ends,
        when=lambda op: not _is_floats(op),
        values=(("first", 1),),
        guess=_ends,
        reshapes=True,
    ),
]
