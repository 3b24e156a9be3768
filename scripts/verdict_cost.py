"""The time and the peak memory of a command of `parity`, with a cold cache. docs/performance.md has the results.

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


def measure(words: list[str]) -> int:
    with tempfile.TemporaryDirectory() as cold:
        # Making seeded weights stands for a download, and neither is part of the cost.
        (cache_dir() / "seeded").mkdir(parents=True, exist_ok=True)
        Path(cold, "seeded").symlink_to(cache_dir() / "seeded")
        with contextlib.suppress(FileNotFoundError):
            shutil.copytree(cache_dir() / "hub", Path(cold, "hub"))
        start, peak = time.perf_counter(), 0
        child = psutil.Popen(
            [sys.executable, "-m", "parity", *words],
            env=os.environ | {"GGML_PARITY_CACHE": cold},
            stdin=subprocess.DEVNULL,
        )
        while child.poll() is None:
            peak = max(peak, resident_bytes(child))
            time.sleep(0.1)
        seconds, processor = time.perf_counter() - start, sum(os.times()[2:4])
    print(f"exit {child.returncode}: {seconds:.1f} s, processor {processor:.0f} s, peak {peak / 1e9:.2f} GB")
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
