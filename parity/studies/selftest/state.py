"""Faults that no single run shows: the result depends on the batch, the thread count or the last call."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dumps import Dump
from dumps.format import Array
from dumps.reference.ops import Edit, Result
from parity.engines.base import THREADS, Engine, EngineInfo
from parity.runs import invariance
from parity.runs.run import Session, task_of
from parity.studies.selftest.places import spread
from parity.studies.selftest.planting import Planting, Selftest, hand_set_gates
from parity.verdict.result import depends_on

_THREADS = 2
_FAULTS = {
    "batch company": invariance.BATCH,
    "thread count": invariance.THREADS,
    "previous call": invariance.PREVIOUS_CALL,
}


class _Unsteady(Engine):
    """Upstream's model, except that one layer's last frame is 1% off whenever `factor` is in play."""

    flags = (THREADS,)

    def __init__(self, test: Selftest, factor: str, layer: str) -> None:
        super().__init__(threads=_THREADS)
        self._test, self._factor, self._layer = test, factor, layer

    def open(self) -> EngineInfo:
        self._calls = 0
        return EngineInfo("planted", batches=True, threads=self.settings["threads"])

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

        passes = self._test.passes
        if not in_play[self._factor]:
            return [Dump(self._test.honest) for _ in sources]  # every source is the selftest's clip
        request = replace(passes.request, edits=[Edit(Result, spoil, {(self._layer, Result, 0)})])
        return [Dump(passes.honest(request, self._test.precision).with_masks())] * len(sources)


def state_faults(test: Selftest, layers: int) -> Iterator[Planting]:
    """Put engines that have such a fault through the sweep's own invariance checks."""
    blocks = list(filter(test.passes.model.architecture.taps.ends_block, test.passes.model.taps))
    for fault, factor in _FAULTS.items():
        for layer in spread(blocks, layers):
            with _Unsteady(test, factor, layer).started(task_of(test.reference, test.file)) as engine:
                cases = list(
                    invariance.invariance_cases(Session(engine, test.against()), test.clip, test.clip)
                )
            failed = [case for case in cases if case.failed]
            blamed = [problem for case in failed for problem in case.problems]
            planted = depends_on(layer, factor)
            yield Planting(
                "batch and state",
                fault,
                layer,
                planted.message,
                share=max(row.share or 0.0 for case in cases for row in case.rows if row.name == layer),
                caught=bool(failed),
                located=[case.first_bad and case.first_bad.name for case in failed] == [layer],
                cause=" and ".join(problem.message for problem in blamed) or None,
                right_cause=blamed == [planted],
                input=None,
                **hand_set_gates(test.honest, test.passes.truth),  # they look at one run
            )
