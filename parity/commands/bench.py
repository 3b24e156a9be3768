import argparse
from pathlib import Path

from parity.bench import PEERS, Bench, report
from parity.cache import Cache
from parity.commands import output
from parity.jobs import job

_FLAGS = (
    "arch",
    "model",
    "base",
    "gguf",
    "type",
    "audio",
    "text",
    "signal",
    "device",
    "threads",
    "flash",
    "kernels",
    "attention",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    audio = {"help": "a recording (default: 30 s of speech, or 512 tokens)"}
    job.add_flags(parser, _FLAGS, arch={"required": False, "help": "default: whisper"}, audio=audio)
    parser.add_argument(
        "--batch", type=job.positive, default=1, metavar="N", help="copies of the input in one call"
    )
    parser.add_argument(
        "--repeats", type=job.positive, default=5, metavar="N", help="interleaved rounds (default: 5)"
    )
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all that are installed"
    )
    parser.add_argument("--profile", action="store_true", help="also show our time by operation")
    parser.add_argument("--json", type=Path, metavar="F", help="also write the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    asked = job.from_arguments(arguments, arch=arguments.arch or "whisper")
    asked = asked.or_signal("tokens:512" if asked.architecture.tokenize else "speech:480000")
    output.check_writable([arguments.json], asked.input_files())
    with Cache() as store:
        result = Bench(asked, store, arguments.batch).run(list(arguments.peers), arguments.repeats)
    if arguments.json:
        output.save(arguments.json, report.as_json(result))
    print(report.as_text(result, arguments.profile), end="")
    return 0
