import argparse
from pathlib import Path

from parity.commands.arguments import add_job_flags, job_from
from parity.errors import ParityError
from parity.reports.format import at_most, heading, printable
from parity.subjects.facts import file_problems, if_a_fine_tune, model_facts, model_notes, unverified

_MOST_NAMED = 20
_LEFT_TO_A_RUN = "only parity run judges the order of Q's and K's rows, the pre-tokenizer, and settings of this family alone"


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
    problems = file_problems(reference, file)
    if not problems and (why := unverified(reference, file)):
        raise ParityError(why)
    if not problems and (names := reference.verify(file).reordered):
        raise ParityError(
            f"{names[0]} has its rows in another order, which only a run can judge.\nUse parity run --file {file.label}."
        )
    verdict = "FAIL: {} does not match {}" if problems else "PASS: {} holds the weights and settings of {}"
    verdict = verdict.format(file.label, reference.checkpoint.label)
    if problems and (fix := if_a_fine_tune(reference, file)):
        verdict += f"; {fix}"
    facts, notes = model_facts(reference, file), model_notes(reference, file)
    notes += [_LEFT_TO_A_RUN] if reference.architecture.traced else []
    lines = [verdict, *at_most(_MOST_NAMED, map(str, problems)), "", *heading(facts, notes), "", verdict]
    print("\n".join(map(printable, lines)))
    return 1 if problems else 0
