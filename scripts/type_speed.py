"""Our engine's time in each weight type over its time at f32, in interleaved rounds. docs/results/speed.md has the results.

python scripts/type_speed.py openai/whisper-base [ISA ...]
"""

import itertools
import os
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np

import convert
import native
from native import measure
from parity.inputs import signals
from parity.verdict.limits import distance

ROUNDS, THREADS = 15, 2


def main(model: str, *asked: str) -> None:
    sets, encoders = asked or measure.instruction_sets()[-1:], {}
    with tempfile.TemporaryDirectory() as folder:
        for type in convert.TYPES:
            convert.convert("whisper", model, path := Path(folder, f"{type}.gguf"), type=type)
            for isa in sets:
                os.environ["GGML_PARITY_ISA"] = isa
                encoders[isa, type] = native.load(path, threads=THREADS)
        mel = encoders[sets[0], "f32"].run(signals.make("speech:480000", None), taps=["mel_in"])["mel_in"]
        outputs = {key: encoder.run(features=mel)["final_out"] for key, encoder in encoders.items()}
        seconds: dict[tuple[str, str], list[float]] = {key: [] for key in encoders}
        ratios: dict[tuple[str, str], list[float]] = {key: [] for key in encoders}
        for _, (isa, type) in itertools.product(range(ROUNDS), encoders):
            # Back to back, so that a slow spell of the machine slows both.
            ours, full = (
                timeit.timeit(partial(encoders[isa, each].run, features=mel), number=1)
                for each in (type, "f32")
            )
            seconds[isa, type].append(ours)
            ratios[isa, type].append(ours / full)
    print(f"| type | {' | '.join(f'`{isa}` | error' for isa in sets)} |\n|{' --- |' * (1 + 2 * len(sets))}")
    for type in convert.TYPES:
        cells = []
        for isa in sets:
            error = distance(outputs[isa, type], outputs[isa, "f32"]).tensor
            cells += [
                f"{min(seconds[isa, type]) * 1e3:.0f} ({np.median(ratios[isa, type]):.2f})",
                f"{error:.2g}",
            ]
        print(f"| {type} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
