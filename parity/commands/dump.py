import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from parity.cache import Cache
from parity.commands.arguments import add_flags, add_job_flags, given
from parity.engines.base import FLASH, THREADS, TIMEOUT, Engine
from parity.errors import ParityError
from parity.jobs.job import Job
from parity.jobs.settings import SEARCHES, run_flags
from parity.reports.files import check_writable, save
from parity.runs.record import record_engine, record_reference

REFERENCE = "reference"


class _NoEngine(Engine):
    """Stands where the engine would, when the reference itself is dumped."""

    name = REFERENCE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_flags(parser, without=("engine", "dump", *SEARCHES))
    engine = run_flags()["engine"]
    choices: Sequence[str] = [REFERENCE, *engine.choices]
    add_flags(parser, [replace(engine, choices=choices)], engine="whose taps to write (default: native)")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="the safetensors file to write"
    )


def run(arguments: argparse.Namespace) -> int:
    settings = given(arguments, run_flags())
    if of_reference := settings.get("engine") == REFERENCE:
        # One set of flags may serve for both dumps, and these change nothing here.
        settings |= {"engine": _NoEngine(), THREADS.name: None, FLASH.name: None, TIMEOUT.name: None}
    job = Job.of(settings)
    if job.allow and not of_reference:
        raise ParityError(
            "--allow changes the reference, and not an engine.\nAdd --engine reference, or leave it out."
        )
    check_writable([arguments.out], job.input_files())
    with Cache() as store:
        reference, engine = job.reference(), job.engine()
        file = job.file(reference, store, engine.needs_file)
        clip, *more = job.clips(reference)
        if more:
            raise ParityError(
                "a dump holds one input, and several were given.\nRun parity dump once for each."
            )
        if of_reference:
            made = record_reference(reference, file, clip, job["precision"], job.allow)
        else:
            made = record_engine(reference, file, engine, clip, job["precision"])
    save(arguments.out, made.to_bytes())
    seeded = " on seeded weights" if made.manifest["seeded"] else ""
    print(f"wrote {arguments.out}: {len(made.tensors)} taps from {made.manifest['engine']}{seeded}")
    return 0
