"""The `parity` command. Exit 0: parity holds. Exit 1: it does not. Exit 2: nothing could be judged."""

import argparse
import importlib
import importlib.metadata
import io
import os
import sys
import traceback
from collections.abc import Sequence

from parity import progress
from parity.errors import EngineCrash, ParityError
from parity.reports.format import printable
from parity.shadowing import require_ours

# Each is a module of parity.commands with `add_arguments(parser)` and `run(arguments) -> int`.
COMMANDS = {
    "run": "judge an engine against upstream, tap by tap",
    "verify": "check a model file against its checkpoint, with no encoder run",
    "dump": "write the taps of the reference or of an engine",
    "compare": "judge one dump against another",
    "init": "write a first parity.toml",
    "freeze": "run the reference for each case of parity.toml, and store goldens",
    "gate": "judge each case of parity.toml against its goldens",
    "quant": "measure what each weight type loses, and search for a mixed recipe",
    "bench": "time our engine beside every installed peer",
    "inspect": "show what a model file or a dump holds",
    "selftest": "plant faults, and show that they are caught, located and named",
    "convert": "convert a checkpoint to the file that a runtime loads",
    "devices": "list the devices that ggml sees",
    "cache": "show or clear cached conversions and results",
}


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="parity", description=__doc__.partition(". ")[2], allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("ggml-parity"))
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:
            module = importlib.import_module(f"parity.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(handler=module.run)
    return parser


def _refuse(message: object) -> None:
    print("error: " + "\n       ".join(map(printable, str(message).splitlines())), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        require_ours("convert", "dumps")
        return _run(argv)
    except ParityError as error:
        _refuse(error)
    except EngineCrash as crash:
        _refuse(f"the engine {crash}")
        return 1
    except KeyboardInterrupt:
        _refuse("interrupted")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 2


def _run(argv: Sequence[str]) -> int:
    from parity.refusals import Bug, as_parity_error

    try:
        with as_parity_error(), progress.on_stderr():  # Python's own status, 1, would read as a verdict
            arguments = _parser(argv).parse_args(argv)
            status = int(arguments.handler(arguments))
            sys.stdout.flush()
            return status
    except Bug as bug:
        traceback.print_exception(bug.__cause__)
        raise
