import argparse

from parity.commands.arguments import add_flags, add_job_flags, job_from
from parity.commands.publish import publish, show_verdict
from parity.reports.files import REPORT_FLAGS
from parity.runs.run import run as run_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_flags(parser)
    add_flags(parser, REPORT_FLAGS.values())


def run(arguments: argparse.Namespace) -> int:
    job, files = job_from(arguments), arguments.reports
    files.check(job.input_files())
    return publish(run_job(job, None, files.draws, show_verdict), files, shown=True)
