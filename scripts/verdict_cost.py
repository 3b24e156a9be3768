"""The time, peak memory and temporary disk of a command of `parity`, with a cold cache. docs/results/costs.md has the results.

python scripts/verdict_cost.py run --arch whisper --model openai/whisper-small --type q8_0
python scripts/verdict_cost.py pytorch openai/whisper-small    # one pass of its encoder, for comparison
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import psutil

from convert.system.cache_folder import cache_dir


def resident_bytes(root: psutil.Process) -> int:
    """Of the process and all its children together, mapped files included."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_info().rss
    return total


def temporary_bytes(root: psutil.Process, folder: Path) -> int:
    """With the files that have no name, and are only held open."""
    sizes = {}
    with contextlib.suppress(OSError):
        opened = (
            each for each in Path(f"/proc/{root.pid}/fd").iterdir() if each.readlink().is_relative_to(folder)
        )
        sizes = {stat.st_ino: stat.st_size for stat in map(Path.stat, [*folder.rglob("*"), *opened])}
    return sum(sizes.values())


def measure(words: list[str]) -> int:
    with tempfile.TemporaryDirectory() as cold, tempfile.TemporaryDirectory() as scratch:
        # Making seeded weights stands for a download, and neither is part of the cost.
        (cache_dir() / "seeded").mkdir(parents=True, exist_ok=True)
        Path(cold, "seeded").symlink_to(cache_dir() / "seeded")
        with contextlib.suppress(FileNotFoundError):
            shutil.copytree(cache_dir() / "hub", Path(cold, "hub"))
        start, before, peak, disk = time.perf_counter(), sum(os.times()[2:4]), 0, 0
        child = psutil.Popen(
            [sys.executable, "-m", "parity", *words],
            env=os.environ | {"GGML_PARITY_CACHE": cold, "TMPDIR": scratch},
            stdin=subprocess.DEVNULL,
        )
        while child.poll() is None:
            peak, disk = max(peak, resident_bytes(child)), max(disk, temporary_bytes(child, Path(scratch)))
            time.sleep(0.1)
        seconds, processor = time.perf_counter() - start, sum(os.times()[2:4]) - before
    print(
        f"exit {child.returncode}: {seconds:.1f} s, processor {processor:.0f} s, peak {peak / 1e9:.2f} GB",
        end="",
    )
    print(f", temporary files {disk / 1e9:.2f} GB")
    return child.returncode


def pytorch_pass(model: str) -> None:
    import torch
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained(model, dtype=torch.float32).encoder
    features = torch.randn(1, encoder.config.num_mel_bins, 3000)
    with torch.no_grad():
        print(f"one pass: {min(timeit.repeat(lambda: encoder(features), number=1, repeat=3)):.2f} s")


if __name__ == "__main__":
    sys.exit(pytorch_pass(sys.argv[2]) if sys.argv[1] == "pytorch" else measure(sys.argv[1:]))
