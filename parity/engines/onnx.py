"""A text encoder on ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dumps import Dump
from parity.engines import Engine, EngineInfo
from parity.engines.child import Child
from parity.engines.ggml import refusals

if TYPE_CHECKING:
    from dumps.format import Array
    from parity.jobs.job import Job
    from parity.models.model import Model


class _Host:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        with refusals():
            import native.onnx

            self._encoder = native.onnx.load(path, **settings)
        self._threads = settings["threads"]

    def info(self) -> EngineInfo:
        import onnxruntime

        # TensorRT's products use TF32, which has f16's precision. For CUDA it is turned off.
        precision = "f16" if self._encoder.provider.lower().startswith("tensorrt") else "f32"
        versions = {"onnxruntime": onnxruntime.__version__}
        return EngineInfo(
            "onnxruntime",
            self._encoder.provider,
            precision,
            {},
            versions,
            selects_taps=True,
            threads=self._threads,
        )

    def run(self, ids: Array, tapped: bool) -> dict[str, Array]:
        with refusals():
            if tapped:
                return dict(self._encoder.run(ids, self._encoder.taps))
            return {self._encoder.taps[-1]: self._encoder.forward(ids)}

    def notes(self) -> list[str]:
        notes = [f"{provider} did not run: {why}" for provider, why in self._encoder.skipped.items()]
        problem = self._encoder.table_problem
        return notes + ([" ".join(problem.split())] if problem else [])


class Onnx(Engine):
    def __init__(self, job: Job, model: Model) -> None:
        settings = {"provider": job.provider, "device_id": job.device_id, "threads": job.threads or 1}
        self._child = Child(_Host, model.onnx, settings)
        self.info = self._child.call("info")

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[Dump]:
        (ids,) = sources
        return [Dump(self._child.call("run", ids, tapped))]

    def notes(self) -> list[str]:
        return list(self._child.call("notes"))

    def close(self) -> None:
        self._child.close()
