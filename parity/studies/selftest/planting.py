"""Plant each fault in upstream's float32 model, and judge that as an engine."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dumps import Dump
from dumps.format import Array
from dumps.reference.ops import Choice, Op, Place
from parity.cache import Cache
from parity.causes.budget import Budget
from parity.causes.naming import name_causes
from parity.causes.search import Trial
from parity.causes.step import Step, new_memo
from parity.faults.catalogue import KINDS
from parity.faults.fault import Fault, Hypothesis
from parity.inputs.audio import SPEECH, decode
from parity.inputs.clip import Clip
from parity.replay.replay import Replay
from parity.runs.against_replay import AgainstReplay
from parity.studies.selftest.places import Places, spread
from parity.subjects.file import ModelFile, weight_types
from parity.subjects.reference import Reference
from parity.verdict.align import TapNames
from parity.verdict.limits import distance
from parity.verdict.precision import Declared, Precision, allowed, precision_for


@dataclass(frozen=True)
class Planting:
    kind: str
    fault: str
    layer: str
    planted: str
    share: float  # the planted step's error as a multiple of its limit
    caught: bool
    located: bool
    cause: str | None
    right_cause: bool
    # Whether the usual hand-set gates would fail on any tap, against the same truth.
    cosine_catches: bool
    allclose_catches: bool
    input: str | None = None  # where it is not the selftest's own


@dataclass(frozen=True)
class Planted:
    kind: str
    hypothesis: Hypothesis
    layer: str
    taps: dict[str, Array]  # what an engine with this fault gives


class Selftest:
    def __init__(
        self,
        reference: Reference,
        file: ModelFile | None,
        clip: Clip,
        precision: str | None = None,
        store: Cache | None = None,
    ) -> None:
        """Planted engines round as `precision` allows in `parity run`; by default, as ggml does for `file`."""
        self.reference, self.file, self.store, self._asked = reference, file, store, precision
        weights = precision_for(weight_types(file))
        self.precision, _ = allowed(precision, Declared(weights), weights)
        self.clip = clip.windows(reference.architecture)[0]
        self.passes = self.against().passes(reference.hooked(file), self.clip.source, reference.options, ())
        self._memo = new_memo()
        self.left_out: list[str] = []

    def against(self) -> AgainstReplay:
        return AgainstReplay(self.reference, self.file, self.precision, self.store, deep=False)

    @cached_property
    def honest(self) -> dict[str, Array]:
        """What an engine with no fault gives."""
        return self.passes.honest(self.passes.request, self.precision).with_masks()

    def replay(self, taps: dict[str, Array], precision: Precision | None = None) -> Replay:
        replay = Replay(self.passes, precision or self.precision)
        replay.judged(Dump(taps), TapNames(complete=True), None)
        return replay

    def on_a_harder_input(self) -> "Selftest":
        """Quiet speech that fades in, fills any window, and ends loudly in mid-word."""
        length = self.clip.window() or self.reference.architecture.input.window or 150_100
        samples = np.resize(np.roll(decode(SPEECH), length - 38_100), length).copy()
        samples[:-30] /= 64
        samples[:16_000] *= np.geomspace(1e-9, 1, 16_000)
        clip = replace(self.clip, name="quiet speech with a loud end", source=samples, settings={}, file=None)
        return Selftest(self.reference, self.file, clip, self._asked, self.store)

    def planted(self, layers: int = 3, only: Collection[str] | None = None) -> Iterator[Planted]:
        """Each applicable fault in an early, a middle and a late layer, grouped by layer."""
        steps: dict[str, dict[Place, Op]] = {}
        for place, op in self.passes.model.operations(self.passes.request).items():
            steps.setdefault(place[0], {})[place] = op
        places = Places(self._unplanted(), steps, self._memo) if self.reference.architecture.traced else None
        plan = [
            (layer, kind, hypothesis)
            for kind, faults in KINDS.items()
            for fault in faults
            if only is None or fault.name in only
            for layer, hypothesis in (
                [(each.tap, each) for each in places.of(fault, layers)]
                if places
                else spread(list(self._sites(fault, steps)), layers)
            )
        ]
        self.left_out = places.left_out if places else []
        for layer, kind, hypothesis in sorted(plan, key=lambda item: self.passes.model.taps.index(item[0])):
            yield Planted(kind, hypothesis, layer, self._run(hypothesis, self.precision))

    def _unplanted(self) -> Replay:
        finest = self.precision if self.passes.model.no_floor("f32") else Precision()
        return self.replay(self.passes.honest(self.passes.request, finest).with_masks(), finest)

    def _run(self, hypothesis: Hypothesis, precision: Precision) -> dict[str, Array]:
        request = replace(self.passes.request, edits=[hypothesis.edit], float64=False)
        rounded = self.passes.rounded(precision)
        return self.passes.model.run(replace(request, edits=[hypothesis.edit, *rounded])).with_masks()

    def _sites(self, fault: Fault, steps: dict[str, dict[Place, Op]]) -> Iterator[tuple[str, Hypothesis]]:
        for layer, ops in steps.items():
            blanks = list(fault.places(ops))
            if not blanks:
                continue
            blank = blanks[-1 if fault.scope == "one" else 0]
            hypothesis = replace(blank, value=fault.usual(blank.op)[0], tap=layer)
            if fault.on is Choice:  # it belongs to no layer, so find the first that it changes
                changed = self.passes.model.run(replace(self.passes.request, edits=[hypothesis.edit]))
                truth = self.passes.truth
                moved = (name for name, value in changed.items() if not np.array_equal(value, truth[name]))
                layer = next(moved, layer)
            yield layer, hypothesis

    def judged(self, planted: Planted) -> Planting:
        replay = self.replay(planted.taps)
        row = next(row for row in replay.rows if row.name == planted.layer)
        first_bad = next((row for row in replay.rows if row.status == "fail"), None)
        found = name_causes(replay, Budget(), self._memo, [row]).get(row.name)
        return Planting(
            planted.kind,
            planted.hypothesis.fault.name,
            planted.layer,
            str(planted.hypothesis),
            share=np.inf if row.share is None else row.share,
            caught=first_bad is not None,
            located=first_bad is row,
            cause=str(row.cause) if row.cause else None,
            right_cause=found is not None and self._is_same(found, planted, replay),
            input=None,
            **hand_set_gates(planted.taps, self.passes.truth),
        )

    def _is_same(self, found: Trial, planted: Planted, replay: Replay) -> bool:
        """The same sentence, or two spellings of one computation, equal in float64."""
        if len(found.hypotheses) == 1 and str(planted.hypothesis) in map(
            str, (*found.hypotheses, *found.equals)
        ):
            return True
        step = Step(replay, planted.layer, self._memo)
        ours, theirs = step.output(found.hypotheses), step.output([replace(planted.hypothesis, tap="")])
        return ours.shape == theirs.shape and distance(ours, theirs).tensor < 1e-11


def second_chances(test: Selftest, plantings: Sequence[Planting]) -> list[Planting]:
    """Clean or short speech hides some faults. Those that rounding cannot be blamed for are planted again."""
    exact, caught = test.precision.name == "f32", {each.fault for each in plantings if each.caught}
    unseen = {each.fault for each in plantings if exact or each.kind == "front end"} - caught
    if not (unseen and test.passes.model.upstream.spec):
        return []
    harder = test.on_a_harder_input()
    return [replace(harder.judged(each), input=harder.clip.name) for each in harder.planted(1, unseen)]


def hand_set_gates(taps: Mapping[str, Array], truth: Mapping[str, Array]) -> dict[str, bool]:
    def cosine(a: Array, b: Array) -> float:
        if a.any():
            return float(np.vdot(a, b) / np.linalg.norm(a.astype(np.float64)) / np.linalg.norm(b))
        return 0.0

    pairs = [(value, truth[name]) for name, value in taps.items()]
    misshapen = any(a.shape != b.shape for a, b in pairs)
    return {
        "cosine_catches": misshapen or not all(cosine(a, b) >= 0.999 for a, b in pairs),
        "allclose_catches": misshapen or not all(np.allclose(a, b, atol=1e-3) for a, b in pairs),
    }
