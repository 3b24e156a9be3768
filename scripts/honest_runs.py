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
from parity.gates.against_golden import AgainstGolden
from parity.gates.freeze import frozen_window
from parity.match.outputs import Matched
from parity.runs.against_replay import AgainstReplay
from parity.runs.run import task_of
from parity.subjects.reference import Reference
from parity.verdict.account import WEIGHTS
from parity.verdict.align import TapNames, our_names
from parity.verdict.judge import Untapped
from parity.verdict.precision import Declared, Precision, allowed, precision_for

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
    weights = precision_for(file.encoder_types)
    variations = [(), VARIATIONS, *([each] for each in VARIATIONS if name == "f32")]
    for each in variations:
        for stored in (False, True) if name != "f32" else (False,):
            run = functools.partial(port.taps, rounding=name, stored=stored, variations=each)
            yield (
                "the NumPy port",
                lambda source, run=run: Dump(run(source)),
                allowed(name, Declared(), weights)[0],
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
                reference.convert(registry.named("onnx"), "f32", store),
                (),
            )
        )
    for label, engine, its_file, allow in started:
        stack.enter_context(engine.started(task_of(reference, its_file)))
        yield (
            label,
            lambda source, engine=engine: engine.run([source])[0],
            allowed(None, engine.info.declared, weights)[0],
            allow,
        )


def study(arch, source, name, store):
    reference, table = Reference(ARCHITECTURES[arch], source), ARCHITECTURES[arch].taps
    file = reference.convert(registry.holding(arch)[0], TYPES[name], store)

    @functools.cache
    def golden(clip, precision, allow):
        passes = AgainstReplay(reference, file, precision).passes(
            reference.hooked(file), clip.source, {}, allow
        )
        window = frozen_window(passes, list(dict.fromkeys([Precision(), precision])))
        return AgainstGolden({clip.digest: (table, window)}, precision)

    clips = reference.inputs.clips((), INPUTS.get(arch, AUDIO))
    with contextlib.ExitStack() as stack:
        for label, run, precision, allow in engines(reference, file, name, stack, store):
            for clip in clips:
                dump, frozen = run(clip.source), golden(clip, precision, allow)
                output = Dump({table.output: dict(our_names(dump, table))[table.output]})
                replay = AgainstReplay(reference, file, precision, None, allow, details=False)
                cases = [
                    against.judge(clip, Matched(each), TapNames(), Untapped())
                    for against, each in ((replay, dump), (frozen, dump), (frozen, output))
                ]
                for case in cases:
                    case.account.enter(WEIGHTS, "the file is our own conversion")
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
