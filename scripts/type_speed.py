"""Our engine's time in each weight type over its time at f32, in interleaved rounds. docs/performance.md has the results.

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

ROUNDS, THREADS = 7, 2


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
        best = dict.fromkeys(encoders, np.inf)
        for _, (key, encoder) in itertools.product(range(ROUNDS), encoders.items()):
            best[key] = min(best[key], timeit.timeit(partial(encoder.run, features=mel), number=1))
    print(f"| type | {' | '.join(f'`{isa}` | error' for isa in sets)} |\n|{' --- |' * (1 + 2 * len(sets))}")
    for type in convert.TYPES:
        cells = []
        for isa in sets:
            error = distance(outputs[isa, type], outputs[isa, "f32"]).tensor
            cells += [
                f"{best[isa, type] * 1e3:.0f} ({best[isa, type] / best[isa, 'f32']:.2f})",
                f"{error:.2g}",
            ]
        print(f"| {type} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
