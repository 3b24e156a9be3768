"""Count false alarms: judge honest engines across models, inputs and precisions.

Each run is judged with every tap, by replay and through a golden, and with its output alone through a golden.
The table in docs/results/honest-runs.md is this script's output.
"""

import argparse
import contextlib
import functools
import sys
from collections import Counter, defaultdict
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from port import VARIATIONS, Port
from tqdm import tqdm

from convert.formats import registry
from dumps import Dump
from dumps.architectures import ARCHITECTURES
from parity.cache import Cache
from parity.engines.ggml import Native
from parity.engines.onnx import OnnxRuntime
from parity.engines.transcribe import TranscribeCpp
from parity.gates.freeze import frozen_window
from parity.gates.golden_judge import GoldenJudge
from parity.models.file import ConvertedFile
from parity.models.reference import Reference
from parity.replay.baseline import Baseline
from parity.runs.live import task_of
from parity.runs.replay_judge import ReplayJudge, Scrutiny
from parity.verdict.align import Reading, our_names
from parity.verdict.precision import Precision

AUDIO = (
    "speech:23000",
    "speech:4800",
    *(f"{kind}:12000" for kind in ("silence", "clipping", "quiet", "noise", "dc-offset")),
)
INPUTS = {
    "qwen3-embedding": [f"tokens:{n}" for n in (1, 2, 7, 16, 33, 64, 150)],
    "whisper": ["speech:150320"],
}
TYPES = {"f32": "f32", "f16": "f16", "bf16": "bf16", "q8": "q8_0", "int8": "f32"}
SANM = ("mel-triangles=Hz", "norm-epsilon=1e-12")
TRANSCRIBE_DEPARTS = {
    "qwen3-asr": ("convolution-input-rounded=f16", "audio-not-padded"),
    "sensevoice": SANM,
    "funasr-nano": SANM,
}
WAYS = ("replay, every tap", "golden, every tap", "golden, output alone")


def engines(reference, file, name, stack, store):
    """Each engine's name, how to run it, its precision, and its known departures."""
    arch, port = reference.architecture.name, Port(file.path)
    variations = [(), VARIATIONS, *([each] for each in VARIATIONS if name == "f32")]
    for each in variations:
        for stored in (False, True) if name != "f32" else (False,):
            run = functools.partial(port.taps, rounding=name, stored=stored, variations=each)
            yield (
                "the NumPy port",
                lambda source, run=run: Dump(run(source)),
                Precision(name, name != "f32"),
                (),
            )
    if name == "int8":
        return
    started = [
        ("ours", Native(threads=1, kernels=kernels, flash=flash), file, ())
        for kernels, flash in (("tuned", True), ("stock", True), ("stock", False))
    ]
    if arch != "qwen3-embedding":
        started.append(("transcribe.cpp", TranscribeCpp(threads=1), file, TRANSCRIBE_DEPARTS.get(arch, ())))
    elif name == "f32":
        started.append(
            (
                "ONNX Runtime",
                OnnxRuntime(),
                ConvertedFile(registry.named("onnx"), reference, "f32", store),
                (),
            )
        )
    for label, engine, its_file, allow in started:
        stack.enter_context(engine.started(task_of(reference, its_file)))
        yield (
            label,
            lambda source, engine=engine: engine.run([source])[0],
            Precision(engine.info.declared.name),
            allow,
        )


def study(arch, source, name, store):
    reference, table = Reference(ARCHITECTURES[arch], source), ARCHITECTURES[arch].taps
    file = ConvertedFile(registry.holding(arch)[0], reference, TYPES[name], store)

    @functools.cache
    def golden(clip, precision, allow):
        window = frozen_window(Baseline(reference.hooked(file), clip.source, {}, allow), [precision])
        return GoldenJudge({clip.digest: table}, {clip.digest: window}, precision)

    clips = reference.inputs.clips((), INPUTS.get(arch, AUDIO))
    with contextlib.ExitStack() as stack:
        for label, run, precision, allow in engines(reference, file, name, stack, store):
            for clip in clips:
                dump, frozen = run(clip.source), golden(clip, precision, allow)
                output = Dump({table.output: dict(our_names(dump, table))[table.output]})
                replay = ReplayJudge(reference, file, precision, None, Scrutiny(allow, details=False))
                cases = [
                    judge.case(clip, each, Reading())
                    for judge, each in ((replay, dump), (frozen, dump), (frozen, output))
                ]
                yield label, clip.name, cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--model", default="seeded")
    arguments = parser.parse_args()
    counts, nearest = defaultdict(Counter), defaultdict(float)
    with Cache() as store:
        for arch, name in tqdm([(arch, name) for arch in arguments.arch for name in TYPES], disable=None):
            for label, clip, cases in study(arch, arguments.model, name, store):
                counts[label]["runs"] += 1
                for way, case in zip(WAYS, cases, strict=True):
                    counts[label][way, case.verdict] += 1
                    nearest[label] = max(nearest[label], *(row.share or 0 for row in case.rows))
                    if case.failed or (case.doubt and way != WAYS[-1]):
                        where = case.first_bad and case.first_bad.name
                        print(
                            f"{case.verdict}: {label}, {arch}, {name}, {clip}, {way}: {where}: {case.description}",
                            file=sys.stderr,
                            flush=True,
                        )
    print(
        f"| engine | runs | {' | '.join(f'{way}: fail, inconclusive' for way in WAYS)} | nearest to a limit |"
    )
    print("| --- " * 6 + "|")
    for label, found in counts.items():
        cells = [f"{found[way, 'fail']}, {found[way, 'inconclusive']}" for way in WAYS]
        print(f"| {label} | {found['runs']} | {' | '.join(cells)} | {nearest[label]:.2f} |")


if __name__ == "__main__":
    main()
