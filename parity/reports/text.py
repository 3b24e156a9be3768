"""The report for a terminal."""

from parity.reports import summary
from parity.reports.format import heading, number, printable, table, times
from parity.verdict.result import Case, Judgement, Row

_HEADER = ("tap", "shape", "error", "limit", "frame", "channel", "accumulated", "f16 room", "verdict")
_LEGEND = (
    "frame, channel: the worst one's error over its limit. f16 room: 65504 over the tap's largest value."
)


def render(report: Judgement) -> str:
    lines = heading(report.facts, report.notes)
    for previous, case in zip([None, *report.cases], report.cases, strict=False):
        if not (case.minor and previous and previous.minor):
            lines.append("")
        lines += _one_line(case) if case.minor else _full(case)
    if any(case.rows and not case.minor for case in report.cases):
        lines += ["", _LEGEND]
    return "\n".join([*lines, "", *_failures(report), last_line(report)]) + "\n"


def _cells(row: Row) -> tuple[str, ...]:
    tap, verdict, shape, error, _, limit, frame, channel = summary.cells(row)
    return tap, shape, error, limit, frame, channel, number(row.accumulated), times(row.headroom), verdict


def _full(case: Case) -> list[str]:
    shown = [row for row in case.rows if row.status != "skipped"]
    lines = [printable(case.name), *(table([_HEADER, *map(_cells, shown)], "<>>>>>>><") if shown else ())]
    return lines + list(map(printable, summary.remarks(case)))


def _one_line(case: Case) -> list[str]:
    if case.passed:
        detail = "; ".join(
            filter(None, [f"at most {summary.worst_share(case)} its limit", case.against_single])
        )
    else:
        detail = f"at {case.first_bad.name}" if case.first_bad else summary.one_line(case)
    return [printable(f"{'pass' if case.passed else 'FAIL'}  {case.name}: {detail}")]


def _failures(report: Judgement) -> list[str]:
    lines, seen = [], set()
    for case in (case for case in report.cases if not case.passed):
        # A sweep meets one fault at many lengths; it is told once.
        causes = ((row.name, *(row.cause.faults if row.cause else ())) for row in case.failures[:1])
        symptom = (*causes, *(problem.message for problem in case.problems))
        if not (case.minor and symptom in seen):
            seen.add(symptom)
            notes = [f"{summary.SHORTEST}: {case.shortest}"] if case.shortest else []
            repeat = [f"repeat it with: {case.command}"] if case.command and len(report.cases) > 1 else []
            lines += [f"{case.name}:", *(f"  {line}" for line in (*repeat, *notes, *summary.findings(case)))]
    return [*map(printable, lines), ""] if lines else []


def last_line(report: Judgement) -> str:
    failed, count = [case for case in report.cases if not case.passed], len(report.cases)
    if not failed:
        return summary.headline(report)
    first, share = failed[0], f" in {len(failed)} of {count} cases" if count > 1 else ""
    where = f"the first bad tap is {first.first_bad.name}: " if first.first_bad else ""
    return printable(f"FAIL{share}: {where}{first.description or 'nothing was judged'}")
