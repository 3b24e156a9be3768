import argparse

from parity.commands.arguments import add_flags, given
from parity.commands.publish import publish, report_files
from parity.jobs import work
from parity.reports.files import REPORT_FLAGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("expected", metavar="EXPECTED", help="usually the reference's dump")
    parser.add_argument("actual", metavar="ACTUAL", help="the engine's dump")
    add_flags(parser, work.compare_flags().values(), arch="the architecture, where the names do not tell it")
    add_flags(parser, REPORT_FLAGS.values())


def run(arguments: argparse.Namespace) -> int:
    paths, files = (arguments.expected, arguments.actual), report_files(arguments)
    files.check(paths)
    return publish(work.compare(*paths, given(arguments, work.compare_flags())), files)
