"""The runtimes that are timed. Each lives in a process of its own, and starts from the same features."""

import contextlib
import importlib.metadata
import importlib.util
import re
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dumps.format import Array
from parity.engines import transcribe
from parity.engines.ggml import refusals
from parity.errors import ParityError
from parity.jobs.job import Job


@dataclass(frozen=True)
class Work:
    job: Job
    start: Array  # features, or token ids
    batch: int

    @property
    def batched(self) -> Array:
        return np.stack([self.start] * self.batch)


def require(package: str) -> None:
    if importlib.util.find_spec(package.replace("-", "_")) is None:
        raise ParityError("it is not installed")


def _memory(field: str) -> int | None:
    with contextlib.suppress(OSError):
        if match := re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    return None


class Peer:
    package: str
    _baseline: int | None = None

    def output(self) -> Array | None:
        """Run once, and give the first utterance's output."""
        raise NotImplementedError

    def time(self) -> float:
        started = time.perf_counter()
        self.output()
        return time.perf_counter() - started

    def version(self) -> str:
        return importlib.metadata.version(self.package)

    def count_memory_from_here(self) -> None:
        self._baseline = _memory("VmRSS")

    def peak_bytes(self) -> int | None:
        """The most that the process has held, beyond what its imports took."""
        peak = _memory("VmHWM")
        return peak - self._baseline if peak and self._baseline else None


class Ours(Peer):
    package = "ggml-parity"

    def __init__(self, work: Work, gguf: Path) -> None:
        job = self._job = work.job
        with refusals() as native:
            self.count_memory_from_here()
            self._encoder = native.load(gguf, job.device, job.threads, flash=job.flash, kernels=job.kernels)
        self._kind, self._work = "tokens" if job.architecture.tokenize else "features", work

    def facts(self) -> dict[str, str]:
        return {name: getattr(self._encoder, name) for name in ("device", "kernels", "precision")}

    def output(self) -> Array:
        with refusals():
            batch = {self._kind: [self._work.start] * self._work.batch}
            return np.asarray(
                self._encoder.run_batch(**batch, **asdict(self._job.options))[0][self._encoder.taps[-1]]
            )

    def profile(self) -> list[tuple[str, float, float]]:
        with refusals():
            return [
                tuple(row)
                for row in self._encoder.profile(
                    **{self._kind: self._work.start}, **asdict(self._job.options)
                )
            ]

    def fma_peak(self) -> float:
        from native.measure import fma_peak

        return fma_peak(self._job.threads) if self._encoder.device.lower().startswith("cpu") else 0.0


def upstream_model(job: Job, gguf: Path) -> Any:
    """Upstream's own model, unhooked, with the weights that the GGUF holds."""
    import convert
    from convert.verify import verify

    checkpoint = convert.open_source(job.arch, job.model, base=job.base)
    upstream = job.architecture.load(verify(job.arch, checkpoint, gguf).stored)
    upstream.model.eval().requires_grad_(False)
    return upstream


class PyTorch(Peer):
    package = "torch"

    def __init__(self, work: Work, gguf: Path) -> None:
        import torch

        job = work.job
        self._device = "cpu" if job.device == "cpu" else "cuda"
        if self._device == "cuda" and not torch.cuda.is_available():
            raise ParityError("this PyTorch has no CUDA device")
        # On a GPU people run eager half precision; on a CPU that is slower than float32.
        half = {"f32": torch.float32, "bf16": torch.bfloat16}.get(job.type or "f32", torch.float16)
        dtype = half if self._device == "cuda" else torch.float32
        torch.set_num_threads(job.threads or 1)
        self._upstream, self._work = upstream_model(job, gguf), work
        weights = sum(value.nbytes for value in self._upstream.model.state_dict().values())
        self._upstream.model.to(self._device, dtype)
        self._dtype = torch.int64 if job.architecture.tokenize else dtype
        # Loading imports a great deal and reads the whole checkpoint, so count from the weights alone.
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            self._baseline = (_memory("VmRSS") or 0) - (weights if self._device == "cpu" else 0)

    def output(self) -> Array:
        import torch

        with torch.inference_mode():
            x = torch.from_numpy(self._work.batched).to(self._device, self._dtype)
            y = self._upstream.forward(self._upstream.model, x, self._work.job.options).float().cpu()
        return first_of(y.numpy(), self._work.batch)


def first_of(output: Array, batch: int) -> Array:
    """Some models give a batch axis, and some join the utterances' rows."""
    return np.asarray(output.reshape(batch, -1, output.shape[-1])[0])


class OnnxRuntime(Peer):
    package = "onnxruntime"

    def __init__(self, work: Work, path: Path) -> None:
        import onnxruntime

        self.count_memory_from_here()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = work.job.threads
        self._session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self._feed, self._batch = {self._session.get_inputs()[0].name: work.batched}, work.batch

    def output(self) -> Array:
        return first_of(self._session.run(None, self._feed)[0], self._batch)


class OpenVino(Peer):
    package = "openvino"

    def __init__(self, work: Work, path: Path) -> None:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # a benchmark phones nobody
        import openvino

        self.count_memory_from_here()
        settings = {
            "INFERENCE_NUM_THREADS": work.job.threads,
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
        }
        self._request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
        self._input, self._batch = work.batched, work.batch

    def output(self) -> Array:
        return first_of(self._request.infer([self._input])[0], self._batch)


class TranscribeCpp(Peer):
    """It takes samples only and also decodes, so its time is the one that it reports for its encoder."""

    package = "transcribe-cpp"

    def __init__(self, work: Work, gguf: Path, samples: Array) -> None:
        import transcribe_cpp  # noqa: F401

        self.count_memory_from_here()
        self._host = transcribe.Host(gguf, work.job.threads or 1)
        self._arguments = samples, transcribe.run_options(work.job)

    def output(self) -> None:
        self.time()

    def time(self) -> float:
        return self._host.run(*self._arguments)
