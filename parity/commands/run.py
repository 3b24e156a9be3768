import argparse

from parity.commands import output
from parity.jobs import job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job.add_flags(parser)
    output.add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from parity.runs.live import run

    asked = job.from_arguments(arguments)
    output.check(arguments, asked.input_files())
    return output.publish(run(asked, keep_tensors=bool(getattr(arguments, "html", None))), arguments)
