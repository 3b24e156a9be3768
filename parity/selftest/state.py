"""Faults that no single run shows: the result depends on the batch, the thread count or the last call."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dumps import Dump
from dumps.format import Array
from dumps.reference.ops import Edit, Result
from parity.engines import Engine, EngineInfo
from parity.runs import invariance
from parity.selftest.planting import Planting, Selftest, hand_set_gates, spread

_THREADS = 2
_FAULTS = {
    "batch company": invariance.BATCH,
    "thread count": invariance.THREADS,
    "previous call": invariance.PREVIOUS_CALL,
}


class _Moody(Engine):
    """Upstream's model, except that one layer's last frame is 1% off whenever `factor` is in play."""

    def __init__(self, test: Selftest, factor: str, layer: str, threads: int = _THREADS) -> None:
        self.info = EngineInfo("planted", batches=True, threads=threads)
        self._test, self._factor, self._layer = test, factor, layer
        self._calls = 0

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[Dump]:
        in_play = {
            invariance.BATCH: len(sources) > 1,
            invariance.THREADS: self.info.threads != _THREADS,
            invariance.PREVIOUS_CALL: self._calls > 0 and len(sources) == 1,
        }
        self._calls += 1

        def spoil(op: Result, run: object) -> object:
            value = op.value.clone()
            value[..., -1, :] *= 1.01
            return value

        edits = [Edit(Result, spoil, {(self._layer, Result, 0)})] if in_play[self._factor] else []
        judge = self._test.judge
        requests = (replace(judge.request, source=source, edits=edits) for source in sources)
        return [Dump(judge.honest(request, self._test.precision)) for request in requests]


def state_faults(test: Selftest, layers: int) -> Iterator[Planting]:
    """Run the sweep's own invariance checks on engines that have such a fault."""
    source = test.clip.source
    blocks = [tap for tap in test.judge.reference.taps if "block" in tap or "encoders" in tap]
    for fault, factor in _FAULTS.items():
        for layer in spread(blocks, layers):
            engine = _Moody(test, factor, layer)
            (baseline,) = engine.run([source])
            variants = invariance.swept(engine, source, source, lambda n: _Moody(test, factor, layer, n))  # noqa: B023
            changed = [variant for variant in variants if variant.first_difference(baseline)]
            taps = changed[0].dump.tensors if changed else baseline.tensors
            rows = test.replay(taps).rows
            first_bad = next((row for row in rows if row.status == "fail"), None)
            blamed = [variant.factor for variant in changed] if first_bad else []
            yield Planting(
                "batch and state",
                fault,
                layer,
                f"the result depends on {factor}",
                share=next(row.share or 0.0 for row in rows if row.name == layer),
                caught=first_bad is not None,
                located=first_bad is not None and first_bad.name == layer,
                cause=" and ".join(f"the result depends on {name}" for name in blamed) or None,
                right_cause=blamed == [factor],
                **hand_set_gates(baseline.tensors, test.judge.truth),  # they look at one run
            )
