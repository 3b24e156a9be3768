import argparse
import shlex
from pathlib import Path

from parity.commands import output
from parity.errors import ParityError
from parity.gates import config
from parity.gates.document import FILE_NAME
from parity.reports import markdown


def _file(text: str) -> Path:
    return Path(text, FILE_NAME) if Path(text).is_dir() else Path(text)


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", type=_file, default=FILE_NAME, help=f"the list of cases (default: {FILE_NAME})"
    )
    parser.add_argument(
        "--case", action="append", default=[], metavar="NAME", help="only this case; repeatable"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    output.add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from parity.gates.check import gate

    file = arguments.file
    try:
        entries = config.load(file, arguments.case)
        inputs = [file.parent / path for entry in entries for path in entry.job.input_files() if path]
        output.check(arguments, [file, *inputs, *(entry.golden for entry in entries)])
        report = gate(entries)
    except ParityError as error:
        output.summarise(markdown.refusal(str(error)))
        raise
    report.command = shlex.join(["parity", "gate", str(file), *(f"--case={name}" for name in arguments.case)])
    return output.publish(report, arguments)
