"""Convert with a recipe, run the file on our engine, and measure it against the float32 file."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

import convert
from convert.formats import registry, weight_types
from convert.formats.gguf_reader import GgufFile
from convert.formats.recipe import Recipe
from convert.spec import PlannedTensor
from dumps.format import Array
from parity.engines.base import Engine
from parity.models.file import ModelFile
from parity.models.reference import Reference
from parity.runs.live import task_of

PROBE = "q4_0"  # the type in which each matrix's damage is measured


@dataclass(frozen=True)
class Point:
    name: str
    file_bytes: int
    encoder_bytes: int
    error: float  # relative L2 of the output, over the search inputs together
    check_error: float | None  # the same over the inputs that no choice depends on
    seconds: float
    agreement: float | None  # the share of frames with the same greedy CTC token


def _error(outputs: Sequence[Array], baseline: Sequence[Array]) -> float:
    actual, expected = (np.concatenate(values).astype(np.float64) for values in (outputs, baseline))
    error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return error if math.isfinite(error) else math.inf


class Trials:
    def __init__(
        self, reference: Reference, engine: Engine, folder: Path, search: list[Array], check: list[Array]
    ) -> None:
        self.arch, self._reference, self._engine = reference.architecture.name, reference, engine
        self._search, self._check = search, check
        self._scratch, self._exact = folder / "trial.gguf", folder / "f32.gguf"
        self._encoder = [
            tensor for tensor in convert.plan(self.arch, reference.checkpoint).tensors if tensor.encoder
        ]
        self.matrices = [tensor for tensor in self._encoder if tensor.kind == "matrix"]
        # The decoder is never run here, so it may be of any type.
        convert.convert(
            self.arch, reference.checkpoint, self._exact, keep={t.name: "f32" for t in self._encoder}
        )
        self._baseline = self._run(self._exact, [*search, *check])[0]

    def _run(self, path: Path, sources: Sequence[Array], timed: bool = False) -> tuple[list[Array], float]:
        file = ModelFile(registry.of_file(self.arch, path), path)
        output, best = self._reference.architecture.taps.output, math.inf
        with self._engine.started(task_of(self._reference, file)) as engine:
            for _ in range(3 if timed else 1):
                started = time.perf_counter()
                outputs = [engine.run([source], tapped=False)[0].tensors[output] for source in sources]
                best = min(best, time.perf_counter() - started)
        return outputs, best

    def measure(self, name: str, recipe: Recipe, timed: bool = False) -> Point:
        convert.convert(self.arch, self._reference.checkpoint, self._scratch, recipe=recipe)
        outputs, seconds = self._run(self._scratch, [*self._search, *self._check], timed)
        records, split = GgufFile(self._scratch).tensors, len(self._search)
        ours, theirs = (np.concatenate(values).argmax(axis=1) for values in (outputs, self._baseline))
        return Point(
            name,
            self._scratch.stat().st_size,
            sum(records[tensor.name].nbytes for tensor in self._encoder),
            _error(outputs[:split], self._baseline[:split]),
            _error(outputs[split:], self._baseline[split:]) if self._check else None,
            seconds,
            float((ours == theirs).mean()) if self._reference.architecture.scores else None,
        )

    def values(self, tensor: PlannedTensor) -> Array:
        return GgufFile(self._exact).values(tensor.name).reshape(-1, tensor.shape[-1])

    def damage(self) -> Mapping[str, float]:
        """The output error when one matrix alone is quantized, worst first."""
        records, found = GgufFile(self._exact).tensors, {}
        for tensor in tqdm(self.matrices, "ranking tensors", disable=None):
            values = self.values(tensor)
            self._overwrite(
                records[tensor.name].offset, rounded(values, weight_types.type_for(tensor, PROBE))
            )
            outputs = self._run(self._exact, self._search)[0]
            self._overwrite(records[tensor.name].offset, values)
            found[tensor.name] = _error(outputs, self._baseline[: len(outputs)])
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    def _overwrite(self, offset: int, values: Array) -> None:
        with self._exact.open("r+b") as file:
            file.seek(offset)
            file.write(values.tobytes())


def rounded(values: Array, weight_type: str) -> Array:
    return weight_types.decode(weight_types.encode(values, weight_type), weight_type)
