import argparse
from pathlib import Path

from parity.cache import Cache
from parity.commands.arguments import add_flags, add_job_flags, job_from, value_of
from parity.engines.base import FILE
from parity.engines.ggml import Native
from parity.errors import ParityError
from parity.flags import Flag
from parity.inputs.registry import kind_of
from parity.reports.files import check_writable, save
from parity.settings.run_flags import input_flags, option_flags
from parity.studies.bench import report
from parity.studies.bench.peers import PEERS
from parity.studies.bench.timing import benchmark
from parity.studies.bench.work import Work

BATCH = Flag("batch", "copies of the input in one call", int, 1, "N", bounds=(1, 4096))
REPEATS = Flag("repeats", "interleaved rounds (default: 5)", int, 5, "N", bounds=(1, 4096))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags = [FILE, *input_flags(), *option_flags(), *Native.flags]
    add_job_flags(
        parser,
        ["arch", "model", "base", "type", *(flag.name for flag in flags)],
        arch="default: whisper",
        timeout="for each thing that a runtime is asked to do (default: as in `parity run`)",
        audio="a recording (default: 30 s of speech, or 512 tokens)",
    )
    add_flags(parser, [BATCH, REPEATS])
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, help="default: all that are installed and run the model"
    )
    parser.add_argument("--profile", action="store_true", help="also show our time by operation")
    parser.add_argument("--json", type=Path, metavar="F", help="also write the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    job = job_from(arguments, {"arch": "whisper", "engine": Native.name})
    batch, repeats = (value_of(arguments, flag) for flag in (BATCH, REPEATS))
    check_writable([arguments.json], job.input_files())
    with Cache() as store:
        reference = job.reference()
        file = job.prepare_file(reference, store)
        clip, *more = job.or_signal(kind_of(job.architecture).full).clips(reference)
        if more:
            raise ParityError("bench times one input, and several were given.\nUse --batch to time a batch.")
        engine = job.engine()
        work = Work.of(reference, file, engine.settings, clip, batch, engine.timeout([clip.source] * batch))
        able = [name for name, peer in PEERS.items() if peer.runs(job.architecture.name)]
        peers = [PEERS[name] for name in (able if arguments.peers is None else arguments.peers)]
        result = benchmark(reference, file, work, peers, repeats, store)
    if arguments.json:
        save(arguments.json, report.as_json(result))
    print(report.as_text(result, arguments.profile), end="")
    return 0
