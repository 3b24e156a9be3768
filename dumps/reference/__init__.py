"""The reference: upstream's own code, called and hooked. Importing this imports torch."""

import contextlib
import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from convert.checkpoint import Checkpoint, ConvertError
from dumps.errors import DumpError
from dumps.format import Array
from dumps.reference.calls import Calls
from dumps.reference.modules import ModuleHooks
from dumps.reference.ops import Choice, Context, Edit, FrontEnd, Op, Place
from dumps.reference.steps import Finished, Steps
from dumps.upstream import Architecture, Options


@dataclass(frozen=True)
class Pass:
    """What to compute."""

    source: Array  # samples or token ids
    options: Options = field(default_factory=dict)  # those left out have their defaults
    float64: bool = True  # else float32, starting from our float64 front end
    given: Mapping[str, Array] = field(default_factory=dict)  # these replace taps once they are recorded
    edits: Sequence[Edit] = ()
    only: str | None = None  # compute this tap alone, from the given taps before it


class HookedModel:
    def __init__(self, architecture: Architecture, checkpoint: Checkpoint) -> None:
        self.architecture = architecture
        try:
            self.upstream = architecture.load(checkpoint)
        except (DumpError, ConvertError):
            raise
        except Exception as error:  # upstream's classes refuse a config in many ways
            raise DumpError(
                f"upstream's {architecture.name} cannot be built from {checkpoint.label}: "
                f"{' '.join(str(error).split())}\nCheck --arch and the checkpoint's config."
            ) from error
        model, sites = self.upstream.model, self.upstream.sites
        self._hooked = {
            True: ModuleHooks(copy.deepcopy(model).double(), sites),
            False: ModuleHooks(model, sites),
        }
        self._order = [architecture.taps.first, *sites] if self.upstream.spec else list(sites)
        self._features: tuple[Array, dict[bool, Array]] | None = None
        self.taps = architecture.taps.ordered(self._order)

    def features(self, samples: Array, upstream: bool = True) -> Array:
        """The first tap, from upstream's front end or from ours in float64."""
        assert self.upstream.front_end and self.upstream.spec
        if self._features is None or self._features[0] is not samples:
            self._features = (
                samples,
                {True: self.upstream.front_end(samples), False: self.upstream.spec(samples)},
            )
        return self._features[1][upstream]

    def span(self, tap: str, given: Collection[str]) -> list[str]:
        """The steps that lead to `tap` from the given taps before it."""
        constants = self.architecture.taps.constants
        steps = [tap]
        for name in reversed(self._order[: self._order.index(tap)]) if tap not in constants else ():
            if name not in given:
                steps.insert(0, name)
            elif name not in constants:
                break
        return steps

    def run(self, request: Pass) -> dict[str, Array]:
        """Each tap as the reference computes it, before any replacement."""
        recorded = self._run(request, None)
        return {name: recorded[name] for name in self.taps if name in recorded}

    def operations(self, request: Pass) -> dict[Place, Op]:
        """The operations that a pass performs."""
        found: dict[Place, Op] = {}
        self._run(request, found)
        span = self.span(request.only, request.given) if request.only else self._order
        return {place: op for place, op in found.items() if place[0] in span or isinstance(op, Choice)}

    def _run(self, request: Pass, seen: dict[Place, Op] | None) -> dict[str, Array]:
        hooked = self._hooked[request.float64]
        context = Context(hooked.parameters, self.upstream.rope_base)
        steps = Steps(self._order, context, request.edits)
        steps.given, steps.seen = request.given, seen
        if request.only:
            steps.wanted = [request.only]
            steps.skipped = set(self._order) - set(self.span(request.only, request.given))
        hooked.begin(steps)
        with torch.no_grad(), contextlib.suppress(Finished):
            chosen = {**self.architecture.defaults, **request.options}
            options = steps.perform(Choice("", context, chosen), lambda: chosen)
            x = self._start(request, steps)
            steps.context = replace(steps.context, frames=len(x))
            with Calls(steps, self.upstream, request.float64):
                self.upstream.forward(hooked.model, x[None], options)
            raise DumpError(
                f"this version of {self.upstream.library} never computed {steps.current}.\n"
                "Install the version that constraints.txt pins."
            )
        return steps.recorded

    def _start(self, request: Pass, steps: Steps) -> torch.Tensor:
        if self.upstream.spec is None:
            return torch.tensor(request.source)
        features = torch.tensor(self.features(request.source, upstream=request.float64))
        if steps.watching:
            unedited = features
            op = FrontEnd("", steps.context, self.upstream.spec, request.source, np.float64)
            features = steps.perform(
                op if request.float64 else replace(op, dtype=np.float32), lambda: unedited
            )
        return steps.reach(features.to(torch.float64 if request.float64 else torch.float32))
