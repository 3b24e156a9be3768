"""What each type loses, which tensors matter, and the search with its check."""

import math
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from convert.formats import registry
from convert.formats.base import Format
from convert.formats.recipe import Recipe
from convert.formats.weight_types import FLOATS
from parity.engines.ggml import Native
from parity.errors import ParityError
from parity.inputs.clip import Clip
from parity.progress import log
from parity.studies.quant.calibration import split
from parity.studies.quant.search import Found, damage, search
from parity.studies.quant.trials import Measure, Point, Trials
from parity.transcripts.pieces import pieces_of
from parity.transcripts.result import TranscriptSet
from parity.transcripts.study import TranscriptStudy, runtimes_for
from parity.transcripts.upstream import UpstreamTexts

_CALIBRATED = " calibrated"
_FEW_TOKENS = 200  # about a minute of speech


@dataclass(frozen=True)
class Request:
    types: Sequence[str]
    seen: Sequence[Clip]
    unseen: Sequence[Clip]
    true: Mapping[str, str]  # the text of unseen clips
    measure: Measure | None = None  # of a search
    limit: float | str = math.inf  # or the type whose own figure is the limit
    rest: str = "q8_0"
    max_wer: float | None = None
    calibrate: bool = False
    format: Format | None = None


@dataclass
class Study:
    request: Request
    facts: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    uniform: list[Point] = field(default_factory=list)
    damage: dict[str, float] = field(default_factory=dict)
    found: Found | None = None
    upstream: TranscriptSet | None = None

    @property
    def yardstick(self) -> Point | None:
        return next((point for point in self.uniform if point.name == self.request.limit), None)

    def limit(self, unseen: bool = True) -> float:
        measure, limit = self.request.measure, self.request.limit
        return self.yardstick.on(measure, unseen) if self.yardstick and measure else float(limit)

    @property
    def objection(self) -> str | None:
        """Why the recipe that was found does not hold on the audio that the search did not use."""
        measure, max_wer = self.request.measure, self.request.max_wer
        if not (measure and self.found and (point := self.found.point)):
            return "none was found"
        if not math.isfinite(self.limit()):
            return f"{self.request.limit} itself computes NaN or Inf, so give the limit as a number"
        if not point.on(measure, unseen=True) <= self.limit():
            return "give the search more audio, or ask for a lower figure"
        if not point.spoken or (measure == "error" and max_wer is None):  # which asks only about the encoder
            return None
        if failure := point.spoken.refusal or next(
            (each.crash for each in point.spoken.transcripts if each.crash), None
        ):
            return f"its runtime failed: {failure}"
        if max_wer is None:
            return None
        if not ((wer := point.spoken.wer()) and wer.total):
            return "upstream hears no word in the unseen audio, so --max-wer holds nothing. Pass some speech"
        return f"its word error rate is over {max_wer:.2%}" if wer.value > max_wer else None

    @property
    def smaller_type(self) -> Point | None:
        """The smallest type of the table that meets a limit on KL too, if the recipe is no smaller."""
        if not (self.request.measure == "kl" and self.found and (point := self.found.point)):
            return None
        under = (each for each in self.uniform if each.on("kl", unseen=True) <= self.limit() < math.inf)
        best = min(under, key=lambda each: each.file_bytes, default=None)
        return best if best and best.file_bytes <= point.file_bytes else None

    @property
    def holds(self) -> bool:
        return self.objection is None


def _aim(study: Study) -> float:
    """The limit on the search's audio. Where uniform types show that audio to be the easier, it is that much lower.

    Calibration gains most on the speakers that it has heard, so a calibrated search goes by the calibrated types.
    """
    calibrated = study.request.calibrate
    if (study.yardstick and not calibrated) or study.request.measure == "error":
        return study.limit(unseen=False)
    alike = (each for each in study.uniform if each.name.endswith(_CALIBRATED) == calibrated)
    pairs = [(each.kl, each.on("kl", unseen=True)) for each in alike if each.name not in FLOATS]
    ratios = [seen / unseen for seen, unseen in pairs if 0 < seen < math.inf and 0 < unseen < math.inf]
    return study.limit() * min(1, statistics.geometric_mean(ratios or [1]))


def run(upstream: UpstreamTexts, engine: Native, request: Request) -> Study:
    reference, study, texts = upstream.reference, Study(request), None
    format = request.format or registry.holding(reference.architecture.name)[0]
    kind = runtimes_for(format)[0]
    has_runtime = kind.is_installed()
    missing = f"{kind.name} is not installed"
    if request.max_wer is not None and not has_runtime:
        raise ParityError(f"--max-wer needs a runtime, and {missing}.\nInstall it, or leave --max-wer out.")

    def spoken(point: Point) -> Point:
        runtime = kind(threads=engine.settings["threads"])
        if not texts:
            return point
        said = texts.run(trials.file(point.name), runtime)
        study.notes += [note for note in said.notes if note not in study.notes]
        return replace(point, spoken=said)

    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        seen, unseen = (
            [piece for clip in clips for piece in pieces_of(clip, reference)]
            for clips in (request.seen, request.unseen)
        )
        heard, seen = split(seen, reference.architecture.input.shortest) if request.calibrate else ([], seen)
        trials = Trials(upstream, engine, Path(folder), seen, unseen, heard, format)
        if isinstance(request.limit, str) and not trials.holds(request.limit):
            raise ParityError(f"{format.kind} cannot hold this model in {request.limit}.\nName another type.")
        on_seen, on_unseen = trials.tokens
        study.facts["tokens"] = f"{on_seen}; unseen: {on_unseen}" if unseen else f"{on_seen}"
        if request.measure != "error" and (fewest := min(on_seen, on_unseen or on_seen)) < _FEW_TOKENS:
            study.notes.append(
                f"a few doubtful tokens carry most of a KL, so one over {fewest} is rough. Pass more speech"
            )
        if unseen and has_runtime:
            texts = TranscriptStudy(reference, upstream.asked)
            for clip in request.unseen:
                texts.add(clip, upstream.pieces(clip), request.true.get(clip.name))
            study.upstream, study.facts["unseen"] = texts.upstream, texts.facts["audio"]
        elif unseen:
            study.notes.append(f"no transcripts were made, as {missing}")
        types = list(filter(trials.holds, request.types))
        if unfit := [name for name in request.types if name not in types]:
            study.notes.append(f"{format.kind} cannot hold this model in {', '.join(unfit)}")
        recipes = {name: Recipe(trials.arch, name) for name in types}
        if heard:
            study.facts["calibration"] = (
                f"{len(heard)} pieces of the input; its figures are of the other {len(seen)}"
            )
            more = {
                name + _CALIBRATED: Recipe(trials.arch, name, calibrated=True)
                for name in types
                if name not in FLOATS
            }
            trials.calibrate(list(more.values()))
            recipes |= more
        for name, recipe in recipes.items():
            log(f"measuring {name}")
            study.uniform.append(spoken(trials.measure(name, recipe, timed=True)))

        study.damage = damage(trials, costs := trials.costs())
        if request.measure:
            found = search(trials, costs, request.measure, _aim(study), request.rest, request.calibrate)
            if found.recipe and found.point:
                log(f"checking {found.point.name} on the unseen audio")
                found = replace(
                    found, point=spoken(trials.measure(found.point.name, found.recipe, timed=True))
                )
            study.found = found
    return study
