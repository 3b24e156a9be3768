import argparse

from parity.commands.gate import add_selection, selection_from
from parity.gates.accepting import NotFrozen
from parity.gates.check import unused_golden
from parity.gates.freeze import freeze
from parity.reports import text
from parity.reports.format import printable
from parity.verdict.result import Judgement


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument(
        "--accept-changes",
        action="store_true",
        help="where a case has `accept`, freeze what the engine computes now, although that has changed",
    )
    parser.add_argument(
        "--again", action="store_true", help="run the reference even where nothing has changed"
    )


def run(arguments: argparse.Namespace) -> int:
    selection = selection_from(arguments)
    try:
        outcomes = freeze(selection.entries, selection.unused, arguments.accept_changes, arguments.again)
    except NotFrozen as failure:
        print(failure)
        return 1
    lines = []
    for outcome in outcomes:
        entry, data = outcome.entry, outcome.data
        done = "unchanged" if data is None else f"wrote {entry.golden} ({len(data) / 1000:.0f} kB)"
        lines += [f"- {entry.name}: {done}", *(f"  - {change}" for change in outcome.changes)]
        lines += [f"  - warning: as it stands, the gate is not green: {why}" for why in outcome.warnings]
    print("\n".join(map(printable, [*lines, *map(unused_golden, selection.unused)])))
    tried = Judgement([case for outcome in outcomes for case in outcome.cases])
    if not tried.cases or tried.passed:
        return 0
    print(f"\nThe goldens are up to date, and the gate would not be green:\n\n{text.failures(tried)}", end="")
    return 1 if tried.verdict == "fail" else 2
