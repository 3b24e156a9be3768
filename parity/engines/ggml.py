"""Our own engine."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dumps import Dump
from dumps.format import Array
from parity.capture.program import Captured
from parity.engines.base import DEVICE, FLASH, THREADS, TIMEOUT, EngineInfo, Hosted, all_cores
from parity.engines.child import native_package
from parity.errors import ParityError
from parity.flags import Flag
from parity.verdict.align import TapNames
from parity.verdict.precision import Declared

KERNELS = Flag("kernels", "tuned (default on CPU) or plain ggml", choices=("tuned", "stock"))


class _Host:
    def __init__(self, path: Path, arch: str, settings: Mapping[str, Any]) -> None:
        with native_package() as native:
            self._encoder = encoder = native.load(path, **settings)
        if encoder.arch != arch:
            raise ParityError(f"{path} holds {encoder.arch}, not {arch}.\nPass --arch {encoder.arch}.")
        self._info = EngineInfo(
            Native.name,
            encoder.device,
            Declared(encoder.precision, encoder.on_cpu, never_rounds_f32=encoder.on_cpu),
            TapNames(complete=True),
            {"kernels": f"{encoder.kernels}, {'flash' if encoder.flash else 'manual'} attention"},
            {"ggml": native.ggml_version()},
            batches=True,
            selects_taps=True,
            threads=settings["threads"] or all_cores(),
            exact=encoder.on_cpu,
            exact_batches=encoder.on_cpu and not encoder.flash,
            has_graph=True,
        )

    def info(self) -> EngineInfo:
        return self._info

    def run(self, sources: list[Array], tapped: bool, options: dict[str, Any]) -> list[dict[str, Array]]:
        kind = "tokens" if sources[0].dtype.kind == "i" else "samples"
        with native_package():
            taps = self._encoder.taps if tapped else None
            return list(self._encoder.run_batch(**{kind: sources}, taps=taps, **options))

    def notes(self) -> list[str]:
        if self._encoder.on_cpu:
            return []
        left = self._encoder.cpu_fallbacks
        names = ", ".join(f"{name} x{count}" for name, count in left.items())
        return [f"{sum(left.values())} operations left on the CPU" + (f": {names}" if names else "")]


class Native(Hosted):
    name, flags = "native", (DEVICE, THREADS, FLASH, KERNELS, TIMEOUT)
    formats = ("transcribe-cpp", "llama-cpp", "whisper-cpp", "crispasr")

    def open(self) -> EngineInfo:
        assert self.task.file
        path = self.task.file.format.encoder_file(self.task.path)
        settings = {**self.settings, "f16_sums": self.task.f16_sums}
        self._loading = path.absolute(), settings
        return self.host(_Host, path, self.task.architecture.name, settings)

    def captured(self, source: Array) -> Captured:
        request = {"tokens" if source.dtype.kind == "i" else "samples": source, **self.task.options}
        on_a_gpu = not self.info.declared.on_cpu
        return self.as_a_program(
            "parity.engines.native_once", (*self._loading, request), source, tries_again=on_a_gpu
        )

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[Dump]:
        options = dict(self.task.options)
        found = self._child.call("run", list(sources), tapped, options, timeout=self.timeout(sources))
        return [Dump(taps) for taps in found]
