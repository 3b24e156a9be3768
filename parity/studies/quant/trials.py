"""Convert with a recipe, run the file's encoder on our engine, and measure it."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

import convert
from convert.calibration import Calibrated, by_source
from convert.formats import registry, weight_types
from convert.formats.base import Format
from convert.formats.recipe import Recipe, keep_rules
from convert.formats.stored import StoredModel
from dumps.format import Array
from dumps.spool import Spool
from dumps.weights import Unread
from parity.engines.ggml import Native
from parity.progress import counted, waiting
from parity.runs.run import task_of
from parity.studies.quant import rounding, sensitivity
from parity.studies.quant.calibration import Calibration
from parity.studies.quant.divergence import Divergence, pooled
from parity.studies.quant.listeners import Speech
from parity.studies.quant.sensitivity import Costs
from parity.subjects.file import ModelFile
from parity.transcripts.result import TranscriptSet
from parity.transcripts.upstream import UpstreamTexts, digest

Measure = Literal["kl", "error"]

_RANKING_PIECES = 8
_TIMED_SECONDS = 2.0  # a shorter run is repeated, and the best of three counts


@dataclass(frozen=True)
class Point:
    """Each `check_` figure is the same over the audio that no choice depends on."""

    name: str
    file_bytes: int
    encoder_bytes: int
    seconds: float  # of the encoder
    error: float  # relative L2 of the encoder's output
    kl: float
    unchanged: float  # the share of top tokens
    check_error: float | None = None
    check_kl: float | None = None
    check_unchanged: float | None = None
    agreement: float | None = None  # the share of frames with the same greedy CTC token as the f32 file
    pieces: Sequence[Divergence] = field(default=(), compare=False)  # the search's, and then the unseen
    spoken: TranscriptSet | None = field(default=None, compare=False)  # in its runtime, on that audio too

    def on(self, measure: Measure, unseen: bool = False) -> float:
        value: float | None = getattr(self, f"check_{measure}" if unseen else measure)
        return math.inf if value is None else value


class Trials:
    def __init__(
        self,
        upstream: UpstreamTexts,
        engine: Native,
        folder: Path,
        search: list[Array],
        check: list[Array],
        heard: Sequence[Array] = (),
        format: Format | None = None,
    ) -> None:
        """Recipes are tried on `search`. The calibrated ones have `heard` other pieces."""
        self._upstream, self._reference, self._engine = upstream, upstream.reference, engine
        self.arch, self._pieces = self._reference.architecture.name, search + check
        self.format, checkpoint = format or registry.holding(self.arch)[0], self._reference.checkpoint
        self._heard, self._scratch = heard, folder / "exact.gguf"
        numbers = [str(number) for number in range(len(self._pieces))]
        self._search, self._check = numbers[: len(search)], numbers[len(search) :]
        self._plan = self.format.plan(self.arch, checkpoint)
        self.tensors = self._plan.tensors
        self._by_source = {source: tensor for tensor in self.tensors for source in tensor.sources}
        self._teacher = Speech(upstream, self._pieces)
        self._written: Recipe | None = None
        # The decoder is not run from this file, so it may be of any type.
        exact = {
            tensor.name: "f32" for tensor in convert.plan(self.arch, checkpoint).tensors if tensor.encoder
        }
        convert.convert(self.arch, checkpoint, self._scratch, keep=exact)
        self._baseline = self._encode(numbers)[0]
        self._scratch = self._scratch.rename(folder / f"trial{self.format.suffix}")

    @cached_property
    def _calibration(self) -> Calibration:
        return Calibration(Speech(self._upstream, self._heard), self._reference.checkpoint, len(self._heard))

    def calibrate(self, recipes: Sequence[Recipe]) -> Calibrated:
        types = (self.format.types(self._plan, each.type, keep_rules(each.keep)) for each in recipes)
        self._calibration.round({pair for each in types for pair in by_source(self._plan, each).items()})
        return Calibrated(self._calibration.stored)

    def holds(self, type: str) -> bool:
        """Whether the format has a use for this type."""
        if self.format.mixes_types:
            return True
        matrices = (each for each in self.tensors if each.kind == "matrix")
        return (
            type in self.format.writes
            and type != "f32"
            and all(weight_types.type_for(each, type) == type for each in matrices)
        )

    @property
    def tokens(self) -> tuple[int, int]:
        """How many places a KL is the mean of: in the search's audio, and in the unseen."""
        seen, unseen = (
            sum(self._teacher.tokens(int(n)) for n in each) for each in (self._search, self._check)
        )
        return seen, unseen

    def file(self, name: str | None = None) -> ModelFile:
        """That of the last measurement."""
        return ModelFile(registry.of_file(self.arch, self._scratch), self._scratch, name)

    def _encode(self, numbers: Sequence[str], timed: bool = False) -> tuple[Spool, float]:
        output, outputs, times = self._reference.architecture.taps.output, Spool(), list[float]()
        with self._engine.started(task_of(self._reference, self.file())) as engine:
            while not times or (timed and len(times) < 3 and times[0] < _TIMED_SECONDS):
                started = time.perf_counter()
                for number in counted("encoding", numbers):
                    outputs[number] = engine.run([self._pieces[int(number)]], tapped=False)[0].tensors[output]
                times.append(time.perf_counter() - started)
        return outputs, min(times)

    def measure(self, name: str, recipe: Recipe, unseen: bool = True, timed: bool = False) -> Point:
        if recipe != self._written:
            how: dict[str, Any] = {"calibrate": self.calibrate([recipe])} if recipe.calibrated else {}
            with waiting("converting"):
                convert.convert(
                    self.arch,
                    self._reference.checkpoint,
                    self._scratch,
                    recipe=recipe,
                    format=self.format.name,
                    **how,
                )
            self._written = recipe
        outputs, seconds = self._encode(self._search + self._check * unseen, timed)
        file, figures = self.format.open(self._scratch), dict[str, Any]()
        followed = self._follow(file, outputs)
        for prefix, numbers in (("", self._search), ("check_", self._check * unseen)):
            if numbers:
                whole = pooled([followed[number] for number in numbers])
                found = {"error": self._error(outputs, numbers), "kl": whole.kl, "unchanged": whole.unchanged}
                figures |= {prefix + key: value for key, value in found.items()}
        if self._reference.architecture.scores:
            same = [outputs[each].argmax(axis=1) == self._baseline[each].argmax(axis=1) for each in outputs]
            figures["agreement"] = float(np.concatenate(same).mean())
        encoder = sum(file.tensors[tensor.name].nbytes for tensor in self.tensors if tensor.encoder)
        return Point(
            name, self._scratch.stat().st_size, encoder, seconds, pieces=list(followed.values()), **figures
        )

    def _follow(self, file: StoredModel, outputs: Mapping[str, Array]) -> dict[str, Divergence]:
        def type_of(matrix: Unread) -> str:
            return file.tensors[self._by_source[matrix.name].name].type

        def values(matrix: Unread, rows: Any) -> Array:
            return weight_types.decode(file.rows(self._by_source[matrix.name].name)[rows], type_of(matrix))

        layers = rounding.as_in_ggml(type_of, values)
        return {
            n: self._teacher.follow(int(n), *layers, outputs[n]) for n in counted("decoding", list(outputs))
        }

    def _error(self, outputs: Mapping[str, Array], numbers: Sequence[str]) -> float:
        errors = sum(
            np.square(outputs[each] - self._baseline[each], dtype=np.float64).sum() for each in numbers
        )
        error = math.sqrt(
            errors / sum(np.square(self._baseline[each], dtype=np.float64).sum() for each in numbers)
        )
        return error if math.isfinite(error) else math.inf

    def costs(self) -> Costs:
        """Of each matrix, by its name in the file. If there is a calibration, they are what it leaves."""
        seen = [*self._heard, *self._pieces[: len(self._search)]]
        pieces = seen[:: math.ceil(len(seen) / _RANKING_PIECES)]

        def types(source: str) -> list[str]:
            return sorted(
                {weight_types.type_for(self._by_source[source], wanted) for wanted in convert.TYPES}
            )

        found = self._upstream.recalled(
            ["costs", list(map(digest, pieces))],
            lambda: sensitivity.costs(self._upstream, pieces, types),
            also="parity",
        )
        costs: Costs = {}
        if self._heard and not self._calibration.gains:
            self.calibrate([Recipe(self.arch, "q5_0")])
        for source, own in found.items():  # one tensor of the file may join several
            if (tensor := self._by_source[source]).kind == "matrix":
                earlier = costs.get(tensor.name, dict.fromkeys(own, (0.0, 0.0)))
                gain = self._calibration.gains.get(source, 1) if self._heard else 1
                costs[tensor.name] = {
                    type: (a + gain * own[type][0], b + own[type][1])
                    for type, (a, b) in earlier.items()
                    if self.holds(type)
                }
        return costs
