import argparse
import json
from pathlib import Path

from parity.backends.subjects import FLAGS, INPUTS, check
from parity.commands.arguments import add_flags, given
from parity.reports.files import REPORT_FLAGS, save

_DEVICE = "for --file (default: cpu); with a recording, run its graphs again there, on our ggml"
_STATUS = {"pass": 0, "fail": 1, "inconclusive": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recording", nargs="?", metavar="RECORDING", help="what `parity record` wrote")
    flags = (each for name, each in FLAGS.items() if name != "recording")
    add_flags(parser, [*flags, REPORT_FLAGS["json"]], device=_DEVICE)


def run(arguments: argparse.Namespace) -> int:
    settings, files = given(arguments, FLAGS), arguments.reports
    files.check(Path(settings[name]) for name in (*INPUTS, "bad_node") if name in settings)
    report = check(settings)
    if "json" in files.paths:
        save(files.paths["json"], json.dumps(report.to_dict(), indent=1) + "\n")
    print(report)
    return _STATUS[report.found.verdict]
