"""The Python face of the engine: argument checks, Whisper's windows, and results by name."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from native import _engine
from native.errors import EngineError
from native.machine import thread_count

Taps = dict[str, NDArray[np.float32]]

# For each kind of input: its axes, the NumPy kinds accepted, the type passed on, and how to ask for it.
_INPUTS = {
    "samples": (1, "f", np.float32, "a vector of floats: mono, 16 kHz, full scale at 1"),
    "features": (2, "f", np.float32, "a [time, channels] matrix of floats"),
    "tokens": (1, "iu", np.int64, "a vector of integer ids"),
}


class Operation(NamedTuple):
    """The time and the floating-point operations spent in all nodes of one kind."""

    operation: str
    seconds: float
    flops: float


def load(
    path: str | os.PathLike[str],
    device: str = "cpu",
    threads: int | None = None,
    *,
    flash: bool = True,
    f16_sums: bool = True,
    kernels: str | None = None,
) -> "Encoder":
    """Load the encoder of a GGUF file.

    `device` is "cpu", "auto", "cuda", "vulkan", "metal" or a name from `devices()`. `threads` defaults to
    every usable core. `kernels` is "tuned" (the default on the CPU) or "stock" (plain ggml operations).
    With `f16_sums` off, a GPU whose flash attention sums in f16 gets manual attention, which is slower and exact.
    """
    return Encoder(
        _engine.Encoder(path, device, thread_count(threads), bool(flash), bool(f16_sums), kernels or "")
    )


class Encoder:
    """A loaded model; `load` makes one. Calls from several threads take turns."""

    def __init__(self, engine: _engine.Encoder) -> None:
        self._engine = engine
        #: The architecture, as the command line names it.
        self.arch = engine.arch
        #: Every tap in execution order; the last is the output.
        self.taps = tuple(engine.taps)
        #: The coarsest rounding applied to activations: "f32", "f16", "bf16" or "q8".
        self.precision = engine.precision
        self.device = engine.device
        self.on_cpu = engine.on_cpu
        self.kernels = engine.kernels
        #: False if flash attention was turned off, or the device does not support it for this model.
        self.flash = engine.flash
        #: Audio longer than this runs window by window; None if the model takes any length.
        self.window_samples = engine.window_samples or None

    @property
    def cpu_fallbacks(self) -> dict[str, int]:
        """The operations that the last run left on the CPU although the device is another, with counts."""
        return self._engine.cpu_fallbacks()

    def decoder_tokens(self, rows: int) -> int:
        """How many rows the model's decoder reads when the encoder gives `rows`."""
        if not 0 <= rows < 2**31:
            raise EngineError(f"{rows} is not a number of rows.")
        return self._engine.decoder_tokens(rows)

    def run(
        self,
        samples: ArrayLike | None = None,
        *,
        features: ArrayLike | None = None,
        tokens: ArrayLike | None = None,
        taps: Iterable[str] | None = None,
        **options: object,
    ) -> Taps:
        """Run one input, given as 16 kHz mono `samples`, as ready `features`, or as `tokens`.

        Returns the `taps` asked for, or the output alone. `options` are the architecture's, such as Qwen3-ASR's
        `attention` and SenseVoice's `language` and `itn`.
        """
        kind, value = _given(samples=samples, features=features, tokens=tokens)
        return self._run(kind, [value], taps, _options(options))[0]

    def run_batch(
        self,
        samples: Iterable[ArrayLike] | None = None,
        *,
        features: Iterable[ArrayLike] | None = None,
        tokens: Iterable[ArrayLike] | None = None,
        taps: Iterable[str] | None = None,
        **options: object,
    ) -> list[Taps]:
        """Run inputs of any lengths in one graph. Returns what `run` would for each."""
        kind, values = _given(samples=samples, features=features, tokens=tokens)
        return self._run(kind, values, taps, _options(options))

    def profile(
        self,
        samples: ArrayLike | None = None,
        *,
        features: ArrayLike | None = None,
        tokens: ArrayLike | None = None,
        taps: Iterable[str] | None = None,
        **options: object,
    ) -> list[Operation]:
        """Run as `run` does, one node at a time. Returns the time by operation, longest first."""
        kind, value = _given(samples=samples, features=features, tokens=tokens)
        names, chosen = self._names(taps), _options(options)
        totals: dict[str, Operation] = {}
        for _, inputs in self._windows(kind, [value]):
            for name, seconds, flops in self._engine.profile(inputs, names, chosen):
                before = totals.get(name, Operation(name, 0, 0))
                totals[name] = Operation(name, before.seconds + seconds, before.flops + flops)
        return sorted(totals.values(), key=lambda total: -total.seconds)

    def _run(
        self, kind: str, values: Iterable[ArrayLike], taps: Iterable[str] | None, options: dict[str, str]
    ) -> list[Taps]:
        names = self._names(taps)
        windows: dict[int, list[list[NDArray[np.float32]]]] = {}
        for owners, inputs in self._windows(kind, values):
            for owner, tensors in zip(owners, self._engine.run(inputs, names, options), strict=True):
                windows.setdefault(owner, []).append(tensors)
        return [
            {
                name: parts[0] if len(parts) == 1 else np.concatenate(parts)
                for name, *parts in zip(names, *utterance, strict=True)
            }
            for utterance in windows.values()
        ]

    def _windows(
        self, kind: str, values: Iterable[ArrayLike]
    ) -> Iterator[tuple[list[int], list[NDArray[Any]]]]:
        """One batch per window of time, with the number of the utterance that each piece belongs to."""
        arrays = [_array(kind, value) for value in values]
        if not arrays:
            raise EngineError("the batch is empty.")
        longest = max(map(len, arrays))
        step = self.window_samples if kind == "samples" and self.window_samples else longest
        for start in range(0, longest, step):
            owners = [i for i, array in enumerate(arrays) if len(array) > start]
            yield owners, [arrays[i][start : start + step] for i in owners]

    def _names(self, taps: Iterable[str] | None) -> list[str]:
        if taps is None:
            return [self.taps[-1]]
        return [taps] if isinstance(taps, str) else [str(tap) for tap in taps]


def _given(**inputs: Any) -> tuple[str, Any]:
    given = [(kind, value) for kind, value in inputs.items() if value is not None]
    if len(given) != 1:
        raise EngineError("pass exactly one of samples, features and tokens.")
    return given[0]


def _array(kind: str, value: ArrayLike) -> NDArray[Any]:
    axes, accepted, dtype, wanted = _INPUTS[kind]
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise EngineError(f"{kind} must be {wanted}: {error}") from None
    if array.size == 0:
        raise EngineError(f"the input is empty: there are no {kind}.")
    if array.ndim != axes or array.dtype.kind not in accepted:
        raise EngineError(f"{kind} must be {wanted}, not {array.dtype} of shape {list(array.shape)}.")
    with np.errstate(over="ignore"):
        array = np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])
    if not (finite := np.isfinite(array)).all():
        place = "sample" if kind == "samples" else "feature row"
        raise EngineError(f"{place} {np.argwhere(~finite)[0, 0]} is NaN or infinite.")
    return array


def _options(options: Mapping[str, object]) -> dict[str, str]:
    """As the engine spells them. One that is off says nothing."""
    return {name: "true" if value == 1 else str(value) for name, value in options.items() if value}
