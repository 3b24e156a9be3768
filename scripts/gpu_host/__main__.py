"""Judges and times every architecture on a GPU host that has no network.

  gpu-report prepare KIT    on a connected machine: gathers in KIT the packages that the host lacks
  gpu-report cuda KIT       on the host: builds from KIT, judges and benchmarks (or vulkan, metal)
  gpu-report cuda           the same with the `parity` that is already installed

Exit 0 if everything held, 1 if not, and 3 if time ran out: the same command then goes on where it stopped.
ARCHS, TYPES and BATCHES narrow it. MODEL is the source of weights (default seeded-full), and WHISPER is Whisper's.
"""

import argparse
import fnmatch
import math
import signal
import subprocess
import sys
from pathlib import Path

from gpu_host import ROOT, kit, plan
from gpu_host.runner import Runner


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "gpu-report", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", choices=("prepare", "cuda", "vulkan", "metal"))
    parser.add_argument("kit", nargs="?", type=lambda path: Path(path).resolve(), metavar="KIT")
    parser.add_argument(
        "--python-version", default="3.12", metavar="X.Y", help="prepare: the host's (default: 3.12)"
    )
    parser.add_argument("--minutes", type=float, default=math.inf, metavar="M", help="stop within this time")
    parser.add_argument(
        "--only", action="append", metavar="PATTERN", help="the checks to run, such as 'whisper-*'"
    )
    parser.add_argument(
        "--out", type=Path, default=ROOT / "build/gpu-report", metavar="DIR", help="for the reports"
    )
    return parser


def main() -> int:
    parser = _parser()
    asked = parser.parse_args()
    if asked.mode == "prepare":
        if not asked.kit:
            parser.error("name a folder for the kit, as in: gpu-report prepare kit")
        kit.prepare(asked.kit, asked.python_version)
        return 0
    if asked.kit and not kit.ggml_package(asked.kit):
        parser.error(f"{asked.kit} is no kit. Make it with: gpu-report prepare {asked.kit}")
    if not asked.minutes > 0:
        parser.error("--minutes must be more than 0")
    folder = ROOT / "build/gpu-report" / asked.mode
    steps = plan.checks(asked.mode, folder)
    for pattern in asked.only or ():
        if not fnmatch.filter((step.name for step in steps), pattern):
            parser.error(f"no check matches {pattern!r}. They are: {', '.join(step.name for step in steps)}")
    steps = [
        step
        for step in steps
        if step.vital or any(fnmatch.fnmatch(step.name, pattern) for pattern in asked.only or "*")
    ]
    building = plan.building(asked.mode, asked.kit, folder) if asked.kit else []
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    runner = Runner(
        folder, asked.out, plan.environment(asked.mode, folder, bool(asked.kit)), 60 * asked.minutes
    )
    return runner.run(building + steps, plan.sources(asked.kit))


try:
    sys.exit(main())
except (OSError, subprocess.CalledProcessError) as error:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(2)
