"""Facts about the processor, for benchmarks and tests."""

from native import _engine
from native.machine import thread_count


def fma_peak(threads: int | None = None, precision: str = "f32") -> float:
    """The GFLOP/s that `threads` threads reach on multiply-adds alone: no product can be faster.

    They use the instruction that the products of an encoder with this `precision` do.
    """
    return _engine.fma_peak(thread_count(threads), precision)


def instruction_sets() -> list[str]:
    """The values of GGML_PARITY_ISA that this processor can run, slowest first."""
    return _engine.instruction_sets()
