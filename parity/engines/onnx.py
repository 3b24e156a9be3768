"""A text encoder on ONNX Runtime."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dumps import Dump
from dumps.format import Array
from parity.engines.base import THREADS, TIMEOUT, EngineInfo, Hosted
from parity.engines.child import native_package
from parity.flags import Flag
from parity.verdict.precision import Declared

PROVIDER = Flag(
    "provider", "ONNX Runtime's provider (default: the best)", choices=("tensorrt", "cuda", "cpu")
)
DEVICE_ID = Flag("device_id", "which GPU ONNX Runtime uses", int, 0, "N")


class _Host:
    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        with native_package():
            import native.onnx

            self._encoder = native.onnx.load(path, **settings)
        self._threads = settings["threads"]

    def info(self) -> EngineInfo:
        import onnxruntime

        from native.onnx_providers import CPU, TENSORRT

        provider = self._encoder.provider
        return EngineInfo(
            OnnxRuntime.name,
            provider,
            # TensorRT's products use TF32, which has f16's precision. For CUDA it is turned off.
            Declared("f16" if provider == TENSORRT else "f32", provider == CPU),
            versions={"onnxruntime": onnxruntime.__version__},
            selects_taps=True,
            threads=self._threads,
        )

    def run(self, ids: Array, tapped: bool) -> dict[str, Array]:
        with native_package():
            if tapped:
                return dict(self._encoder.run(ids, self._encoder.taps))
            return {self._encoder.taps[-1]: self._encoder.forward(ids)}

    def notes(self) -> list[str]:
        notes = [f"{provider} did not run: {why}" for provider, why in self._encoder.skipped.items()]
        problem = self._encoder.table_problem
        return notes + ([" ".join(problem.split())] if problem else [])


class OnnxRuntime(Hosted):
    name, flags, formats = "onnxruntime", (PROVIDER, DEVICE_ID, THREADS, TIMEOUT), ("onnx",)

    def open(self) -> EngineInfo:
        settings = {**self.settings, "threads": self.settings["threads"] or 1}
        return self.host(_Host, self.task.path, settings)

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[Dump]:
        (ids,) = sources
        return [Dump(self._child.call("run", ids, tapped, timeout=self.timeout(sources)))]
