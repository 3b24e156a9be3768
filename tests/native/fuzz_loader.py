"""Load and run mutated model files: `python tests/native/fuzz_loader.py FOLDER ROUNDS [SEED]`.

Prints how many ran and how many were refused. After a crash, FOLDER/mutant.gguf is the file that caused it.
"""

import os
import random
import re
import resource
import sys
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its per-core buffers would count against the memory limit
sys.path.append(str(Path(__file__).parents[1]))

import gguf
from tiny_models import ARCHS, input_of, tiny

import native

EDGES = [0, 1, 2, 3, 7, 31, 32, 255, 4096, 2**20, 2**31 - 1, 2**31, 2**32 - 1]


def mutations(path, dice):
    """Endless edits of the header, as (offset, bytes): any byte, or a whole number that has a meaning."""
    reader = gguf.GGUFReader(path)
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    numbers = [
        field.offset + sum(part.nbytes for part in field.parts[:i])
        for field in fields
        for i, part in enumerate(field.parts)
        if part.itemsize >= 4
    ]
    values = [
        field.offset + sum(part.nbytes for part in field.parts[:-1]) for field in reader.fields.values()
    ]
    while True:
        yield dice.choice(
            [
                (dice.randrange(reader.data_offset), dice.randbytes(1)),
                (dice.choice(numbers), dice.choice([*EDGES, dice.randrange(45)]).to_bytes(4, "little")),
                (dice.choice(values), dice.choice([*EDGES, dice.randrange(45)]).to_bytes(4, "little")),
            ]
        )


def any_numbers(path, dice):
    """For whisper.cpp's format: the sizes at its start, and the numbers before each tensor's name."""
    content = path.read_bytes()
    numbers = [*range(4, 56, 4)] * 8
    numbers += [m.start() - back for m in re.finditer(rb"encoder\.", content) for back in range(-4, 28, 4)]
    while True:
        yield dice.choice(numbers), dice.choice([*EDGES, dice.randrange(45)]).to_bytes(4, "little")


def main(folder, rounds, seed="0", *others):
    """`others` are files of whisper.cpp or llama.cpp, to mutate in place of ours."""
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    dice, mutant = random.Random(seed), Path(folder) / "mutant.gguf"
    ran = refused = 0
    for each in others or ARCHS:
        clean = Path(each) if others else tiny(each).write(Path(folder) / "clean.gguf", "q8_0")
        content = clean.read_bytes()
        edits = (mutations if content.startswith(b"GGUF") else any_numbers)(clean, dice)
        for _ in range(int(rounds)):
            changed = bytearray(content)
            for offset, new in (next(edits) for _ in range(dice.choice([1, 1, 2]))):
                changed[offset : offset + len(new)] = new
            mutant.write_bytes(changed)
            try:
                kernels, flash = dice.choice(["tuned", "stock"]), dice.random() < 0.5
                encoder = native.load(mutant, threads=1, kernels=kernels, flash=flash)
                encoder.run(**input_of(encoder.arch, 0.3))
                ran += 1
            except native.EngineError:
                refused += 1
    print(ran, refused)


if __name__ == "__main__":
    main(*sys.argv[1:])
