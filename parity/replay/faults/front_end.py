"""Faults of the front end. Each sets one setting of our own front end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dumps.front_end import FrontEndSpec
from dumps.reference.ops import FrontEnd
from parity.replay.fault import Fault


def _field(
    name: str,
    field: str,
    values: Callable[[FrontEndSpec], Sequence[Any]],
    says: str | Callable[[Any, Any], str],
    fitted: bool = False,
    **more: Any,
) -> Fault:
    def wrong(op: FrontEnd) -> list[Any]:
        return [value for value in values(op.spec) if value != getattr(op.spec, field)]

    return Fault(
        name,
        FrontEnd,
        says,
        lambda op, value, run: run(replace(op, spec=replace(op.spec, **{field: value}))),
        when=lambda op: bool(wrong(op)),
        values=wrong,
        neutral=(lambda op: getattr(op.spec, field)) if fitted else None,
        **more,
    )


def _either(*choices: Any) -> Callable[[FrontEndSpec], Sequence[Any]]:
    return lambda spec: choices


_SYMMETRY = {True: "periodic", False: "symmetric"}
_SCALES = {"htk": "HTK", "slaney": "Slaney"}

FAULTS = [
    _field(
        "zero padding",
        "padding",
        lambda r: ["constant"] if r.padding else [],
        "the signal is padded with zeros, not by reflection",
    ),
    _field(
        "window symmetry",
        "periodic",
        _either(True, False),
        lambda op, v: f"the window is {_SYMMETRY[v]}, not {_SYMMETRY[not v]}",
    ),
    _field(
        "window shape",
        "window",
        _either("hann", "hamming", "povey"),
        "the window is {v}, not {op.spec.window}",
    ),
    _field(
        "mel scale",
        "mel_scale",
        _either(*_SCALES),
        lambda op, v: f"the mel scale is {_SCALES[v]}, not {_SCALES[op.spec.mel_scale]}",
    ),
    _field(
        "mel triangles",
        "triangles",
        _either("Hz", "mel"),
        "the mel triangles are linear in {v}, not in {op.spec.triangles}",
    ),
    _field(
        "filter area",
        "unit_area",
        _either(True, False),
        lambda op, v: f"the mel filters are {'' if v else 'not '}normalised to unit area",
    ),
    _field(
        "lowest frequency",
        "low",
        _either(0.0, 20.0),
        "the mel filters start at {v:g} Hz, not {op.spec.low:g}",
    ),
    _field("FFT size", "fft", _either(400, 512), "the FFT has {v} points, not {op.spec.fft}"),
    _field("magnitude spectrum", "power", _either(1.0), "the spectrum holds magnitudes, not power"),
    _field(
        "frame count",
        "extra_frames",
        lambda r: [0, -2] if r.extra_frames else [-1],
        lambda op, v: f"the front end makes one frame too {'many' if v > op.spec.extra_frames else 'few'}",
        reshapes=True,
    ),
    _field(
        "sample scale",
        "gain",
        _either(1.0, 32768.0),
        "samples are scaled by {v:.7g}, not {op.spec.gain:g}",
        fitted=True,
    ),
    _field(
        "log floor",
        "log_floor",
        _either(1e-5, 1e-10, 1e-6, 1.0),
        "the floor under the logarithm is {v:g}, not {op.spec.log_floor:.3g}",
    ),
    _field(
        "clamp missing",
        "decades",
        lambda r: [math.inf] if r.decades else [],
        "the log-mel is not clamped below its maximum",
    ),
    _field(
        "clamp range",
        "decades",
        lambda r: [7.0] if r.decades else [],
        "the log-mel is clamped {v:g} below its maximum, not {op.spec.decades:g}",
        fitted=True,
    ),
    _field(
        "pre-emphasis",
        "preemphasis",
        _either(0.0, 0.97),
        lambda op, v: f"pre-emphasis is {f'{v:g}, not {op.spec.preemphasis:g}' if v else 'missing'}",
        fitted=True,
    ),
    _field(
        "DC removal",
        "remove_dc",
        _either(True, False),
        lambda op, v: f"DC removal is {'applied, and should not be' if v else 'missing'}",
    ),
    _field("CMVN skipped", "cmvn_times", lambda r: [] if r.cmvn is None else [0], "CMVN is skipped"),
    _field("CMVN twice", "cmvn_times", lambda r: [] if r.cmvn is None else [2], "CMVN is applied twice"),
    _field(
        "LFR edges",
        "stack_edges",
        lambda r: ["constant"] if r.stack > 1 else [],
        "LFR pads the edge frames with zeros, not with copies",
    ),
    _field(
        "LFR offset",
        "stack_centred",
        lambda r: [False] if r.stack > 1 else [],
        "LFR has no left padding, so its rows start late",
    ),
    _field("dither", "dither", lambda r: [r.gain / 32768], "dither is on", provable=False),
]
