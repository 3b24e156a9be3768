"""Time `convert` and find its peak memory, beside a copy of the same weights with fsync.

    python scripts/measure_convert.py [--times 5] [TYPE]...

The source is openai/whisper-small, with its blocks repeated until it is `--times` as large.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import convert

# The high-water mark of this process alone: getrusage would count the parent's memory at the fork.
CHILD = """
import pathlib, sys, convert.cli
assert convert.cli.main(sys.argv[1:]) == 0 and "torch" not in sys.modules
print(pathlib.Path("/proc/self/status").read_text())
"""


def enlarged(folder: Path, times: float) -> int:
    """Write the source into `folder`. Returns the size of its largest tensor."""
    from safetensors.numpy import save_file

    small = convert.open_source("whisper", "openai/whisper-small")
    tensors = {name: small.tensor(name) for name in small.names}
    wanted, depth = times * sum(array.nbytes for array in tensors.values()), 12
    while sum(array.nbytes for array in tensors.values()) < wanted:
        block = f".layers.{depth % 12}."
        tensors |= {n.replace(block, f".layers.{depth}."): small.tensor(n) for n in small.names if block in n}
        depth += 1
    for path in small.files[1:]:
        shutil.copy(path, folder)
    config = small.config | {"encoder_layers": depth, "decoder_layers": depth}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    save_file(tensors, folder / "model.safetensors")
    os.sync()
    return max(array.nbytes for array in tensors.values())


def copy_seconds(source: Path, out: Path) -> float:
    start = time.perf_counter()
    shutil.copyfile(source, out)
    with out.open("r+b") as file:
        os.fsync(file.fileno())
    return time.perf_counter() - start


def convert_once(folder: Path, out: Path, type: str) -> tuple[float, float, int]:
    """Wall seconds, processor seconds and peak bytes."""
    start, spent = time.perf_counter(), sum(os.times()[2:4])
    command = [sys.executable, "-c", CHILD, "whisper", str(folder), str(out), "--type", type]
    status = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    return time.perf_counter() - start, sum(os.times()[2:4]) - spent, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["f32", "f16", "bf16", "q8_0"])
    parser.add_argument("--times", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=3, help="the best of these is shown")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        largest, source, out = enlarged(folder, args.times), folder / "model.safetensors", folder / "out"
        print(f"source {source.stat().st_size / 1e6:,.0f} MB, largest tensor {largest / 1e6:.0f} MB")
        for type in args.types:
            copies, runs = [], []
            for _ in range(args.repeats):
                copies.append(copy_seconds(source, out))
                out.unlink()
                runs.append(convert_once(folder, out, type))
                out.unlink()
            wall, processor, peak = min(runs)
            print(
                f"{type:5} copy {min(copies):.2f} s, convert {wall:.2f} s ({processor:.2f} s of processor time), "
                f"peak {peak / 1e6:.0f} MB, load {os.getloadavg()[0]:.1f}"
            )


if __name__ == "__main__":
    main()
