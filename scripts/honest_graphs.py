"""Print the honest runs of docs/results/graph.md: engines with no fault in them, judged by their graphs.

python scripts/honest_graphs.py [ARCH ...]
"""

import sys
from collections import Counter, defaultdict

from honest_runs import AUDIO, INPUTS

import convert
from dumps.architectures import ARCHITECTURES
from parity.runs.run import run
from parity.settings.job import Job

KNOWN = {"qwen3-asr": "audio-not-padded"} | dict.fromkeys(
    ("sensevoice", "funasr-nano"), "mel-triangles=Hz,norm-epsilon=1e-12"
)


def jobs(arch):
    usual, hard = "tokens:40" if arch == "qwen3-embedding" else "speech:24000", INPUTS.get(arch, AUDIO)
    for type in convert.TYPES:
        for kernels in ("tuned", "stock"):
            yield f"ours, {kernels}", {"type": type, "kernels": kernels, "signal": usual}
    for signal in hard:
        yield "ours, tuned", {"type": "q4_0", "signal": signal}
        yield "ours, stock", {"type": "f16", "kernels": "stock", "flash": False, "signal": signal}
    engine = {"engine": "transcribe-cpp"} | ({"allow": KNOWN[arch]} if arch in KNOWN else {})
    for type, signal in [
        *((each, usual) for each in ("f32", "f16", "q8_0")),
        *(("q4_0", each) for each in hard),
    ] * (arch != "qwen3-embedding"):
        yield "transcribe.cpp", engine | {"type": type, "signal": signal}


def main(architectures):
    counts = defaultdict(Counter)
    for arch in architectures:
        common = {"arch": arch, "model": "seeded", "threads": 1, "details": False, "cause_budget": 0}
        reference = Job.of(common).reference()
        for label, settings in jobs(arch):
            found = run(Job.of(common | settings), reference)
            counts[label].update(["runs", found.verdict])
            if not found.passed:
                print(f"{found.verdict}: {found.command}: {found.cases[0].description}", flush=True)
    print("| engine | runs | fail | inconclusive |\n| --- | --- | --- | --- |")
    for label, count in counts.items():
        print(f"| {label} | {count['runs']} | {count['fail']} | {count['inconclusive']} |")


if __name__ == "__main__":
    main(sys.argv[1:] or list(ARCHITECTURES))
