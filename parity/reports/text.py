"""The report for a terminal."""

from collections import Counter

from parity.reports import summary
from parity.reports.format import heading, number, printable, table, times
from parity.verdict.result import Case, Judgement, Row

_HEADER = ("tap", "shape", "error", "limit", "frame", "channel", "accumulated", "f16 room", "verdict")
_LEGEND = (
    "frame, channel: the worst one's error over its limit. f16 room: 65504 over the tap's largest value."
)


_MOST_IN_FULL = 3


def render(report: Judgement) -> str:
    lead = "".join(f"{printable(line)}\n" for line in summary.lead(report))
    return (lead and f"{lead}\n") + verdict_part(report) + findings_part(report)


def verdict_part(report: Judgement) -> str:
    """All that is known before causes are sought."""
    lines = heading(summary.report_facts(report), report.notes)
    full = [case for case in report.cases if not case.minor]
    cases = report.cases
    if len(full) > _MOST_IN_FULL:
        full = [max(full, key=_badness)]
        counts = Counter(case.verdict for case in cases)
        tally = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
        lines += ["", printable(f"{len(cases)} cases: {tally}. The worst is {full[0].name}.")]
        cases = [*full, *(case for case in cases if case is not full[0])]
    shown = set(map(id, full))
    for previous, case in zip([None, *cases], cases, strict=False):
        if previous is None or {id(case), id(previous)} & shown:
            lines.append("")
        lines += _full(case) if id(case) in shown else []
        lines += _one_line(case) if id(case) not in shown or (report.from_goldens and case.passed) else []
    if any(case.rows for case in full):
        lines += ["", _LEGEND]
    return "\n".join([*lines, "", printable(summary.headline(report))]) + "\n"


def findings_part(report: Judgement) -> str:
    if report.passed or not report.cases:
        return ""
    return "\n".join(["", *_failures(report), last_line(report)]) + "\n"


def _badness(case: Case) -> tuple[bool, bool, float]:
    return case.failed, not case.passed, max((row.share or 0 for row in case.rows), default=0)


def _cells(row: Row) -> tuple[str, ...]:
    tap, verdict, shape, error, _, limit, frame, channel = summary.cells(row)
    return tap, shape, error, limit, frame, channel, number(row.accumulated), times(row.headroom), verdict


def _full(case: Case) -> list[str]:
    shown = [row for row in case.rows if row.status != "skipped"]
    lines = [printable(case.name), *(table([_HEADER, *map(_cells, shown)], "<>>>>>>><") if shown else ())]
    return lines + list(map(printable, summary.remarks(case)))


def _one_line(case: Case) -> list[str]:
    if case.passed:
        detail = "; ".join(filter(None, [summary.closeness(case), case.against_single]))
    else:
        detail = f"at {case.first_bad.name}" if case.first_bad else summary.one_line(case)
    return [printable(f"{summary.word(case)}  {case.name}: {detail}")]


def _failures(report: Judgement) -> list[str]:
    lines, seen = [], set()
    for case in (case for case in report.cases if not case.passed):
        # A sweep meets one fault at many lengths; it is told once.
        causes = ((row.name, *(row.cause.faults if row.cause else ())) for row in case.failures[:1])
        symptom = (*causes, *(problem.message for problem in case.problems), case.doubt)
        if not (case.minor and symptom in seen):
            seen.add(symptom)
            notes = [f"{summary.SHORTEST}: {case.shortest}"] if case.shortest else []
            repeat = summary.next_step(report, case) if case.command and len(report.cases) > 1 else []
            lines += [f"{case.name}:", *(f"  {line}" for line in (*repeat, *notes, *summary.findings(case)))]
    return [*map(printable, lines), ""] if lines else []


def last_line(report: Judgement) -> str:
    if report.passed or not report.cases:
        return printable(summary.headline(report))
    first = summary.worst_first(report.cases)[0]
    if first.lead:
        return printable(f"{summary.word(first)}{summary.share_of_cases(report)}: {first.lead}")
    where = f"the first bad tap is {first.first_bad.name}: " if first.first_bad else ""
    said = f"{summary.word(first)}{summary.share_of_cases(report)}: {where}{first.description or 'nothing was judged'}"
    located = [each for each in first.departures if first.first_bad and first.first_bad.name in each.taps]
    return printable(said + "".join(f"; {each.title}, at {each.blamed.place}" for each in located[:1]))
