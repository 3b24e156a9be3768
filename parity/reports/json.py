"""The report for programs."""

import json
from dataclasses import asdict
from typing import Any

from parity.reports import summary
from parity.verdict.result import Case, Departure, Judgement, Row

VERSION = 2


def as_json(document: object) -> str:
    """Of any of our reports. A number that is not finite becomes null."""
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=1) + "\n"


def render(report: Judgement) -> str:
    return as_json(_document(report))


def _document(report: Judgement) -> dict[str, Any]:
    tap, block = summary.smallest_fault(report)
    return {
        "version": VERSION,
        "verdict": report.verdict,
        "command": report.command,
        "facts": summary.report_facts(report),
        "allowed": report.allowed,
        "left_out": report.left_out,
        "smallest_fault": {"tap": tap, "block_work": block.catches if block else None},
        "notes": report.notes,
        "provenance": report.provenance,
        "cases": [_case(case) for case in report.cases],
    }


def _case(case: Case) -> dict[str, Any]:
    return {
        "name": case.name,
        "verdict": case.verdict,
        "first_bad": case.first_bad.name if case.first_bad else None,
        "share_of_limit": max((row.share for row in case.rows if row.share is not None), default=None),
        "cause": case.cause,
        "narrowed": case.narrowed,
        "departures": [_departure(each) for each in case.departures],
        "description": case.description,
        "problems": [{"name": problem.name, "message": problem.message} for problem in case.problems],
        "account": {"shown": case.account.shown, "owed": {} if case.failed else case.account.owed},
        "command": case.command,
        "facts": summary.facts(case),
        "notes": case.notes + case.advice,
        "tensors": [_row(row) for row in case.rows],
    }


def _departure(departure: Departure) -> dict[str, Any]:
    return {
        "title": departure.title,
        "ids": departure.ids,
        "taps": departure.taps,
        "moves_output": departure.moves,
        "place": departure.blamed.place,
        "upstream_place": departure.counterpart and departure.counterpart.place,
        "yours": list(map(asdict, departure.yours)),
        "upstream": list(map(asdict, departure.upstream)),
    }


def _row(row: Row) -> dict[str, Any]:
    def measures(part: str) -> dict[str, float | None]:
        distances = {"error": row.error, "limit": row.limit, "floor": row.floor}
        return {name: getattr(distance, part, None) for name, distance in distances.items()}

    return {
        "name": row.name,
        "status": row.status,
        **measures("tensor"),
        "frame": measures("frame"),
        "channel": measures("channel"),
        "work": {"error": row.work_error, "limit": row.work_limit},
        "accumulated": row.accumulated,
        "f16_headroom": row.headroom,
        "shape": None if row.shape is None else list(row.shape),
        "aliases": row.aliases,
        "covers": row.covers,
        "follows": row.follows,
        "cause": row.cause and str(row.cause),
        "cause_ids": row.cause.ids if row.cause else [],
        "closest": row.closest,
        "no_cause": row.no_cause,
        "description": row.description,
    }
