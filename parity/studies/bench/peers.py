"""Our engine, the peers that run any of our models, and the list of all peers."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dumps.format import Array
from parity.cache import Cache
from parity.engines import transcribe
from parity.engines.child import Child, native_package
from parity.errors import ParityError
from parity.runs.run import task_of
from parity.studies.bench.onnx_peers import OnnxRuntime, OpenVino
from parity.studies.bench.peer import Peer, first_of, memory
from parity.studies.bench.whisper_peers import CTranslate2, WhisperCpp
from parity.studies.bench.work import Work
from parity.verdict.align import our_names


class Ours(Peer):
    name = package = "ggml-parity"

    def __init__(self, work: Work) -> None:
        with native_package() as native:
            self.count_memory_from_here()
            self._encoder = native.load(work.file.path, **work.settings)
        self._kind, self._work = "tokens" if work.of_tokens else "features", work

    def facts(self) -> dict[str, str]:
        return {name: getattr(self._encoder, name) for name in ("device", "kernels", "precision")}

    def output(self) -> Array:
        with native_package():
            batch = {self._kind: [self._work.start] * self._work.batch}
            return np.asarray(
                self._encoder.run_batch(**batch, **self._work.reference.options)[0][self._encoder.taps[-1]]
            )

    def profile(self) -> list[tuple[str, float, float]]:
        with native_package():
            start = {self._kind: self._work.start}
            return [tuple(row) for row in self._encoder.profile(**start, **self._work.reference.options)]

    def fma_peak(self) -> float:
        """By the instruction that our products use."""
        from native.measure import fma_peak

        return fma_peak(self._work.threads, self._encoder.precision) if self._encoder.on_cpu else 0.0


class PyTorch(Peer):
    name, package = "pytorch", "torch"

    @classmethod
    def settings(cls, work: Work) -> Sequence[str]:
        """On a GPU people run eager half precision; on most CPUs that is slower than float32."""
        return ["f32" if work.on_cpu else work.precision.replace("q8", "f16")]

    @classmethod
    def prepare(cls, work: Work, store: Cache) -> tuple[Any, ...]:
        return ()

    def __init__(self, work: Work) -> None:
        import torch

        self._device = "cpu" if work.on_cpu else "cuda"
        if self._device == "cuda" and not torch.cuda.is_available():
            raise ParityError("this PyTorch has no CUDA device")
        dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[work.setting]
        torch.set_num_threads(work.threads)
        self._upstream, self._work = work.upstream(), work
        weights = sum(value.nbytes for value in self._upstream.model.state_dict().values())
        self.move(self._device, dtype)
        # Loading imports a great deal and reads the whole checkpoint, so count from the weights alone.
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            self._baseline = (memory("VmRSS") or 0) - (weights if self._device == "cpu" else 0)

    def move(self, device: str, dtype: Any) -> None:
        """funasr mixes float32 masks into its activations, so it runs in half precision only under autocast."""
        import torch

        autocast = self._upstream.library == "funasr" and dtype != torch.float32
        self._autocast = torch.autocast(device, dtype) if autocast else contextlib.nullcontext()
        stored = torch.float32 if autocast else dtype
        self._upstream.model.to(device, stored)
        self._dtype = torch.int64 if self._work.of_tokens else stored

    def output(self) -> Array:
        import torch

        with torch.inference_mode(), self._autocast:
            x = torch.from_numpy(self._work.batched).to(self._device, self._dtype)
            y = self._upstream.forward(self._upstream.model, x, self._work.reference.options).float().cpu()
        return first_of(y.numpy(), self._work.batch)


class TranscribeCpp(Peer):
    """It takes samples only and also decodes, so its time is the one that it reports for its encoder."""

    name = package = "transcribe-cpp"

    @classmethod
    def settings(cls, work: Work) -> Sequence[str]:
        return [work.type]

    @classmethod
    def prepare(cls, work: Work, store: Cache) -> tuple[Any, ...]:
        arguments = super().prepare(work, store)
        if work.batch > 1 or work.of_tokens:
            raise ParityError("it is timed on one recording only")
        return arguments

    @classmethod
    def result(cls, work: Work, running: Child) -> Array:
        """Writing dumps slows transcribe.cpp, so its output comes from a process of its own."""
        running.call("output")
        table, engine = (
            work.reference.architecture.taps,
            transcribe.TranscribeCpp(threads=work.threads, timeout=work.timeout),
        )
        with engine.started(task_of(work.reference, work.file)):
            return dict(our_names(engine.run([work.clip.source])[0], table))[table.output]

    def __init__(self, work: Work) -> None:
        import transcribe_cpp  # noqa: F401

        self.count_memory_from_here()
        self._host = transcribe.Host(work.file.path, work.threads)
        self._arguments = work.clip.source, transcribe.run_options(work.reference.options)

    def output(self) -> None:
        self.time()

    def time(self) -> float:
        return self._host.run(*self._arguments)


PEERS = {peer.name: peer for peer in (PyTorch, OnnxRuntime, OpenVino, TranscribeCpp, CTranslate2, WhisperCpp)}
