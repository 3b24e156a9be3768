"""Print the cost figures of docs/results/kernels.md, for our engine on 30 s of audio.

python scripts/kernel_cost.py WHISPER.gguf [KERNELS ...]

`python -m gpu_host.checks whisper-small FOLDER` makes a checkpoint of that size.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from parity.backends.examination import examine
from parity.capture.program import Captured
from parity.inputs import signals
from parity.recordings.recorder import record
from parity.recordings.recording import Recording


def timed(work):
    """In processor seconds, with those of the programs that it starts."""
    before = sum(os.times()[:4])
    return work(), sum(os.times()[:4]) - before


def measure(model, kernels, folder):
    request = model, {"threads": 1, "kernels": kernels}, {"samples": signals.make("speech:480000", None)}
    (folder / "request").write_bytes(pickle.dumps(request))
    words = [sys.executable, "-P", "-m", "parity.engines.native_once", str(folder / "request"), str(model)]
    program = Captured(lambda _: words, Path(), 3600)
    _, own = timed(lambda: subprocess.run(words, check=True))
    found, check = timed(lambda: examine(program))
    print(
        f"{kernels}: its own run {own:.1f} s; the check {check:.1f} s, {check / own:.1f} times; {found.verdict}",
        flush=True,
    )
    if kernels == "stock":
        file, recording = timed(lambda: record(program, folder / "recording"))
        found, check = timed(lambda: examine(Recording.at(file.path, model)))
        print(
            f"recording {recording:.1f} s, {file.size / 1e6:.0f} MB; its check {check:.1f} s; {found.verdict}"
        )


if __name__ == "__main__":
    for kernels in sys.argv[2:] or ("tuned", "stock"):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(sys.argv[1]).absolute(), kernels, Path(scratch))
