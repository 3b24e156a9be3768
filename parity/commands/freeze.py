import argparse

from parity.commands.gate import add_selection, selection_from
from parity.gates.accepting import NotFrozen
from parity.gates.check import unused_golden
from parity.gates.freeze import freeze
from parity.reports.format import printable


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
    print("\n".join(map(printable, [*lines, *map(unused_golden, selection.unused)])))
    return 0
