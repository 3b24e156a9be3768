"""The report for a terminal."""

from parity.reports.format import heading, number, printable, table, times
from parity.verdict.limits import Distance
from parity.verdict.result import REDUCED_TO, SINGLE_RUN, Case, Judgement, Row

_HEADER = ("tap", "shape", "error", "limit", "frame", "channel", "accumulated", "f16 room", "verdict")
_LEGEND = (
    "frame, channel: the worst one's error over its limit. f16 room: 65504 over the tap's largest value."
)
_MOST_LINES = 12
_LITTLE_ROOM = 4


def render(report: Judgement) -> str:
    lines = heading(report.facts, report.notes)
    for previous, case in zip([None, *report.cases], report.cases, strict=False):
        if not (case.minor and previous and previous.minor):
            lines.append("")
        lines += _brief(case) if case.minor else _full(case)
    if any(case.rows and not case.minor for case in report.cases):
        lines += ["", _LEGEND]
    return "\n".join([*lines, "", *_conclusion(report)]) + "\n"


def _cells(row: Row) -> tuple[str, ...]:
    def share(part: str) -> str:
        if row.error is None or row.limit is None:
            return "-"
        return times(
            Distance(*[getattr(row.error, part)] * 3).share_of(Distance(*[getattr(row.limit, part)] * 3))
        )

    return (
        row.name + (f" ({', '.join(row.aliases)})" if row.aliases else ""),
        "-" if row.shape is None else "x".join(map(str, row.shape)),
        number(row.error.tensor if row.error else None),
        number(row.limit.tensor if row.limit else None),
        share("frame"),
        share("channel"),
        number(row.accumulated),
        times(row.headroom),
        "pass" if row.status == "pass" else "FAIL (follows)" if row.follows else "FAIL",
    )


def _full(case: Case) -> list[str]:
    shown = [row for row in case.rows if row.status != "skipped"]
    lines = [printable(case.name), *(table([_HEADER, *map(_cells, shown)], "<>>>>>>><") if shown else ())]
    lines += [printable(f"{name}: {value}") for name, value in case.facts.items()]
    return lines + [f"note: {printable(note)}" for note in (*case.notes, *overflow_warning(case))]


def overflow_warning(case: Case) -> list[str]:
    rooms = {row.name: row.headroom for row in case.rows if row.headroom is not None}
    name = min(rooms, key=rooms.__getitem__, default=None)
    if name is None or rooms[name] >= _LITTLE_ROOM:
        return []
    outcome = "overflows" if rooms[name] < 1 else f"is within {times(rooms[name])} of overflowing"
    return [f"{name} {outcome} f16, which matters to any backend that keeps activations in it"]


def _brief(case: Case) -> list[str]:
    if case.passed:
        worst = max(row.share or 0 for row in case.rows)
        detail = f"at most {times(worst)} its limit"
        detail += f"; {case.facts[SINGLE_RUN]}" if SINGLE_RUN in case.facts else ""
    else:
        detail = f"at {case.first_bad.name}" if case.first_bad else case.description or "nothing was judged"
    return [printable(f"{'pass' if case.passed else 'FAIL'}  {case.name}: {detail}")]


def findings(case: Case) -> list[str]:
    """Why a case failed: the first bad tap, then every other independent finding."""
    lines = [f"{problem.name}: {problem.message}" for problem in case.problems[:_MOST_LINES]]
    if len(case.problems) > _MOST_LINES:
        lines.append(f"and {len(case.problems) - _MOST_LINES} more, which --json lists")
    alike: dict[str, list[Row]] = {}
    for row in case.failures:
        alike.setdefault(row.cause.rpartition(" (")[0] if row.cause else row.name, []).append(row)
    for first, *others in alike.values():
        span = (
            f", judged over the {len(first.covers) + 1} steps from {first.covers[0]}" if first.covers else ""
        )
        lines.append(f"{'first bad tap' if first is case.first_bad else 'also'}: {first.name}{span}")
        lines.append(f"  error: {first.description}")
        if first.cause or first.searched:
            lines.append(
                f"  cause: {first.cause or 'none found; no fault in the catalogue reproduces this error'}"
            )
        if others:
            lines.append(f"  the same cause in: {', '.join(row.name for row in others)}")
    return lines


def _conclusion(report: Judgement) -> list[str]:
    count = len(report.cases)
    if report.passed:
        return ["PASS: parity holds" + (f" in all {count} cases" if count > 1 else "")]
    failed = [case for case in report.cases if not case.passed]
    lines, seen = [], set()
    for case in failed:
        # A sweep meets one fault at many lengths; it is told once.
        symptom = (*((row.name, row.fault) for row in case.failures[:1]), *(p.message for p in case.problems))
        if not (case.minor and symptom in seen):
            seen.add(symptom)
            notes = [f"{REDUCED_TO}: {case.facts[REDUCED_TO]}"] if REDUCED_TO in case.facts else []
            repeat = [f"repeat it with: {case.command}"] if case.command and count > 1 else []
            lines += [f"{case.name}:", *(f"  {line}" for line in (*repeat, *notes, *findings(case)))]
    if not failed:
        return ["FAIL: nothing was judged"]
    first, share = failed[0], f" in {len(failed)} of {count} cases" if count > 1 else ""
    where = f"the first bad tap is {first.first_bad.name}: " if first.first_bad else ""
    return [printable(line) for line in (*lines, "", f"FAIL{share}: {where}{first.description}")]
