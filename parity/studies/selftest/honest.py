"""Implementations that round differently and are right, so none may fail."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from dumps.format import Array
from dumps.reference.ops import Attention, Edit, Linear, Proceed
from parity.engines.ggml import Native
from parity.runs.run import task_of
from parity.studies.selftest.planting import Selftest, hand_set_gates
from parity.verdict.precision import Precision


@dataclass(frozen=True)
class Honest:
    variant: str
    precision: str
    passed: bool
    share: float  # of the limit, at the tap that comes nearest to it
    cosine_catches: bool  # false alarms of the hand-set gates
    allclose_catches: bool


def _shuffled_sums(op: Linear, run: Proceed) -> Any:
    order = torch.randperm(op.x.shape[-1], generator=torch.Generator().manual_seed(0))
    return run(replace(op, x=op.x[..., order], weight=op.weight[:, order]))


def _spelled_out(op: Attention, run: Proceed) -> Any:
    if op.whole_mask is not None:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return run(op)
    return torch.softmax(op.q @ op.k.transpose(-1, -2) * op.scale, dim=-1) @ op.v


def honest_runs(test: Selftest) -> Iterator[Honest]:
    def judged(variant: str, taps: dict[str, Array], precision: Precision) -> Honest:
        rows = test.replay(taps, precision).rows
        share = max(float("inf") if row.share is None else row.share for row in rows)
        passed = all(row.status == "pass" for row in rows)
        return Honest(variant, precision.name, passed, share, **hand_set_gates(taps, test.passes.truth))

    def upstream(*edits: Edit) -> dict[str, Array]:
        return test.passes.honest(test.passes.request, test.precision, edits).with_masks()

    yield judged(
        "upstream, products summed in another order", upstream(Edit(Linear, _shuffled_sums)), test.precision
    )
    yield judged(
        "upstream, another attention kernel", upstream(Edit(Attention, _spelled_out)), test.precision
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        taps = upstream()
    finally:
        torch.set_num_threads(threads)
    yield judged("upstream, another thread count", taps, test.precision)

    for kernels, flash in product(("tuned", "stock"), (True, False)) if test.file else ():
        ours = Native(kernels=kernels, flash=flash, threads=None if flash else 1)
        with ours.started(task_of(test.reference, test.file)) as engine:
            (dump,) = engine.run([test.clip.source])
        name = (
            f"our engine, {kernels} kernels, {'flash attention' if flash else 'manual attention, one thread'}"
        )
        yield judged(name, dump.tensors, Precision(engine.info.declared.name or "f32"))
