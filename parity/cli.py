"""The `parity` command. Exit 0: parity holds. Exit 1: it does not. Exit 2: nothing could be judged."""

import argparse
import contextlib
import importlib
import importlib.metadata
import sys
import traceback
from collections.abc import Sequence

from parity import progress
from parity.errors import Bug, EngineCrash, ParityError
from parity.reports.format import printable
from parity.shadowing import require_ours

# Each is a module of parity.commands with `add_arguments(parser)` and `run(arguments) -> int`.
COMMANDS = {
    "run": "judge an engine against upstream, tap by tap",
    "verify": "check a model file against its checkpoint, with no encoder run",
    "kernels": "hold each node of a ggml program against float64; no checkpoint is needed",
    "record": "write a ggml program's graphs and a sample of its results, to be judged elsewhere",
    "dump": "write the taps of the reference or of an engine",
    "compare": "judge one dump against another",
    "init": "write a first parity.toml",
    "freeze": "run the reference for each case of parity.toml, and store goldens",
    "gate": "judge each case of parity.toml against its goldens",
    "transcripts": "word error rates of model files in their runtimes, against upstream and the true text",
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
    with contextlib.suppress(OSError):
        print("error: " + "\n       ".join(map(printable, str(message).splitlines())), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        require_ours("convert", "dumps")
    except ParityError as error:
        _refuse(error)
        return 2
    from convert.system.console import run_command

    return run_command(lambda: _run(sys.argv[1:] if argv is None else argv), _explain)


def _run(argv: Sequence[str]) -> int:
    from parity.refusals import as_parity_error
    from parity.reports.files import ReportFiles

    with as_parity_error(), progress.on_stderr():
        arguments = _parser(argv).parse_args(argv)
        arguments.reports = ReportFiles.begin(vars(arguments))
        return int(arguments.handler(arguments))


def _explain(error: Exception) -> int | None:
    if isinstance(error, Bug):
        traceback.print_exception(error.__cause__)
    if isinstance(error, EngineCrash):
        _refuse(f"the engine {error}")
        return 1
    if isinstance(error, ParityError):
        _refuse(error)
        return 2
    return None
