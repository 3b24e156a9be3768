"""Print the tables of docs/selftest.md from the files that `parity selftest --json` wrote."""

import json
import sys
from collections import defaultdict
from pathlib import Path

from parity.reports.format import times


def main() -> None:
    reports = [json.loads(Path(name).read_text(encoding="utf-8")) for name in sys.argv[1:]]
    print("| model | faults | caught | located | named | wrong causes | cosine catches | allclose catches |")
    print("| --- " * 8 + "|")
    for report in reports:
        counts = report["counts"]
        ours = [counts[key] for key in ("faults", "caught", "located", "named", "wrong_causes")]
        alarms = {gate: counts[f"{gate}_false_alarms"] for gate in ("cosine", "allclose")}
        theirs = [f"{counts[gate]}{', and fails honest runs' if alarms[gate] else ''}" for gate in alarms]
        print("|", " | ".join(map(str, [report["facts"]["model"], *ours, *theirs])), "|")

    faults = defaultdict(list)
    for report in reports:
        for planting in report["plantings"]:
            faults[planting["kind"], planting["fault"]].append(planting | {"counts": report["counts"]})
    print("\n| kind | fault | planted | caught | named | least over the limit | cosine | allclose |")
    print("| --- " * 8 + "|")
    for (kind, fault), found in sorted(faults.items(), key=lambda item: item[0][0]):
        shares = [planting["share"] for planting in found if planting["caught"] and planting["share"]]
        tallies = [
            sum(planting[key] for planting in found) for key in ("caught", "right_cause", "cosine_catches")
        ]
        # Where allclose fails honest runs too, its failing says nothing.
        fair = [
            planting["allclose_catches"]
            for planting in found
            if not planting["counts"]["allclose_false_alarms"]
        ]
        cells = [kind, fault, len(found), *tallies[:2], times(min(shares, default=None)), tallies[2]]
        print("|", " | ".join(map(str, [*cells, f"{sum(fair)} of {len(fair)}" if fair else "-"])), "|")


if __name__ == "__main__":
    main()
