import argparse

from parity.commands.arguments import add_flags, add_job_flags, job_from
from parity.commands.publish import publish, report_files, show_verdict
from parity.jobs import work
from parity.reports.files import REPORT_FLAGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_flags(parser)
    add_flags(parser, REPORT_FLAGS.values())


def run(arguments: argparse.Namespace) -> int:
    job, files = job_from(arguments), report_files(arguments)
    files.check(job.input_files())
    return publish(work.run(job, files.draws, show_verdict), files, shown=True)
