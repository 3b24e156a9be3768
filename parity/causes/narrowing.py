"""From a failing step to the first wrong operation inside it, by tensors of the engine's that are no taps.

Nothing here changes a verdict.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from dumps.format import Array
from dumps.reference import Pass, ops
from dumps.reference.ops import Attention, Edit, Linear, Op, Place, Proceed
from dumps.spool import Spool
from parity.capture.candidates import Candidate
from parity.faults.fault import name_of, plain_exponents
from parity.match.matching import FURTHEST
from parity.replay.replay import Replay
from parity.verdict.limits import floors_of, limit_of

_SAMPLED = 512


@dataclass
class _Operation:
    place: Place
    name: str
    bias: Array | None  # of a product, which an engine may add later
    shown_by: str | None = None  # the engine's tensor that is meant to be its result
    error: float = 0.0
    right: bool = False

    @property
    def key(self) -> str:
        return repr(self.place)


def narrowed(replay: Replay, tap: str, candidates: Sequence[Candidate]) -> str | None:
    """Which operations of the step to `tap` can hold its fault, if the engine's tensors tell."""
    request = replace(replay.request, only=tap)
    operations, truth = _observed(request, replay.model.run)
    honest = _observed(request, lambda each: replay.passes.honest(each, replay.precision))[1]
    for each in operations:
        _match(each, truth[each.key], honest[each.key], candidates)
    right = [each for each in operations if each.right]
    for each in operations:
        if not each.right and each.shown_by in (other.shown_by for other in right):
            each.shown_by = None

    def is_borne_out(suspect: _Operation) -> bool:
        """Something right is computed from it, so its own result, given or not, was right."""
        later = right and operations.index(right[-1]) > operations.index(suspect)
        tainted = (
            _observed(replace(request, float64=False), replay.model.run, suspect.place)[1] if later else {}
        )
        return any(np.isnan(tainted[each.key]).any() for each in right if each.key in tainted)

    suspects = (each for each in operations if not (each.right or is_borne_out(each)))
    first = next(suspects, None)
    if not any(each.shown_by for each in operations):
        return None
    if first is None:
        return f"the fault comes after {operations[-1].name}, its last operation"
    wrong = next(
        (each for each in operations[operations.index(first) :] if each.shown_by and not each.right), None
    )
    if wrong is None:
        return f"all is right before {first.name}; no tensor of the engine's matches that or what follows from it"
    evidence = plain_exponents(f"{wrong.shown_by} is {wrong.error:.2g} off")
    if wrong is first:
        return f"the first wrong operation is {first.name} ({evidence})"
    return f"the first wrong operation lies between {first.name} and {wrong.name} ({evidence})"


def _observed(
    request: Pass, run: Callable[[Pass], Any], tainted: Place | None = None
) -> tuple[list[_Operation], Spool]:
    """The operations of a step, and their results. That of `tainted` becomes NaN."""
    operations, results = list[_Operation](), Spool()

    def where(op: Op, place: Place) -> bool:
        if isinstance(op, ops.Choice | ops.FrontEnd | ops.Positions | ops.Result):
            return False
        name = name_of(op) + ("" if place[0] == request.only else f" in {place[0]}")
        bias = op.bias.numpy() if isinstance(op, Linear) and op.bias is not None else None
        operations.append(_Operation(place, name, bias))
        return True

    def apply(op: Op, proceed: Proceed) -> Any:
        result = proceed(op)
        result = torch.full_like(result, torch.nan) if operations[-1].place == tainted else result
        results[operations[-1].key] = result.numpy().copy()
        return result

    run(replace(request, edits=[Edit(Op, apply, where=where), *request.edits]))
    return operations, results


def _forms(operation: _Operation, result: Array) -> Iterator[Array]:
    """The layouts that an engine may have it in. Each is a view."""
    yield result
    if operation.place[1] is Attention:
        yield result.swapaxes(1, 2)
    elif result.ndim > 1:
        yield np.moveaxis(result, -1, min(1, result.ndim - 2))


def _match(operation: _Operation, truth: Array, honest: Array, candidates: Sequence[Candidate]) -> None:
    at = np.random.default_rng(0).integers(truth.size, size=_SAMPLED)
    samples = {
        each: each.value.flat[at].astype(np.float64) for each in candidates if each.value.size == truth.size
    }

    def nearest(value: Array) -> tuple[float, int, Candidate | None]:
        gaps = (
            (
                float(np.nan_to_num(np.linalg.norm(sample - wanted) / np.linalg.norm(wanted), nan=1)),
                number,
                each,
            )
            for number, wanted in enumerate(form.flat[at] for form in _forms(operation, value))
            for each, sample in samples.items()
        )
        with np.errstate(all="ignore"):
            return min(gaps, key=lambda gap: gap[0], default=(1.0, 0, None))

    gap, number, found = nearest(truth)
    if found is None or gap > FURTHEST:
        return
    expected, beside = (list(_forms(operation, each))[number] for each in (truth, honest))
    floor = floors_of([{"": beside}], {"": expected})[""]
    error = floor.measure(np.asarray(found.value, np.float64).reshape(expected.shape), expected)
    operation.right = error.within(limit_of(floor))
    if not operation.right and operation.bias is not None:
        # The product alone may be all that the engine shows, or its bias may be what it dropped.
        bare, _, same = nearest(truth - operation.bias)
        if same is found and bare < gap / 2:
            return
    operation.shown_by, operation.error = found.name, error.tensor
