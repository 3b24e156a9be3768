"""`--calibrate`. It runs upstream's model, which only `parity` can, so this is the one place that calls on it."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from convert.checkpoint.containers import Array
from convert.errors import ConvertError
from convert.formats import blocks
from convert.spec import Plan

Rounding = tuple[str, str]  # a checkpoint's matrix, and a type


@dataclass(frozen=True)
class Calibrated:
    stored: Callable[[str, str], Array | None]  # a matrix's bytes in a type, if they are not the plain ones
    note: str = ""

    def applied_to(self, plan: Plan) -> Plan:
        return replace(plan, tensors=[replace(each, calibrated=self.stored) for each in plan.tensors])


def by_source(plan: Plan, types: Mapping[str, str]) -> dict[str, str]:
    """If a file holds a tied matrix twice, the last one is its head."""
    return {source: types[tensor.name] for tensor in plan.tensors for source in tensor.sources}


def shown_progress() -> AbstractContextManager[None]:
    from parity.progress import on_stderr

    return on_stderr()


def calibrated(
    plan: Plan, types: Mapping[str, str], paths: Sequence[str | os.PathLike[str]], outputs: Sequence[Path]
) -> Calibrated:
    if set(types.values()).isdisjoint(blocks.TYPES):
        raise ConvertError(
            "--calibrate chooses the rounding of a quantized type, and this file has none. Add --type q5_0, say."
        )
    from parity.errors import Bug, ParityError
    from parity.refusals import as_parity_error

    try:
        with as_parity_error():
            from parity.studies.quant.calibration import calibrate

            return calibrate(plan.arch, plan.checkpoint, by_source(plan, types), paths, outputs)
    except Bug:
        raise
    except ParityError as error:
        raise ConvertError(" ".join(str(error).splitlines())) from error
