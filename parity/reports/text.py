"""The report for a terminal: the verdict, what to do, the evidence, and the verdict again with its cause."""

from collections import Counter
from collections.abc import Iterable, Iterator

from parity.reports import summary
from parity.reports.findings import findings, told
from parity.reports.format import printable, table
from parity.verdict.result import Case, Judgement

_MOST_IN_FULL = 3


def render(report: Judgement) -> str:
    opening = summary.lead(report)
    if not (report.from_goldens and opening):  # a red gate's lead holds its verdict
        opening.insert(0, summary.headline(report))
    notes = [f"note: {note}" for note in report.notes]
    run = table(summary.report_facts(report).items(), "<<")
    return _joined([opening, *_failures(report), notes, *_cases(report), run, [summary.last_line(report)]])


def failures(report: Judgement) -> str:
    """Only what did not pass."""
    return _joined([*_failures(report), [summary.last_line(report)]])


def _joined(paragraphs: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs if lines) + "\n"


def _failures(report: Judgement) -> Iterator[list[str]]:
    """A fault that many inputs meet is told once."""
    seen: dict[object, str] = {}
    for case in summary.worst_first(case for case in report.cases if not case.passed):
        if case.minor:
            causes: object = [(row.name, row.cause and row.cause.faults) for row in case.failures[:1]]
        else:
            causes = [each.ids or each.lines for each in findings(case)]
        symptom = repr([causes, [problem.message for problem in case.problems], case.doubt, case.lead])
        lines = told(case)
        if symptom in seen and (case.minor or not report.from_goldens):
            lines = [] if case.minor else [f"the same as {seen[symptom]}"]
        elif case.shortest:
            lines.append(f"{summary.SHORTEST}: {case.shortest}")
        seen.setdefault(symptom, case.name)
        if lines and len(report.cases) > 1:
            lines += summary.next_step(report, case) if case.command else []
            lines = [f"{case.name}:", *(f"  {line}" for line in lines)]
        yield lines


def _cases(report: Judgement) -> Iterator[list[str]]:
    full, tally = [case for case in report.cases if not case.minor], []
    if len(full) > _MOST_IN_FULL:
        full = [max(full, key=_badness)]
        counts = sorted(Counter(case.verdict for case in report.cases).items())
        said = ", ".join(f"{count} {verdict}" for verdict, count in counts)
        tally = [f"{len(report.cases)} cases: {said}. The worst is {full[0].name}."]
    yield tally
    for case in full:
        yield from _full(case, report.detailed)
    shown = set(map(id, full))
    yield [
        _one_line(case)
        for case in report.cases
        if id(case) not in shown or (report.from_goldens and case.passed)
    ]


def _badness(case: Case) -> tuple[bool, bool, float]:
    return case.failed, not case.passed, max((row.share or 0 for row in case.rows), default=0)


def _full(case: Case, detailed: bool) -> Iterator[list[str]]:
    header, *rows = summary.taps(case, detailed)
    yield [case.name, *(table([header, *rows], "<<".ljust(len(header), ">")) if rows else ())]
    notes = [f"note: {note}" for note in summary.notes(case, detailed)]
    yield [*table(summary.facts(case, detailed).items(), "<<"), *notes]


def _one_line(case: Case) -> str:
    if case.passed:
        detail = "; ".join(filter(None, [summary.closeness(case), case.against_single]))
    else:
        detail = f"at {case.first_bad.name}" if case.first_bad else summary.one_line(case)
    return f"{summary.word(case)}  {case.name}: {detail}"
