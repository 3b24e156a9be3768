"""The reference as a guide to which tensor is which tap."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from dumps.format import Array
from parity.capture.guides import Guide, Replayed
from parity.models.file import ModelFile
from parity.models.reference import Reference


def guide_to(
    reference: Reference, file: ModelFile | None, allow: Sequence[str] = ()
) -> Callable[[Array], Guide]:
    """For each input, steps of the reference with the weights of `file`. The last one made is kept."""
    last: list[tuple[Array, Guide]] = []

    def guide(source: Array) -> Guide:
        if not last or last[0][0] is not source:
            last[:] = [(source, _replayed(reference, file, allow, source))]
        return last[0][1]

    return guide


def _replayed(reference: Reference, file: ModelFile | None, allow: Sequence[str], source: Array) -> Guide:
    from parity.replay.baseline import Baseline

    baseline = Baseline(reference.hooked(file), source, reference.options, allow)
    model, table = baseline.model, baseline.model.architecture.taps
    request = replace(baseline.request, float64=False)

    def step(tap: str, given: Mapping[str, Array]) -> Array:
        found = model.run(replace(request, given=given, only=tap))
        # An allowance may leave upstream unable to go on, which the whole pass explains.
        return (found if tap in found else baseline.truth)[tap]

    if model.shapes:
        return Replayed(model.shapes, table.constants, step, table=table, knows=model.knows)
    shapes: dict[str, tuple[int, ...]] = {}
    stream: dict[str, Array] = {}
    for tap in model.taps:
        # The blocks of a stack all have one shape, so only its first is run.
        same = [
            value for name, value in stream.items() if table.ends_block(name) and _stack(name) == _stack(tap)
        ]
        value = same[0] if same else step(tap, stream)
        shapes[tap] = value.shape
        stream = stream if tap in table.constants else {tap: value}
    return Replayed(shapes, table.constants, step)


def _stack(tap: str) -> str:
    return re.sub(r"\d+(?=\D*$)", "", tap)
