import argparse
import shlex
from pathlib import Path

from parity import flags
from parity.backends.subjects import AUDIO, CAPTURE, GRAPHS, TIMEOUT, command
from parity.commands.arguments import add_flags, given
from parity.errors import ParityError
from parity.recordings.recorder import record
from parity.reports.files import check_writable
from parity.reports.format import printable

_FLAGS = flags.by_name([CAPTURE, AUDIO, GRAPHS, TIMEOUT])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, _FLAGS.values())
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the recording")


def run(arguments: argparse.Namespace) -> int:
    settings, output = flags.checked(_FLAGS, given(arguments, _FLAGS)), arguments.output
    if "capture" not in settings:
        raise ParityError(
            "there is nothing to record.\n"
            "For example: parity record --capture 'whisper-cli -m MODEL -f a.wav' -o run.recording"
        )
    check_writable([output], [settings["audio"]] if "audio" in settings else [])
    file = record(command(settings), output, settings.get("graphs"))
    count, models = len(file.passes[0]), " and ".join(sorted(name for name, _ in file.models))
    lines = [f"{output}: {count} graph{'s' * (count > 1)}, {file.size / 1e6:.1f} MB"]
    lines.append(
        "It holds parts of the program's input, from which speech or text can be recovered. Mind who gets it."
    )
    lines.append(
        f"Keep it beside {models}, which it refers to." if models else "It holds the model's weights too."
    )
    print("\n".join(map(printable, [*lines, f"To check it: parity kernels {shlex.quote(str(output))}"])))
    return 0
