import argparse

from parity.commands.arguments import add_flags, given
from parity.commands.publish import publish
from parity.reports.files import REPORT_FLAGS
from parity.runs import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("expected", metavar="EXPECTED", help="usually the reference's dump")
    parser.add_argument("actual", metavar="ACTUAL", help="the engine's dump")
    add_flags(parser, compare.FLAGS.values(), arch="the architecture, where the names do not tell it")
    add_flags(parser, REPORT_FLAGS.values())


def run(arguments: argparse.Namespace) -> int:
    paths, files = (arguments.expected, arguments.actual), arguments.reports
    files.check(paths)
    return publish(compare.compare(*paths, given(arguments, compare.FLAGS)), files)
