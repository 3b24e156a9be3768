import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

class Encoder:
    arch: str
    taps: list[str]
    precision: str
    device: str
    on_cpu: bool
    kernels: str
    flash: bool
    window_samples: int
    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str,
        threads: int,
        flash: bool,
        f16_sums: bool,
        kernels: str,
        /,
    ) -> None: ...
    def cpu_fallbacks(self) -> dict[str, int]: ...
    def decoder_tokens(self, rows: int, /) -> int: ...
    def run(
        self, inputs: Sequence[NDArray[Any]], taps: Sequence[str], options: Mapping[str, str], /
    ) -> list[list[NDArray[np.float32]]]: ...
    def profile(
        self, inputs: Sequence[NDArray[Any]], taps: Sequence[str], options: Mapping[str, str], /
    ) -> list[tuple[str, float, float]]: ...

def devices() -> list[tuple[str, str, str, int, int]]: ...
def fma_peak(threads: int, precision: str, /) -> float: ...
def instruction_sets() -> list[str]: ...
def ggml_version() -> str: ...
