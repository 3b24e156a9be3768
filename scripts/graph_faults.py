"""Print how many faults and random edits of the ggml port are caught and located.

python scripts/graph_faults.py                              # both tables
python scripts/graph_faults.py faults --types q4_0 --ids tanh-gelu rope-base
python scripts/graph_faults.py edits --count 30
python scripts/graph_faults.py edits --seeds 7 12
"""

import argparse
import functools
import re
import sys
import textwrap
from pathlib import Path

from parity.cache import Cache

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from ggml_port import PLACE_OF, TYPES, Bench, arch_of_edit


class Study:
    def __init__(self, store, gate):
        self._judge = Bench.gated if gate else Bench.judged
        self.bench = functools.cache(lambda arch, type: Bench(arch, type, store))
        self._passed = set()

    def judged(self, arch, type, fault=None, edit=None, **flags):
        """A catch means nothing unless the honest port passes, on the same input."""
        bench = self.bench(arch, type)
        if (key := (arch, type, bench.clip(fault).digest)) not in self._passed:
            if not (honest := self._judge(bench, input_of=fault, **flags)):
                sys.exit(f"{arch} at {type} does not pass with no mistake in it:\n{honest}")
            self._passed.add(key)
        return self._judge(bench, fault, edit, **flags)

    def fault(self, id, type):
        arch, tap = PLACE_OF[id]
        report = self.judged(arch, type, fault=id, cause_budget=0)
        verdict = report.to_dict()["verdict"]
        print(type, id, verdict, report.first_bad, file=sys.stderr)
        return {
            "faults": True,
            "caught": verdict == "fail",
            "located": verdict == "fail" and report.first_bad == tap,
            "text": f"`{id}` ({report.first_bad or verdict})",
        }

    def edit(self, seed, type):
        arch = arch_of_edit(seed)
        edit = self.bench(arch, type).program.truth(seed)
        report = self.judged(arch, type, edit=seed, cause_budget=0.001).to_dict()
        case = report["cases"][0]
        in_a_gate = re.search(r", at (\S+:\d+)", case.get("narrowed") or "")
        named = in_a_gate[1] if in_a_gate else (case.get("departures") or [{}])[0].get("place")
        matters, failed = (
            not self.bench(arch, "f32").program.changes_nothing(seed),
            report["verdict"] == "fail",
        )
        what = " ".join(filter(None, [arch, edit.tap, edit.operation, edit.kind, edit.change]))
        text = f"seed {seed}: {what} at {' or '.join(edit.places)}; {report['verdict']}, naming {named or 'no line'}"
        print(text, file=sys.stderr)
        return {
            "kind": edit.kind,
            "edits": True,
            "change nothing": not matters,
            "caught": matters and failed,
            "exact line": matters and failed and named in edit.places,
            "passed": report["verdict"] == "pass",
            "text": text,
        }


def table(title, columns, groups):
    print(f"| {title} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for name, found in groups.items():
        print(f"| {name} | {' | '.join(str(sum(facts[column] for facts in found)) for column in columns)} |")
    print()


def say(title, found):
    line = f"- {title} ({len(found)}): {', '.join(facts['text'] for facts in found) or 'none'}."
    print(textwrap.fill(line, 118, subsequent_indent="  ", break_on_hyphens=False))


def faults(study, types, ids):
    results = {type: [study.fault(id, type) for id in ids] for type in types}
    table("weights", ("faults", "caught", "located"), results)
    for type, found in results.items():
        say(f"Missed at {type}", [facts for facts in found if not facts["caught"]])
        say(f"Misplaced at {type}", [facts for facts in found if facts["caught"] and not facts["located"]])
    print()


def edits(study, type, seeds):
    found = [study.edit(seed, type) for seed in seeds]
    kinds = {facts["kind"]: [each for each in found if each["kind"] == facts["kind"]] for facts in found}
    table(f"edit at {type}", ("edits", "change nothing", "caught", "exact line"), kinds | {"all": found})
    lists = {
        "Missed": lambda facts: not facts["change nothing"] and not facts["caught"],
        "Caught, without the line": lambda facts: facts["caught"] and not facts["exact line"],
        "Not passed, though the output stays within float32's noise": (
            lambda facts: facts["change nothing"] and not facts["passed"]
        ),
    }
    for title, rule in lists.items():
        lines = [f"  - {facts['text']}" for facts in found if rule(facts)]
        print(f"- {title} ({len(lines)})", *lines, sep="\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", nargs="?", choices=("faults", "edits"), help="default: both")
    parser.add_argument(
        "--types", nargs="+", choices=TYPES, help="default: all for faults, and q4_0 for edits"
    )
    parser.add_argument("--ids", nargs="+", choices=PLACE_OF, default=list(PLACE_OF), metavar="ID")
    parser.add_argument("--count", type=int, default=270, help="of edits, from seed 0")
    parser.add_argument("--seeds", nargs="+", type=int, help="these edits only")
    parser.add_argument("--gate", action="store_true", help="judge by parity gate, and not by parity run")
    args = parser.parse_args()
    with Cache() as store:
        study = Study(store, args.gate)
        if args.table != "edits":
            faults(study, args.types or TYPES, args.ids)
        if args.table != "faults":
            for type in args.types or ["q4_0"]:
                edits(study, type, args.seeds or range(args.count))


if __name__ == "__main__":
    main()
