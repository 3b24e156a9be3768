"""The reference: upstream's own code, called and hooked. Importing this imports torch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from convert.checkpoint import Checkpoint, ConvertError
from dumps.errors import DumpError, out_of_memory
from dumps.format import Array
from dumps.reference.calls import Calls
from dumps.reference.modules import ModuleHooks
from dumps.reference.ops import Choice, Context, Edit, FrontEnd, Op, Place, Result, hollow
from dumps.reference.parameters import Parameters, Recent
from dumps.reference.steps import Finished, Recorded, Steps
from dumps.upstream import Architecture, Options

_OPERATIONS_BYTES = 256 << 20


@dataclass(frozen=True)
class Pass:
    """What to compute."""

    source: Array  # samples or token ids
    options: Options = field(default_factory=dict)  # those left out have their defaults
    float64: bool = True  # else float32, starting from our float64 front end
    given: Mapping[str, Array] = field(default_factory=dict)  # those that fit replace the taps, once recorded
    edits: Sequence[Edit] = ()
    only: str | None = None  # compute this tap alone, from the given taps before it
    # With `only`, earlier steps need not run. An edit that reshapes one of them forbids that.
    skip: bool = True
    jitter: tuple[int, float] | None = None  # a seed, and the size of noise on what decides integers


class HookedModel:
    rounds_weights = False  # an honest run does, since no file says how the engine has them
    shapes: Mapping[str, tuple[int, ...]] | None = None  # of the taps, where they are known without a pass
    matrices: Mapping[str, set[str]] = {}  # as `Steps` has them, once a whole pass has run
    inner_taps: Sequence[str] = ()  # those that are judged only if a dump names them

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
        self._hooks, recent = ModuleHooks(model, sites), Recent()
        self._parameters = {
            dtype: Parameters(model, dtype, recent) for dtype in (torch.float32, torch.float64)
        }
        self.size = sum(parameter.numel() for parameter in model.parameters())
        self._order = [architecture.taps.first, *sites] if self.upstream.spec else list(sites)
        self._features: tuple[Array, dict[bool, Array]] | None = None
        self.taps = architecture.taps.ordered(self._order)

    def on(self, source: Array, named: Mapping[str, Array] | None = None, label: str = "") -> "HookedModel":
        """The model with the taps that it has on this input, and for the dump `label` that holds `named`."""
        return self

    def knows(self, name: str) -> bool:
        """Whether a dump that holds this name gives the model another tap, or is refused."""
        return False

    @property
    def tensors(self) -> Mapping[str, torch.Tensor]:
        """Its own, by name: parameters and buffers."""
        model = self.upstream.model
        return {**dict(model.named_parameters()), **dict(model.named_buffers())}

    @property
    def notes(self) -> list[str]:
        return []

    def no_floor(self, precision: str) -> str | None:
        """Why honest runs at this precision cannot be made, if so."""
        return None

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

    def run(self, request: Pass, on_tap: Callable[[], None] = lambda: None, **listeners: Any) -> Recorded:
        """Each tap as the reference computes it, before any replacement.

        After an edit that reshapes, the taps that upstream could not go on to are left out.
        """
        recorded = self._run(request, on_tap=on_tap, **listeners)
        recorded.reorder(self.taps)
        return recorded

    def operations(self, request: Pass) -> dict[Place, Op]:
        """The operations that a pass performs. Those of a long span's later steps keep their shapes alone."""
        found: dict[Place, Op] = {}
        span = self.span(request.only, request.given) if request.only else self._order
        room = _OPERATIONS_BYTES

        def note(place: Place, op: Op) -> None:
            nonlocal room
            if place[0] in span or isinstance(op, Choice):
                keep = room > 0 or len(span) == 1 or place[:2] == (span[-1], Result)
                found[place] = op if keep else hollow(op)
                room -= sum(value.nbytes for value in vars(op).values() if isinstance(value, torch.Tensor))

        self._run(request, on_operation=note)
        return found

    def _run(self, request: Pass, **listeners: Any) -> Recorded:
        parameters = self._parameters[torch.float64 if request.float64 else torch.float32]
        context = Context(parameters, self.upstream.rope_base)
        steps = Steps(self._order, context, request.edits)
        vars(steps).update(listeners, given=request.given)
        if request.only:
            span, constants = self.span(request.only, request.given), self.architecture.taps.constants
            steps.wanted, steps.skipped = [request.only], set(self._order) - set(span) if request.skip else ()
            before = [name for name in self._order[: self._order.index(span[0])] if name not in constants]
            steps.unused = set(before[:-1]) if request.skip else ()
        self._hooks.begin(steps, parameters.dtype)
        try:
            with torch.no_grad():
                chosen = {**self.architecture.defaults, **request.options}
                options = steps.perform(Choice("", context, chosen), lambda: chosen)
                x = self._start(request, steps)
                steps.context = replace(steps.context, frames=len(x))
                with Calls(steps, self.upstream, parameters):
                    self.upstream.forward(self._hooks.model, x[None], options)
        except Finished:
            self.matrices = self.matrices if request.only else steps.matrices
            return steps.recorded
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if steps.reshaped and not out_of_memory(error):
                return steps.recorded
            raise
        finally:
            self._hooks.end()
        raise DumpError(
            f"this version of {self.upstream.library} never computed {steps.current}.\n"
            "Install the version that constraints.txt pins."
        )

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
