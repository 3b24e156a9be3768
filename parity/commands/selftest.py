import argparse
from pathlib import Path

from tqdm import tqdm

from parity.cache import Cache
from parity.commands.arguments import add_flags, add_job_flags, job_from, value_of
from parity.engines.base import NoEngine
from parity.flags import Flag
from parity.inputs.registry import kind_of
from parity.reports.files import check_writable, save
from parity.settings.run_flags import input_flags, option_flags
from parity.subjects.facts import model_facts, model_notes

LAYERS = Flag("layers", "layers to plant each fault in (default: 3)", int, 3, "N", bounds=(1, 4096))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_flags(
        parser,
        [
            "arch",
            "model",
            "base",
            "type",
            "precision",
            *(flag.name for flag in input_flags() + option_flags()),
        ],
        arch="default: whisper",
        precision="the rounding that planted engines use (default: ggml's for --type)",
    )
    add_flags(parser, [LAYERS])
    parser.add_argument("--json", type=Path, metavar="F", help="also write the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    job, layers = job_from(arguments, {"arch": "whisper", "engine": NoEngine()}), value_of(arguments, LAYERS)
    check_writable([arguments.json], job.input_files())
    from parity.studies.selftest.honest import honest_runs
    from parity.studies.selftest.planting import Selftest, second_chances
    from parity.studies.selftest.state import state_faults
    from parity.studies.selftest.summary import Summary

    with Cache() as store:
        reference = job.reference()
        file = None if job.architecture.traced else job.prepare_file(reference, store)
        clip, *_ = job.or_signal(kind_of(job.architecture).typical).clips(reference)
        test = Selftest(reference, file, clip, job["precision"], store)
        planted = tqdm(test.planted(layers), "planting", unit=" faults", disable=None)
        plantings = [*map(test.judged, planted), *state_faults(test, layers)]
        plantings += second_chances(test, plantings)
        facts = model_facts(reference, file) | {"input": test.clip.name, "precision": test.precision.name}
        notes = model_notes(reference, file) + test.passes.model.notes
        if test.left_out:
            notes.append(f"left out, as they change less than rounding does here: {', '.join(test.left_out)}")
        honest = list(honest_runs(test))
        summary = Summary(facts, notes, test.precision.name, plantings, honest, job.architecture.traced)
    if arguments.json:
        save(arguments.json, summary.as_json())
    print(summary.as_text(), end="")
    return 1 if summary.failures else 0
