"""The `parity` command. Exit 0: parity holds. Exit 1: it does not. Exit 2: nothing could be judged."""

import argparse
import contextlib
import importlib
import importlib.metadata
import sys
import traceback
from collections.abc import Sequence

from parity import progress
from parity.errors import Bug, DoesNotApply, EngineCrash, ParityError
from parity.reports.format import printable
from parity.shadowing import require_ours

# By task. Each is a module of parity.commands with `add_arguments(parser)` and `run(arguments) -> int`.
TASKS = {
    "convert a model": {
        "convert": "convert a checkpoint to the file that a runtime loads",
        "verify": "check a model file against its checkpoint, with no run",
        "inspect": "show what a model file or a dump holds",
    },
    "check a port or a runtime against upstream": {
        "run": "judge an engine, and say where and why it differs",
        "dump": "write the tensors of upstream or of an engine",
        "compare": "judge one dump against another",
        "selftest": "plant faults, to show what a check of your model can see",
    },
    "find a wrong kernel": {
        "kernels": "hold each node of a ggml program against float64, with no checkpoint",
        "record": "write a ggml program's graphs and results, to be judged elsewhere",
        "devices": "list the devices that ggml sees",
    },
    "gate CI": {
        "init": "write a first parity.toml",
        "freeze": "run upstream for each case of parity.toml, and store goldens",
        "gate": "judge each case of parity.toml against its goldens",
    },
    "choose a quantization": {
        "transcripts": "give the word error rates of model files, and say which to ship",
        "quant": "measure what each weight type loses, and search for a mixed recipe",
        "bench": "time our engine beside every installed peer",
    },
    "free disk space": {"cache": "show or clear cached conversions and results"},
}
COMMANDS = {name: summary for commands in TASKS.values() for name, summary in commands.items()}
_FIRST = "parity run --arch whisper"


def overview() -> str:
    lines = ["usage: parity COMMAND [FLAGS]", ""]
    for task, commands in TASKS.items():
        lines += [f"To {task}:", *(f"  {name:<12} {summary}" for name, summary in commands.items()), ""]
    lines += [f"Start with `{_FIRST}`. `parity COMMAND --help` lists a command's flags."]
    return "\n".join([*lines, __doc__.partition(". ")[2]])


def parser_of(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"parity {name}", description=COMMANDS[name], allow_abbrev=False)
    module = importlib.import_module(f"parity.commands.{name}")
    module.add_arguments(parser)
    parser.set_defaults(handler=module.run)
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
    from parity import mistakes
    from parity.refusals import as_parity_error
    from parity.reports.files import ReportFiles

    if not argv or argv[0] in ("-h", "--help"):
        print(overview(), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    if argv[0] == "--version":
        print(importlib.metadata.version("ggml-parity"))
        return 0
    if argv[0] not in COMMANDS:
        raise mistakes.no_such_command(argv, COMMANDS)
    with as_parity_error(), progress.on_stderr():
        parser = parser_of(argv[0])
        arguments, strays = parser.parse_known_args(argv[1:])
        arguments.reports = ReportFiles.begin(vars(arguments))
        if strays:
            raise mistakes.unrecognized(argv, strays, parser)
        try:
            return int(arguments.handler(arguments))
        except DoesNotApply as error:
            raise mistakes.does_not_apply(argv, error, parser) from None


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
