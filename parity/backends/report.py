"""What the kernel check found, in words and as JSON."""

import math
from dataclasses import dataclass
from typing import Any

from parity.backends.examination import Examination
from parity.departures.kernels import at, in_parts, in_short
from parity.departures.places import name_of, place_of
from parity.graph.kernels import Finding
from parity.graph.tensor import Tensor
from parity.reports.format import number, printable, table

_MOST_TOLD, _MOST_LISTED = 5, 1000


@dataclass(frozen=True, repr=False)
class KernelReport:
    """What `parity kernels` would have printed. It is true when every kernel is right."""

    subject: str
    found: Examination

    @property
    def passed(self) -> bool:
        return self.found.verdict == "pass"

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<KernelReport {self.last_line}>"

    @property
    def last_line(self) -> str:
        found, kernels = self.found, self.found.kernels
        if kernels.findings:
            return f"FAIL: the first bad node is {at(kernels.findings[0].node)}"
        if found.lacking:
            return "INCONCLUSIVE: " + " ".join(found.lacking.splitlines())
        return f"PASS: {in_short(kernels)}"

    def __str__(self) -> str:
        found, kernels = self.found, self.found.kernels
        lines = []
        for count, (node, *more_of_it) in enumerate(map(in_parts, kernels.findings[:_MOST_TOLD]), 1):
            lines += [f"{count}. {node}", *(f"   {each}" for each in more_of_it)]
        lines += [f"and {more:,} more"] if (more := len(kernels.findings) - _MOST_TOLD) > 0 else []
        facts = [("checked", self.subject), ("graphs", f"{found.checked:,} of {found.graphs:,}")]
        facts += [
            ("device", f"{name or 'CPU'}, {count:,} node{'s' * (count != 1)}")
            for name, count in kernels.devices.items()
        ]
        facts += [("uninterrupted", each) for each in found.uninterrupted]
        facts += [("first NaN", at(kernels.first_nan))] if kernels.first_nan else []
        rows = [("operation", "nodes", "worst relative error", "widest limit", "what rounds")]
        for name, each in sorted(kernels.summary.items(), key=lambda each: -each[1].error):
            rows.append((name, f"{each.count:,}", number(each.error), number(each.limit), each.rounding))
        verdict = "FAIL: a kernel is wrong" if kernels.findings else self.last_line
        parts = [[verdict], lines, table(facts, "<<"), table(rows, "<>>><"), [self.last_line]]
        return "\n\n".join("\n".join(map(printable, part)) for part in parts if part)

    def to_dict(self) -> dict[str, Any]:
        """The JSON report. An error that is not finite is null."""
        found, kernels = self.found, self.found.kernels
        return {
            "version": 1,
            "verdict": found.verdict,
            "summary": self.last_line,
            "subject": self.subject,
            "graphs": {"run": found.graphs, "checked": found.checked},
            "nodes": {"checked": kernels.count, "unchecked": len(kernels.unchecked)},
            "devices": {name or "CPU": count for name, count in kernels.devices.items()},
            "uninterrupted": found.uninterrupted,
            "first_nan": kernels.first_nan and at(kernels.first_nan),
            "findings": list(map(_finding, kernels.findings[:_MOST_LISTED])),
            "operations": {
                name: {"nodes": each.count, "rounding": each.rounding, **_errors(each.error, each.limit)}
                for name, each in kernels.summary.items()
            },
        }


def _errors(error: float, limit: float) -> dict[str, float | None]:
    return {name: x if math.isfinite(x) else None for name, x in {"error": error, "limit": limit}.items()}


def _tensor(tensor: Tensor) -> dict[str, Any]:
    return {"type": tensor.type, "ne": list(tensor.shape[::-1]), "nb": list(tensor.strides[::-1])}


def _finding(finding: Finding) -> dict[str, Any]:
    node = finding.node
    return {
        "kind": "overflow" if finding.is_overflow and finding.kind == "wrong" else finding.kind,
        "graph": node.graph,
        "node": node.index,
        "op": node.tensor.op,
        "name": name_of(node),
        "device": node.tensor.device or "CPU",
        "place": ", ".join(filter(None, place_of(node))),
        "description": finding.description,
        **_errors(finding.error, finding.limit),
        "result": _tensor(node.tensor),
        "sources": [_tensor(each) for each in node.tensor.sources if each],
    }
