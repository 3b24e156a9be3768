"""The report for programs."""

import json
import math
from typing import Any

from parity.reports import summary
from parity.verdict.result import Case, Judgement, Row, verdict

VERSION = 1


def render(report: Judgement) -> str:
    return json.dumps(document(report), indent=1, allow_nan=False) + "\n"


def document(report: Judgement) -> dict[str, Any]:
    return {
        "version": VERSION,
        "verdict": verdict(report.passed),
        "command": report.command,
        "facts": report.facts,
        "notes": report.notes,
        "provenance": report.provenance,
        "cases": [_case(case) for case in report.cases],
    }


def _case(case: Case) -> dict[str, Any]:
    return {
        "name": case.name,
        "verdict": verdict(case.passed),
        "first_bad": case.first_bad.name if case.first_bad else None,
        "cause": case.cause,
        "description": case.description,
        "problems": [{"name": problem.name, "message": problem.message} for problem in case.problems],
        "command": case.command,
        "facts": summary.facts(case),
        "notes": case.notes,
        "tensors": [_row(row) for row in case.rows],
    }


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _row(row: Row) -> dict[str, Any]:
    def measures(part: str) -> dict[str, float | None]:
        distances = {"error": row.error, "limit": row.limit, "floor": row.floor}
        return {name: _finite(getattr(distance, part, None)) for name, distance in distances.items()}

    return {
        "name": row.name,
        "status": row.status,
        **measures("tensor"),
        "frame": measures("frame"),
        "channel": measures("channel"),
        "accumulated": _finite(row.accumulated),
        "f16_headroom": _finite(row.headroom),
        "shape": None if row.shape is None else list(row.shape),
        "aliases": row.aliases,
        "covers": row.covers,
        "follows": row.follows,
        "cause": row.cause and str(row.cause),
        "description": row.description,
    }
