"""Our engine's time and memory on 300 s of audio against 30 s: python scripts/long_audio.py MODEL.gguf"""

import resource
import sys
import time
from pathlib import Path

import numpy as np

import native
from parity.inputs import signals


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    clips = [signals.make(f"speech:{seconds * 16000}", None) for seconds in (30, 300)]
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6
    encoder = native.load(sys.argv[1], threads=2)
    loaded, found = peak_megabytes(), []
    for samples in clips:
        times = []
        for _ in range(2):
            started = time.perf_counter()
            encoder.run(samples)
            times.append(time.perf_counter() - started)
        memory = peak_megabytes() - before
        found.append((min(times), sum(part.flops for part in encoder.profile(samples)), memory))
    print(f"loading takes {loaded - before:.0f} MB, and 30 s {found[0][2]:.0f} MB in all")
    print(
        "300 s takes {:.1f}x the time, {:.1f}x the operations and {:.1f}x the memory".format(
            *np.divide(*found[::-1])
        )
    )


if __name__ == "__main__":
    main()
