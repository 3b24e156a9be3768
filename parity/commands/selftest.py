import argparse
from pathlib import Path

from tqdm import tqdm

from parity.commands import output
from parity.jobs import job

_FLAGS = (
    "arch",
    "model",
    "base",
    "type",
    "precision",
    "audio",
    "text",
    "signal",
    "attention",
    "language",
    "itn",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    precision = {"help": "the rounding that planted engines use (default: ggml's for --type)"}
    job.add_flags(parser, _FLAGS, arch={"required": False, "help": "default: whisper"}, precision=precision)
    parser.add_argument(
        "--layers",
        type=job.positive,
        default=3,
        metavar="N",
        help="layers to plant each fault in (default: 3)",
    )
    parser.add_argument("--json", type=Path, metavar="F", help="also write the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    from parity.cache import Cache
    from parity.models.model import Model
    from parity.selftest import Selftest
    from parity.selftest.honest import honest_runs
    from parity.selftest.state import state_faults
    from parity.selftest.summary import Summary

    asked = job.from_arguments(arguments, arch=arguments.arch or "whisper")
    output.check_writable([arguments.json], asked.input_files())
    with Cache() as store:
        model = Model(asked, store)
        test = Selftest(model)
        planted = tqdm(test.planted(arguments.layers), "planting", unit=" faults", disable=None)
        plantings = [*map(test.judged, planted), *state_faults(test, arguments.layers)]
        facts = model.facts() | {"input": test.clip.name, "precision": test.precision.name}
        summary = Summary(facts, model.notes(), test.precision.name, plantings, list(honest_runs(test)))
    if arguments.json:
        output.save(arguments.json, summary.as_json())
    print(summary.as_text(), end="")
    return 1 if summary.failures else 0
