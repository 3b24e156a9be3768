import argparse
from pathlib import Path

from parity.commands.arguments import add_job_flags, job_from
from parity.errors import ParityError
from parity.models.facts import file_problems, model_facts, model_notes
from parity.reports.format import heading, printable

_MOST_NAMED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a model file, whoever wrote it")
    add_job_flags(
        parser,
        ["arch", "model", "base"],
        arch="the architecture (default: the file's)",
        model="its checkpoint (default: the one that the file records, or else the published model)",
    )


def run(arguments: argparse.Namespace) -> int:
    job = job_from(arguments)
    reference, file = job.reference(), job.given_file
    assert file
    checked, problems = reference.verify(file).checked, file_problems(reference, file)
    if not checked and not problems:
        raise ParityError(
            f"the weights of {file.label} cannot be listed, as it is {file.format.kind}.\n"
            "Judge it by its taps, with parity run --file."
        )
    lines = [f"{problem.name}: {problem.message}" for problem in problems[:_MOST_NAMED]]
    lines += [f"and {len(problems) - _MOST_NAMED} more"] * (len(problems) > _MOST_NAMED)
    verdict = "FAIL: {} does not match {}" if problems else "PASS: {} holds the weights and settings of {}"
    lines.append(verdict.format(file.label, reference.checkpoint.label))
    facts, notes = model_facts(reference, file), model_notes(reference, file)
    print("\n".join([*heading(facts, notes), "", *map(printable, lines)]))
    return 1 if problems else 0
