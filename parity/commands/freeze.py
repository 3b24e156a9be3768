import argparse

from parity.commands.gate import add_selection, selection_from
from parity.reports.format import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)


def run(arguments: argparse.Namespace) -> int:
    entries = selection_from(arguments).entries
    from parity.gates.freeze import WrongFile, freeze

    try:
        freeze(entries)
    except WrongFile as failure:
        print(failure)
        return 1
    for entry in entries:
        print(printable(f"wrote {entry.golden} ({entry.golden.stat().st_size / 1000:.0f} kB)"))
    return 0
