import argparse

from parity.commands.arguments import add_flags, given
from parity.commands.publish import publish, summarise
from parity.errors import ParityError
from parity.gates import check, config
from parity.gates.document import FILE_NAME
from parity.refusals import as_parity_error
from parity.reports import markdown
from parity.reports.files import REPORT_FLAGS
from parity.settings.run_flags import DETAILS


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", default=FILE_NAME, help=f"the list of cases (default: {FILE_NAME})"
    )
    add_flags(parser, [config.CASE])


def selection_from(arguments: argparse.Namespace) -> config.Selection:
    return config.select(arguments.file, given(arguments, [config.CASE.name, DETAILS.name]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    add_flags(parser, [DETAILS, *REPORT_FLAGS.values()])


def run(arguments: argparse.Namespace) -> int:
    try:
        with as_parity_error():
            selection, files = selection_from(arguments), arguments.reports
            files.check(selection.input_files())
            judgement = check.gate(selection)
    except ParityError as error:
        summarise(markdown.refusal(str(error)))
        raise
    return publish(judgement, files)
