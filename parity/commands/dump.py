import argparse
from pathlib import Path

from parity.commands import output
from parity.jobs import job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    engine = {"choices": ("reference", *job.ENGINES), "help": "whose taps to write (default: native)"}
    job.add_flags(parser, job.DEFAULTS.keys() - {"dump", "sweep"}, engine=engine)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="the safetensors file to write"
    )


def run(arguments: argparse.Namespace) -> int:
    from parity.runs.record import dump

    asked = job.from_arguments(arguments)
    output.check_writable([arguments.out], asked.input_files())
    made = dump(asked)
    output.save(arguments.out, made.to_bytes())
    seeded = " on seeded weights" if made.manifest["seeded"] else ""
    print(f"wrote {arguments.out}: {len(made.tensors)} taps from {made.manifest['engine']}{seeded}")
    return 0
