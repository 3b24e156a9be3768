"""Count false alarms: judge honest engines across models, inputs, types and kernels.

Each run is judged twice: by replay, as `parity run` does, and by accumulated error, as `compare` does.
The table in docs/selftest.md is this script's output.
"""

from collections import defaultdict
from itertools import product

from tqdm import tqdm

from convert.formats import registry
from dumps.architectures import ARCHITECTURES
from parity.cache import Cache
from parity.engines.ggml import Native
from parity.models.file import ConvertedFile
from parity.models.reference import Reference
from parity.replay.baseline import Baseline
from parity.replay.replay import Replay
from parity.runs.live import task_of
from parity.verdict.align import Aligned
from parity.verdict.limits import limit_of, too_coarse
from parity.verdict.precision import Precision

AUDIO = ("speech:150320", "speech:4800", "silence:37000", "clipping:37000", "quiet:37000", "noise:37000")
TYPES = ("f32", "f16", "bf16", "q8_0")
STUDIES = [
    *(
        ("whisper", "openai/whisper-tiny", weights, AUDIO if weights == "f32" else AUDIO[:1])
        for weights in TYPES
    ),
    *product(("qwen3-asr", "sensevoice", "funasr-nano"), ["seeded"], TYPES, [AUDIO]),
    *product(["qwen3-embedding"], ["seeded"], TYPES, [("tokens:1", "tokens:7", "tokens:300")]),
]


def main() -> None:
    shares: dict[str, list[tuple[float, float]]] = defaultdict(list)
    coarse = 0
    for arch, source, weights, signals in tqdm(STUDIES, disable=None):
        with Cache() as store:
            reference = Reference(ARCHITECTURES[arch], source)
            file = ConvertedFile(registry.holding(arch)[0], reference, weights, store)
            judges = [
                Baseline(reference.hooked(file), clip.source, {})
                for clip in reference.inputs.clips((), signals)
            ]
            for kernels, flash in (("tuned", True), ("stock", True), ("stock", False)):
                with Native(kernels=kernels, flash=flash).started(task_of(reference, file)) as engine:
                    precision = Precision(engine.info.declared.name or "f32")
                    for judge in judges:
                        taps = engine.run([judge.request.source])[0].tensors
                        rows = Replay(judge, Aligned(taps, set(judge.truth)), precision).rows
                        floors = list(judge.accumulated_floors(precision).items())
                        coarse += any(too_coarse(floor) for _, floor in floors)
                        floors = [(tap, floor) for tap, floor in floors if not too_coarse(floor)]
                        replayed = max(float("inf") if row.share is None else row.share for row in rows)
                        free = max(
                            f.measure(taps[tap], judge.truth[tap]).share_of(limit_of(f)) for tap, f in floors
                        )
                        shares[f"{arch}, {source}"].append((replayed, free))

    print(
        "| model | runs | false alarms | nearest to the limit, replayed | accumulated |\n| --- | --- | --- | --- | --- |"
    )
    for name, found in shares.items():
        replayed, free = map(max, zip(*found, strict=True))
        print(
            f"| {name} | {len(found)} | {sum(max(pair) > 1 for pair in found)} | {replayed:.2f} | {free:.2f} |"
        )
    print(
        f"\nIn {coarse} runs, some taps were too coarse to judge without replay, and are left out of the last column."
    )


if __name__ == "__main__":
    main()
