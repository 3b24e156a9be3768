"""`--allow`: a known departure is a fault of the catalogue, put into the reference too.

Its id is NAME[=VALUE][@PLACE]. PLACE is a tap, an operation of a block, or TAP/OPERATION.
"""

import contextlib
import difflib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dumps.errors import out_of_memory
from dumps.format import Array
from dumps.reference import HookedModel, Pass
from dumps.reference.ops import Choice, Edit, Op, Place, Proceed
from dumps.taps import conform
from parity.errors import ParityError
from parity.faults.catalogue import ALLOWED
from parity.faults.fault import Fault, Hypothesis, plain_exponents, role_of, slug
from parity.faults.ids import is_of_a_graph
from parity.verdict.limits import distance

_FROM_A_CAUSE = "Paste the id that a failing run prints beside its cause."


def id_of(hypothesis: Hypothesis, tap: str = "") -> str:
    """With `tap`, it allows the fault in the step to that tap alone."""
    place = "/".join(filter(None, (hypothesis.tap or tap, slug(hypothesis.role))))
    value = "" if hypothesis.value is None else "=" + _spelled(hypothesis.value)
    return hypothesis.fault.id + value + (place and f"@{place}")


def _spelled(value: Any) -> str:
    if isinstance(value, tuple):
        return ":".join(map(_spelled, value))
    if isinstance(value, float):
        return plain_exponents(f"{value:.10g}")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _typed(text: str, like: Any) -> Any:
    """A ValueError if the text is not a value of the same form as `like`."""
    if isinstance(like, tuple):
        return tuple(_typed(*each) for each in zip(text.split(":"), like, strict=True))
    if isinstance(like, float) and not math.isfinite(float(text)):
        raise ValueError(text)
    return type(like)(text)


def _value(given: str, text: str | None, fault: Fault, op: Op) -> Any:
    usual = fault.usual(op)
    if None in usual and text is None:
        return None
    for value in usual:
        if text == _spelled(value) or (
            text is None and len(usual) == 1 and not (fault.neutral or fault.guess)
        ):
            return value
    with contextlib.suppress(ValueError):
        if text is not None and usual and (fault.neutral or fault.guess or type(usual[0]) in (int, float)):
            return _typed(text, usual[0])
    example = f"{fault.id}={_spelled(usual[0])}" if usual and usual != [None] else fault.id
    raise ParityError(f"--allow {given} does not have the form of {example}.\n{_FROM_A_CAUSE}")


def rounds(given: str) -> bool:
    """Whether a valid id names a rounding."""
    return ALLOWED[re.split("[=@]", given)[0]].rounds


def edit(given: str) -> Edit:
    head, _, place = given.partition("@")
    name, equals, text = head.partition("=")
    if is_of_a_graph(given):
        raise ParityError(
            f"--allow {given} names a departure in a ggml graph, and no graph is judged here.\n"
            "Leave it out, or judge the program itself, with parity run --capture."
        )
    if name not in ALLOWED:
        (nearest,) = difflib.get_close_matches(name, ALLOWED, n=1, cutoff=0)
        raise ParityError(
            f"--allow {given} is no known departure; the nearest is {nearest}.\n{_FROM_A_CAUSE}"
        )
    fault = ALLOWED[name]

    def where(op: Op, at: Place) -> bool:
        role = slug(role_of(at, op))
        return place in ("", at[0], role, f"{at[0]}/{role}") and fault.when(op) and not is_already_so(op)

    def is_already_so(op: Op) -> bool:
        return bool(fault.neutral and equals and _spelled(fault.neutral(op)) == text)

    def apply(op: Op, run: Proceed) -> Any:
        value = _value(given, text if equals else None, fault, op)
        try:
            return fault.change(op, value, run)
        except (LookupError, ValueError, RuntimeError, ArithmeticError) as error:
            if out_of_memory(error):
                raise
            raise ParityError(
                f"--allow {given} does not fit this model and input.\n{_FROM_A_CAUSE}"
            ) from error

    return Edit(fault.on, apply, reshapes=fault.reshapes, where=where)


def unneeded(
    model: HookedModel, request: Pass, allow: Sequence[str], engine: Mapping[str, Array]
) -> dict[str, str]:
    """The allowances that the engine does not show, each with the reason. `request` has all their edits."""
    struck: dict[str, set[str]] = {each: set() for each in allow}

    def noting(given: str, edit: Edit) -> Edit:
        def where(op: Op, place: Place) -> bool:
            if selected := edit.selects(op, place):
                struck[given].add(place[0])
            return selected

        return replace(edit, where=where)

    request = replace(request, given=engine, float64=False)
    edits = dict(zip(allow, request.edits, strict=True))
    allowed = model.run(replace(request, edits=[noting(*each) for each in edits.items()]))

    def error(tap: str, taps: Mapping[str, Array]) -> float:
        expected = taps.get(tap, np.zeros(0))
        actual = conform(engine[tap], expected.shape)[0]
        return distance(actual, expected).tensor if actual.shape == expected.shape else math.inf

    found = {}
    for given, steps in struck.items():
        others = [edit for each, edit in edits.items() if each != given]
        everywhere = edits[given].kind is Choice
        taps = [
            tap for tap in allowed if tap in engine and (everywhere or steps & set(model.span(tap, engine)))
        ]
        if not steps:
            found[given] = "it matches nothing in this model"
        elif taps and all(
            error(tap, model.run(replace(request, edits=others, only=tap))) <= error(tap, allowed)
            for tap in taps
        ):
            found[given] = "the engine does not depart from upstream in that way"
    return found
