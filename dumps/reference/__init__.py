"""The reference: upstream's own code, called and hooked. Importing this imports torch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from dumps.errors import DumpError, out_of_memory
from dumps.format import Array
from dumps.reference.ops import Choice, Op, Place, Result, hollow
from dumps.reference.parameters import Parameters, Recent
from dumps.reference.steps import Finished, Recorded, Steps
from dumps.reference.steps import Pass as Pass
from dumps.upstream import Architecture, Upstream

_OPERATIONS_BYTES = 256 << 20


class HookedModel:
    """`dumps.traced` has the two kinds: with a table of names, and with the taps that tracing finds."""

    rounds_weights = False  # an honest run does, since no file says how the engine has them
    shapes: Mapping[str, tuple[int, ...]] | None = None  # of the taps, where they are known without a pass
    matrices: Mapping[str, set[str]] = {}  # the checkpoint's tensors in each step's products, once it has run
    inner_taps: Sequence[str] = ()  # those that are judged only if a dump names them
    taps: list[str]

    def __init__(
        self, architecture: Architecture, upstream: Upstream, tensors: Mapping[str, torch.Tensor]
    ) -> None:
        self.architecture, self.upstream, self.tensors, self._recent = (
            architecture,
            upstream,
            tensors,
            Recent(),
        )
        self.size = sum(parameter.numel() for parameter in upstream.model.parameters())

    def on(self, source: Array, named: Mapping[str, Array] | None = None, label: str = "") -> "HookedModel":
        """The model with the taps that it has on this input, and for the dump `label` that holds `named`."""
        return self

    def knows(self, name: str) -> bool:
        """Whether a dump that holds this name gives the model another tap, or is refused."""
        return False

    @property
    def notes(self) -> list[str]:
        return []

    def no_floor(self, precision: str) -> str | None:
        """Why honest runs at this precision cannot be made, if so."""
        return None

    def chooses(self, tap: str, given: Collection[str]) -> bool:
        """Whether floats choose a way in the steps to `tap`, as they do among experts."""
        return False

    def features(self, samples: Array, upstream: bool = True) -> Array:
        """The first tap, from upstream's front end or from ours in float64."""
        raise NotImplementedError

    def span(self, tap: str, given: Collection[str]) -> list[str]:
        """The steps that lead to `tap` from the given taps before it."""
        raise NotImplementedError

    def run(self, request: Pass, on_tap: Callable[[], None] = lambda: None, **listeners: Any) -> Recorded:
        """Each tap as the reference computes it, before any replacement.

        After an edit that reshapes, the taps that upstream could not go on to are left out.
        """
        steps = Steps(self.taps, request, on_tap=on_tap, **listeners)
        try:
            with torch.no_grad():
                self._run(steps, self._copies(request.float64))
            lost = next(name for name in steps.wanted if name not in steps.recorded)
            raise DumpError(
                f"on the engine's values the model goes another way, and never computes {lost}.\n"
                "Leave out the taps before the place where it branches."
            )
        except Finished:
            pass
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if not steps.reshaped or out_of_memory(error):
                raise
        steps.recorded.reorder(self.taps)
        return steps.recorded

    def operations(self, request: Pass) -> dict[Place, Op]:
        """The operations that a pass performs. Those of a long span's later steps keep their shapes alone."""
        found: dict[Place, Op] = {}
        span = self.span(request.only, request.given) if request.only else self.taps
        room = _OPERATIONS_BYTES

        def note(place: Place, op: Op) -> None:
            nonlocal room
            if place[0] in span or isinstance(op, Choice):
                keep = room > 0 or len(span) == 1 or place[:2] == (span[-1], Result)
                found[place] = op if keep else hollow(op)
                room -= sum(value.nbytes for value in vars(op).values() if isinstance(value, torch.Tensor))

        self.run(request, on_operation=note)
        return found

    def _copies(self, float64: bool) -> Parameters:
        return Parameters(self.tensors, torch.float64 if float64 else torch.float32, self._recent)

    def _run(self, steps: Steps, copies: Parameters) -> None:
        raise NotImplementedError
