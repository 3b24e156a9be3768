"""Faults of the front end. Each sets one setting of our own front end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dumps.front_end import SAMPLE_RATE, FrontEndSpec
from dumps.reference.ops import FrontEnd
from parity.faults.fault import Clues, Fault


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


def _setting(
    name: str, says: str, when: Callable[[FrontEndSpec], object], reshapes: bool = False, **fields: Any
) -> Fault:
    """A fault with no value, which may set several fields."""
    return Fault(
        name,
        FrontEnd,
        says,
        lambda op, _, run: run(replace(op, spec=replace(op.spec, **fields))),
        when=lambda op: bool(when(op.spec)),
        reshapes=reshapes,
    )


def _is_short(op: FrontEnd) -> bool:
    return len(op.samples) + op.spec.frame < op.spec.at_least


def _offsets(op: FrontEnd, clues: Clues) -> list[int]:
    """Search a coarse grid, and then ever finer ones around the best, on the frames of the first seconds."""
    if clues.actual.shape != clues.expected.shape:
        return []
    samples = op.samples[: 3 * SAMPLE_RATE]

    def error(offset: int) -> float:
        rows = replace(op.spec, offset=offset, at_least=0)(np.pad(samples, (0, 2 * op.spec.frame)))
        kept = min(len(samples) // (op.spec.hop * op.spec.stride) + 1, len(clues.actual))
        return float(np.abs(rows[:kept] - clues.actual[:kept]).sum())

    best = 0
    for step, reach in ((20, 10), (4, 3), (1, 2)):
        best = min((best + step * count for count in range(-reach, reach + 1)), key=error)
    return [best] if best else []


def _lengths(op: FrontEnd, clues: Clues) -> list[int]:
    """Lengths of padded audio that give as many rows as the engine has."""
    spec, rows = op.spec, len(clues.actual)
    if rows <= len(clues.expected):
        return []
    exact = rows * spec.hop * spec.stride
    return list(
        dict.fromkeys([exact, *(round(exact / each) * each for each in (SAMPLE_RATE, SAMPLE_RATE // 10))])
    )


_CMVN_FORMS = {
    "scale-shift": "CMVN scales before it shifts, not after",
    "subtract": "CMVN subtracts its shift, and should add it",
    "divide": "CMVN divides by its scale, and should multiply",
    "own": "CMVN uses the clip's own mean and variance, not the stored ones",
}
_SYMMETRY = {True: "periodic", False: "symmetric"}
_SCALES = {"htk": "HTK", "slaney": "Slaney"}

FAULTS = [
    _field(
        "zero padding",
        "padding",
        lambda r: ["constant"] if r.padding else [],
        "the signal is padded with zeros, not by reflection",
        common=True,
    ),
    _field(
        "end padding",
        "end_padding",
        lambda r: ["constant"] if r.padding else [],
        "the end of the signal is padded with zeros, not by reflection",
        common=True,
    ),
    _field(
        "edge padding",
        "padding",
        lambda r: ["symmetric", "edge"] if r.padding else [],
        lambda op, v: (
            "the signal is padded with copies of its edge samples, not by reflection"
            if v == "edge"
            else "the reflection that pads the signal repeats the edge sample"
        ),
    ),
    Fault(
        "features padded",
        FrontEnd,
        "the spectrogram is padded with {v:.6g}, where upstream pads the audio with zeros",
        lambda op, value, run: run(replace(op, spec=replace(op.spec, fill=value))),
        when=_is_short,
        values=(0.0,),
        guess=lambda op, clues: [float(f"{clues.actual.flat[-1]:.7g}")],
        common=True,
    ),
    Fault(
        "audio not padded",
        FrontEnd,
        "the audio is not padded to {op.spec.at_least} samples",
        lambda op, _, run: run(replace(op, spec=replace(op.spec, at_least=0))),
        when=_is_short,
        reshapes=True,
    ),
    Fault(
        "audio padded",
        FrontEnd,
        "the audio is padded with zeros to {v} samples, and should not be",
        lambda op, length, run: run(replace(op, spec=replace(op.spec, at_least=length))),
        values=lambda op: [(max(len(op.samples), op.spec.at_least) // SAMPLE_RATE + 1) * SAMPLE_RATE],
        guess=_lengths,
        reshapes=True,
    ),
    _setting(
        "frames not centred",
        "the frames are not centred: the signal is not padded before it is cut into frames",
        lambda r: r.padding,
        reshapes=True,
        padding=None,
        extra_frames=0,
    ),
    _field(
        "frames centred",
        "padding",
        lambda r: [] if r.padding else ["reflect", "constant"],
        "the frames are centred by padding the signal, and should not be",
        reshapes=True,
    ),
    _setting(
        "edges not snipped",
        "the frames are those of Kaldi's snip_edges=false: centred between hops, with the edges mirrored",
        lambda r: True,
        reshapes=True,
        snip_edges=False,
        extra_frames=0,
    ),
    _field(
        "frame offset",
        "offset",
        _either(80),
        lambda op, v: f"every frame starts {abs(v)} samples {'late' if v > 0 else 'early'}",
        guess=_offsets,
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
        _either("hann", "hamming", "povey", "flat"),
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
        common=True,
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
    _field(
        "highest frequency",
        "high",
        _either(7600.0, 4000.0),
        "the mel filters end at {v:g} Hz, not {op.spec.high:g}",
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
        _either(1e-5, 1e-10, 1e-6, 1.0, 2.0**-24),
        "the floor under the logarithm is {v:g}, not {op.spec.log_floor:.3g}",
    ),
    _setting(
        "log floor added",
        "the floor under the logarithm is added, not taken as a minimum",
        lambda r: True,
        floor_added=True,
    ),
    _field(
        "logarithm base",
        "other_logarithm",
        _either(True),
        lambda op, v: (
            f"the logarithm is {'natural, not of base 10' if op.spec.decades else 'of base 10, not natural'}"
        ),
    ),
    _setting(
        "rescaling missing", "the log-mel is not rescaled by (x + 4) / 4", lambda r: r.decades, rescaled=False
    ),
    _field(
        "clamp by pieces",
        "clamp_frames",
        lambda r: [1, 100, 800, 3000] if r.decades else [],
        lambda op, v: (
            f"the log-mel is clamped below the maximum of each {f'{v} frames' if v > 1 else 'frame'}, not of all"
        ),
    ),
    _setting(
        "clamp before cut",
        "the log-mel is clamped below a maximum that includes the last frame, which is dropped",
        lambda r: r.decades,
        clamp_before_cut=True,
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
    _setting(
        "pre-emphasis of the signal",
        "pre-emphasis is applied to the whole signal, not to each frame after DC removal",
        lambda r: r.preemphasis,
        preemphasis_by_frame=False,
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
        "CMVN form",
        "cmvn_form",
        lambda r: [] if r.cmvn is None else list(_CMVN_FORMS),
        lambda op, v: _CMVN_FORMS[v],
    ),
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
    _setting(
        "LFR unpadded",
        "LFR keeps only whole windows, and pads neither end",
        lambda r: r.stack > 1,
        reshapes=True,
        stack_centred=False,
        stack_whole=True,
    ),
    _setting(
        "LFR order",
        "LFR joins its frames channel by channel, not one frame after another",
        lambda r: r.stack > 1,
        stack_by_channel=True,
    ),
    _field("dither", "dither", lambda r: [r.gain / 32768], "dither is on", provable=False),
]

MEASURED = [
    _setting(
        "FFT angles rounded",
        "the FFT's angles are rounded to float32 without being reduced to one turn",
        lambda r: r.fft & (r.fft - 1),
        fft_angles_rounded=True,
    ),
    _field(
        "hop length",
        "hop",
        _either(80, 128, 200, 256, 320),
        "frames are {v} samples apart, not {op.spec.hop}",
        reshapes=True,
    ),
    Fault(
        "frame length",
        FrontEnd,
        "the window and the FFT have {v} points, where upstream's have {op.spec.frame} and {op.spec.fft}",
        lambda op, size, run: run(replace(op, spec=replace(op.spec, frame=size, fft=size))),
        values=(512, 320, 1024),
        reshapes=True,
    ),
]
