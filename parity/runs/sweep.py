"""`--sweep`: the inputs that expose ports, and the shortest one that shows each failure."""

from typing import TYPE_CHECKING

from parity.errors import EngineCrash
from parity.inputs.kinds import Inputs
from parity.progress import counted
from parity.runs.invariance import invariance_cases
from parity.verdict.result import Case

if TYPE_CHECKING:
    from parity.runs.run import Session


def sweep(session: "Session", inputs: Inputs) -> list[Case]:
    def judged(kind: str, length: int) -> list[Case]:
        return [case for case, _ in session.windows(inputs.signal(f"{kind}:{length}"), minor=True)]

    def shortest(kind: str, good: int, bad: int, symptom: str) -> int:
        """Bisect between a length that passed and one that failed, trying the shortest valid one first."""
        least = inputs.architecture.input.shortest
        length = least if good < least else (good + bad) // 2
        while good < length < bad:
            if any(case.failed and _symptom(case) == symptom for case in judged(kind, length)):
                bad = length
            else:
                good = length
            length = (max(good, least - 1) + bad + 1) // 2
        return bad

    cases: list[Case] = []
    reduced = set()
    passed_below: dict[str, int] = {}
    for kind, length in counted("the sweep", inputs.sweep()):
        found = judged(kind, length)
        failed = next((case for case in found if case.failed), None)
        if failed is None:
            passed_below[kind] = length
        elif (symptom := _symptom(failed)) not in reduced:
            reduced.add(symptom)
            clip = inputs.signal(f"{kind}:{shortest(kind, passed_below.get(kind, 0), length, symptom)}")
            failed.command, failed.shortest = session.repeat(clip.settings), clip.name
        cases += found
    clip, other = map(inputs.signal, inputs.pair)
    try:
        variants = list(invariance_cases(session, clip, other))
    except EngineCrash as crash:
        variants = [session.crashed("invariance", crash)]
    for case in variants:
        case.command = session.repeat({**clip.settings, "sweep": True})
    return cases + variants


def _symptom(case: Case) -> str:
    return case.first_bad.name if case.first_bad else case.problems[0].name
