"""Runs every kind of kernel that the engine has on a device, for compute-sanitizer: gpu_shapes.py DEVICE."""

import sys
import tempfile
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tiny_models import ARCHS, batch_of, card_sized

import native

# In seconds: a few rows; unequal lengths that are padded; and for text 256 tokens, which CUDA takes another way.
BATCHES = ([0.15], [0.7], [2.9, 0.4, 2.9, 1.3])
TEXTS = (*BATCHES, [12.8, 12.8], [12.8, 7])


def main(device):
    with tempfile.TemporaryDirectory() as folder:
        for arch, type in product(ARCHS, ("f32", "f16", "q8_0")):
            path = card_sized(arch).write(Path(folder, "model.gguf"), type)
            for flash in (True, False):
                encoder = native.load(path, device, threads=1, flash=flash)
                for lengths in TEXTS if arch == "qwen3-embedding" else BATCHES:
                    encoder.run_batch(**batch_of(arch, lengths))
                    assert encoder.cpu_fallbacks == {}, (arch, type, encoder.cpu_fallbacks)
                print(arch, type, encoder.precision, f"flash={encoder.flash}")


if __name__ == "__main__":
    main(sys.argv[1])
