import argparse
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dumps.architectures import ARCHITECTURES
from dumps.traced import arrays
from parity.cache import Cache
from parity.commands.arguments import add_flags, add_job_flags, given
from parity.engines.base import FLASH, THREADS, TIMEOUT, NoEngine
from parity.engines.registry import engines
from parity.errors import ParityError
from parity.inputs.clip import Clip
from parity.reports.files import check_writable, save
from parity.reports.format import printable, table
from parity.runs.record import record_engine, record_reference
from parity.settings.job import Job
from parity.settings.run_flags import SEARCHES, run_flags
from parity.subjects.reference import Reference

REFERENCE = NoEngine.name


def _shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def listing(reference: Reference, clip: Clip) -> list[str]:
    """What a port of a traced model reads, and what it can write."""
    model = reference.hooked().on(clip.source)
    assert model.shapes
    given = [
        (name, _shape(each.shape), str(each.dtype)) for name, each in arrays.arguments(clip.source).items()
    ]
    blocks = model.architecture.taps.block_inputs(model.shapes)
    taps = [(name, _shape(shape), blocks.get(name, "")) for name, shape in model.shapes.items()]
    inner = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "N", name) for name in model.inner_taps))
    lines = [
        *table([("input", "shape", "type"), *given], "<><"),
        "",
        *table([("tap", "shape", "a block that reads"), *taps], "<><"),
        "",
        f"Write {' and '.join(model.architecture.taps.results)}, and any of the others. A batch of one may be kept or left out.",
        *textwrap.wrap(
            f"parity run also judges any module inside them: {', '.join(inner)}" if inner else "", 110
        ),
        *(f"note: {note}" for note in model.notes),
    ]
    return list(map(printable, lines))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_flags(parser, without=("engine", "dump", "leave_out", "until", *SEARCHES))
    engine = run_flags()["engine"]
    choices: Sequence[str] = [REFERENCE, *engine.choices]
    whose = "whose taps to write (default: native; for a traced model, the reference)"
    add_flags(parser, [replace(engine, choices=choices, help=whose)])
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="the safetensors file to write; a traced model's taps are listed with or without it",
    )


def run(arguments: argparse.Namespace) -> int:
    settings = given(arguments, run_flags())
    traced = settings.get("arch") not in (None, *ARCHITECTURES)
    if not (traced or arguments.out):
        raise ParityError(
            "there is no --out.\nName the file to write, as in: parity dump --arch whisper --out taps.safetensors"
        )
    named = {"engine", *(each.chosen_by.name for each in engines() if each.chosen_by)} & settings.keys()
    if of_reference := settings.get("engine") == REFERENCE or (traced and not named):
        # One set of flags may serve for both dumps, and these change nothing here.
        settings |= {"engine": NoEngine(), THREADS.name: None, FLASH.name: None, TIMEOUT.name: None}
    job = Job.of(settings)
    if job.allow and not of_reference:
        raise ParityError(
            "--allow changes the reference, and not an engine.\nAdd --engine reference, or leave it out."
        )
    check_writable([arguments.out], job.input_files())
    with Cache() as store:
        reference, engine = job.reference(), job.engine()
        file = job.prepare_file(reference, store) if job.has_file else None
        clip, *more = job.clips(reference)
        if more:
            raise ParityError(
                "a dump holds one input, and several were given.\nRun parity dump once for each."
            )
        if traced and of_reference:
            print(*listing(reference, clip), sep="\n")
            if not arguments.out:
                return 0
        if of_reference:
            made = record_reference(reference, file, clip, job["precision"], job.allow)
        else:
            made = record_engine(reference, file, engine, clip, job["precision"])
    if not arguments.out:
        print(*table([(name, _shape(value.shape)) for name, value in made.tensors.items()], "<>"), sep="\n")
        return 0
    save(arguments.out, made.to_bytes())
    seeded = " on seeded weights" if made.manifest["seeded"] else ""
    print(f"wrote {arguments.out}: {len(made.tensors)} taps from {made.manifest['engine']}{seeded}")
    return 0
