import argparse
import shlex
from pathlib import Path

from parity.commands import output
from parity.jobs import job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("expected", type=Path, metavar="EXPECTED", help="usually the reference's dump")
    parser.add_argument("actual", type=Path, metavar="ACTUAL", help="the engine's dump")
    parser.add_argument(
        "--limit",
        type=job.relative_error,
        help="relative L2 error allowed, in place of the limits in EXPECTED",
    )
    arch = {"required": False, "help": "the architecture, where the names do not tell it"}
    job.add_flags(parser, ("arch", "map", "precision"), arch=arch)
    output.add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from parity.runs.stored import compare

    paths, rules = (arguments.expected, arguments.actual), arguments.map or ()
    output.check(arguments, paths)
    options = {name: getattr(arguments, name) for name in ("limit", "precision", "arch")}
    report = compare(*paths, rules=rules, **options)
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    report.command = shlex.join(
        ["parity", "compare", *map(str, paths), *flags, *(f"--map={rule}" for rule in rules)]
    )
    return output.publish(report, arguments)
