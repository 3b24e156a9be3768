"""`--sweep`: the inputs that expose ports, and the shortest one that shows each failure."""

from dataclasses import replace

from parity import inputs
from parity.engines import Engine, open_engine
from parity.inputs import signals
from parity.runs import invariance
from parity.runs.session import Session
from parity.verdict.result import REDUCED_TO, Case

_SIGNAL_LENGTH = 37_000  # samples; no frame, row or chunk ends there


def _names(session: Session) -> list[str]:
    architecture = session.job.architecture
    lengths = {
        architecture.shortest,
        *(edge + step for edge in architecture.boundaries for step in (-1, 0, 1)),
    }
    valid = sorted(length for length in lengths if length >= architecture.shortest)
    if architecture.tokenize:
        return [f"tokens:{length}" for length in valid]
    return [f"speech:{length}" for length in valid] + [
        f"{kind}:{_SIGNAL_LENGTH}" for kind in signals.AUDIO if kind != "speech"
    ]


def sweep(session: Session) -> list[Case]:
    cases: list[Case] = []
    reduced = set()
    passed_below: dict[str, int] = {}
    for name in _names(session):
        kind, length = name.split(":")
        found = _judged(session, name)
        failed = next((case for case in found if not case.passed), None)
        if failed is None:
            passed_below[kind] = int(length)
        elif (symptom := _symptom(failed)) not in reduced:
            reduced.add(symptom)
            shortest = _shortest(session, kind, passed_below.get(kind, 0), int(length), symptom)
            failed.command = inputs.signal(
                session.job, session.model, f"{kind}:{shortest}"
            ).job.command_line()
            failed.facts[REDUCED_TO] = f"{kind}:{shortest}"
        cases += found
    return cases + session.surviving("invariance", lambda: _invariance(session))


def _judged(session: Session, name: str, causes: bool = True) -> list[Case]:
    return session.single(inputs.signal(session.job, session.model, name), causes=causes, minor=True)[0]


def _symptom(case: Case) -> str:
    return case.first_bad.name if case.first_bad else case.problems[0].name


def _shortest(session: Session, kind: str, good: int, bad: int, symptom: str) -> int:
    """Bisect between a length that passed and one that failed, trying the shortest valid one first."""
    least = session.job.architecture.shortest
    length = least if good < least else (good + bad) // 2
    while good < length < bad:
        cases = _judged(session, f"{kind}:{length}", causes=False)
        if any(not case.passed and _symptom(case) == symptom for case in cases):
            bad = length
        else:
            good = length
        length = (max(good, least - 1) + bad + 1) // 2
    return bad


def _invariance(session: Session) -> list[Case]:
    names = (
        ("tokens:37", "tokens:90") if session.job.architecture.tokenize else ("speech:37000", "noise:90000")
    )
    clip, other = (inputs.signal(session.job, session.model, name) for name in names)

    def reopen(threads: int | None) -> Engine:
        return open_engine(replace(session.job, threads=threads), session.model)

    with reopen(session.job.threads) as fresh:
        (baseline,) = fresh.run([clip.source])
    variants = [*invariance.untapped(session.engine, clip.source)]
    variants += invariance.swept(session.engine, clip.source, other.source, reopen)
    cases = session.judge_variants(clip, baseline, variants)
    for case in cases:
        case.command = session.job.command_line()
    return cases
