"""`--sweep`: the inputs that expose ports, and the shortest one that shows each failure."""

from parity.inputs.clip import Clip
from parity.inputs.kinds import Inputs
from parity.progress import counted
from parity.runs import invariance
from parity.runs.session import Session
from parity.verdict.result import Case


def sweep(session: Session, inputs: Inputs) -> list[Case]:
    def judged(kind: str, length: int) -> list[Case]:
        return [
            case
            for found, _ in session.windows(inputs.signal(f"{kind}:{length}"), minor=True)
            for case in found
        ]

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
    return cases + session.surviving("invariance", lambda: invariance_cases(session, clip, other))


def _symptom(case: Case) -> str:
    return case.first_bad.name if case.first_bad else case.problems[0].name


def invariance_cases(session: Session, clip: Clip, other: Clip) -> list[Case]:
    """Whether the result for `clip` depends on how the engine is run. `other` is another, longer input."""
    engine = session.engine
    with engine.twin().started(engine.task) as fresh:
        single = session.single(clip, minor=True, engine=fresh)
    variants = [
        *invariance.untapped(engine, clip.source),
        *invariance.swept(engine, clip.source, other.source),
    ]
    cases = session.variants(single, variants)
    for case in cases:
        case.command = session.repeat({**clip.settings, "sweep": True})
    return cases
