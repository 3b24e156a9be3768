"""`parity bench`: our engine and its peers on the same weights, input and thread count, interleaved."""

import contextlib
import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dumps.format import Array
from dumps.taps import conform
from parity import cache, inputs
from parity.bench import export, peers
from parity.engines import open_engine
from parity.engines.child import Child
from parity.engines.ggml import all_cores
from parity.errors import EngineCrash, ParityError
from parity.jobs.job import Job
from parity.models.model import Model
from parity.progress import log
from parity.verdict.limits import distance
from parity.verdict.rows import our_names

PEERS = ("pytorch", "onnxruntime", "openvino", "transcribe-cpp")
OURS = "ggml-parity"
_PAUSE = 0.25  # seconds, since a peer's idle workers spin for a while


@dataclass
class Timing:
    name: str
    version: str
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    error: float | None = None  # of the output, against float64

    @property
    def best(self) -> float:
        return min(self.seconds, default=math.inf)


@dataclass
class Benchmark:
    facts: dict[str, str]
    notes: list[str]
    timings: list[Timing] = field(default_factory=list)  # ours first
    profile: list[tuple[str, float, float]] = field(default_factory=list)  # operation, seconds, flops
    flops: float = 0.0
    fma_peak: float | None = None  # GFLOP/s


class Bench:
    def __init__(self, job: Job, store: cache.Cache, batch: int) -> None:
        self.job = replace(job, threads=job.threads or all_cores())
        self.model = Model(self.job, store)
        clip, *more = inputs.clips(self.job, self.model)
        if more:
            raise ParityError("bench times one input, and several were given.\nUse --batch to time a batch.")
        self.clip = clip.windows(job.architecture)[0]
        reference = self.model.reference
        start = self.clip.source if job.architecture.tokenize else reference.features(self.clip.source)
        self.work = peers.Work(self.job, start, batch)

    def run(self, names: list[str], repeats: int) -> Benchmark:
        from parity.replay.baseline import Baseline

        output = self.job.architecture.taps.output
        facts = {"input": f"{self.clip.name}, batch {self.work.batch}", "threads": str(self.job.threads)}
        result = Benchmark(self.model.facts() | facts, self.model.notes())
        with contextlib.ExitStack() as stack:
            children = {OURS: stack.enter_context(Child(peers.Ours, self.work, self.model.gguf))}
            result.facts |= children[OURS].call("facts")
            log("running upstream in float64")
            truth = Baseline(self.model.reference, self.clip.source, self.job.options).truth[output]
            for name in names:
                log(f"preparing {name}")
                try:
                    children[name] = stack.enter_context(Child(*self._peer(name)))
                except (ParityError, EngineCrash) as error:
                    result.notes.append(f"{name} did not run: {' '.join(str(error).split())}")
            timings = {name: Timing(name, child.call("version")) for name, child in children.items()}
            for name, child in children.items():  # this also warms each one up
                value = child.call("output")
                value = conform(self._transcribed(output) if value is None else value, truth.shape)[0]
                timings[name].error = distance(value, truth).tensor if value.shape == truth.shape else None
            for turn in range(repeats):
                log(f"round {turn + 1} of {repeats}")
                for name, child in children.items():
                    time.sleep(_PAUSE)
                    timings[name].seconds.append(child.call("time"))
                time.sleep(_PAUSE)
                result.fma_peak = max(result.fma_peak or 0, children[OURS].call("fma_peak")) or None
            for name, child in children.items():
                timings[name].peak_bytes = child.call("peak_bytes")
            result.profile = children[OURS].call("profile")
        result.timings, result.flops = (
            list(timings.values()),
            self.work.batch * sum(row[2] for row in result.profile),
        )
        return result

    def _peer(self, name: str) -> tuple[Any, ...]:
        if name == "pytorch":
            return peers.PyTorch, self.work, self.model.gguf
        if self.job.device != "cpu":
            raise ParityError("it is timed on the CPU only")
        peers.require(name)
        if name == "transcribe-cpp":
            if self.work.batch > 1 or self.job.architecture.tokenize:
                raise ParityError("it is timed on one recording only")
            return peers.TranscribeCpp, self.work, self.model.gguf, self.clip.source
        return peers.OnnxRuntime if name == "onnxruntime" else peers.OpenVino, self.work, self._onnx()

    def _onnx(self) -> Path:
        if self.job.architecture.tokenize:
            return Model(replace(self.job, type=None, gguf=None), self.model.store).onnx
        key = cache.key(
            ("dumps", "parity"),
            self.model.gguf_digest,
            self.work.start.shape,
            self.work.batch,
            repr(self.job.options),
        )

        def fill(folder: Path) -> None:
            Child(export.Export, self.work, self.model.gguf, folder / "encoder.onnx").close()

        return (
            self.model.store.folder(key, fill, lambda folder: (folder / "encoder.onnx").is_file())
            / "encoder.onnx"
        )

    def _transcribed(self, tap: str) -> Array:
        """Writing dumps slows transcribe.cpp, so its output comes from a process of its own."""
        job = replace(self.job, engine="transcribe-cpp", kernels=None)
        with open_engine(job, self.model) as engine:
            return dict(our_names(engine.run([self.clip.source])[0], job.architecture.taps, ()))[tap]
