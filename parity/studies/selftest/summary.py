"""What a selftest found, and whether the gate is proven."""

from dataclasses import asdict, dataclass

from parity.reports import json
from parity.reports.format import heading, table, times
from parity.studies.selftest.honest import Honest
from parity.studies.selftest.planting import Planting

VERSION = 1
NAMED_AT_LEAST, NAMED_IF_TRACED = 0.9, 0.8


@dataclass(frozen=True)
class Summary:
    facts: dict[str, str]
    notes: list[str]
    precision: str
    plantings: list[Planting]
    honest: list[Honest]
    traced: bool = False  # the model and its input were not chosen to show every fault

    @property
    def faults(self) -> dict[str, list[Planting]]:
        faults: dict[str, list[Planting]] = {}
        for planting in self.plantings:
            faults.setdefault(planting.fault, []).append(planting)
        return faults

    @property
    def unseen(self) -> list[str]:
        return [name for name, plantings in self.faults.items() if not any(p.caught for p in plantings)]

    @property
    def counts(self) -> dict[str, int]:
        """Of distinct faults, but for wrong causes and false alarms, which count runs."""
        seen = [[p for p in plantings if p.caught] for plantings in self.faults.values()]
        return {
            "faults": len(seen),
            "caught": sum(map(bool, seen)),
            "located": sum(bool(group) and all(p.located for p in group) for group in seen),
            "named": sum(any(p.right_cause for p in group) for group in seen),
            "wrong_causes": sum(p.cause is not None and not p.right_cause for p in self.plantings),
            "cosine": sum(any(p.cosine_catches for p in group) for group in self.faults.values()),
            "allclose": sum(any(p.allclose_catches for p in group) for group in self.faults.values()),
            "cosine_false_alarms": sum(run.cosine_catches for run in self.honest),
            "allclose_false_alarms": sum(run.allclose_catches for run in self.honest),
        }

    @property
    def failures(self) -> list[str]:
        counts, exact = self.counts, self.precision == "f32"
        wanted = NAMED_IF_TRACED if self.traced else NAMED_AT_LEAST
        checks = {
            # A coarse precision hides small faults by its nature; float32 has no such excuse.
            "a fault is caught in no layer": exact
            and not self.traced
            and counts["caught"] < counts["faults"],
            "no fault is caught": not counts["caught"],
            "a fault is blamed on the wrong layer": counts["located"] < counts["caught"],
            "a wrong cause is named": counts["wrong_causes"] > 0,
            "too few causes are named": exact and counts["named"] < wanted * counts["faults"],
            "an honest variant fails": not all(run.passed for run in self.honest),
        }
        return [failure for failure, happened in checks.items() if happened]

    def as_json(self) -> str:
        document = {
            "version": VERSION,
            "verdict": "fail" if self.failures else "pass",
            "facts": self.facts,
            "notes": self.notes,
            "counts": self.counts,
            "unseen": self.unseen,
            "plantings": list(map(asdict, self.plantings)),
            "honest": list(map(asdict, self.honest)),
        }
        return json.as_json(document)

    def as_text(self) -> str:
        header = ("fault", "layer", "over limit", "caught", "located", "cause", "cosine", "allclose")
        rows = [_cells(planting) for plantings in self.faults.values() for planting in plantings]
        honest = [
            (r.variant, r.precision, times(r.share), "pass" if r.passed else "FAIL") for r in self.honest
        ]
        counts = self.counts
        lines = [
            *heading(self.facts, self.notes),
            "",
            *table([header, *rows], "<<><<<<<"),
            "",
            *table([("honest variant", "precision", "of limit", "verdict"), *honest], "<<><"),
            "",
            "{faults} faults: {caught} caught, {located} located, {named} named, {wrong_causes} wrong causes".format(
                **counts
            ),
            "cosine >= 0.999 catches {cosine}, and fails {cosine_false_alarms} honest variants".format(
                **counts
            ),
            "allclose(atol=1e-3) catches {allclose}, and fails {allclose_false_alarms} honest variants".format(
                **counts
            ),
        ]
        if harder := [p for p in self.plantings if p.input and p.caught]:
            lines.append(f"seen only on {harder[0].input}: {', '.join(p.fault for p in harder)}")
        if self.unseen:
            lines.append(f"precision {self.precision} cannot see: {', '.join(self.unseen)}")
        wrong = (p for p in self.plantings if p.cause and not p.right_cause)
        lines += [f"wrong cause in {p.layer}: planted '{p.planted}', named '{p.cause}'" for p in wrong]
        return "\n".join([*lines, f"FAIL: {'; '.join(self.failures)}" if self.failures else "PASS"]) + "\n"


def _cells(p: Planting) -> tuple[str, ...]:
    def mark(value: bool) -> str:
        return "yes" if value else "no"

    cause = "named" if p.right_cause else "WRONG" if p.cause else "not named"
    ours = ("yes", mark(p.located), cause) if p.caught else ("invisible", "-", "-")
    return p.fault, p.layer, times(p.share), *ours, mark(p.cosine_catches), mark(p.allclose_catches)
