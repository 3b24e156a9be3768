import argparse

from parity import job
from parity.reports import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job.add_flags(parser)
    output.add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from parity.run import run

    asked = job.from_arguments(arguments)
    output.check(arguments, asked.input_files())
    return output.publish(run(asked, keep_tensors=bool(getattr(arguments, "html", None))), arguments)
