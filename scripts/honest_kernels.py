"""Print the honest runs of docs/results/kernels.md: engines with no fault in them, under `parity kernels`.

python scripts/honest_kernels.py DEVICE [ENGINE ...]
"""

import sys
import tempfile
from importlib import resources
from pathlib import Path

import soundfile

import convert
import parity

SPEECH = [each for each in convert.ARCHITECTURES if each != "qwen3-embedding"]
# An engine's architectures, its file format, and its ways to run.
ENGINES = {
    "native": (convert.ARCHITECTURES, None, [{}, {"kernels": "stock"}, {"kernels": "stock", "flash": False}]),
    "transcribe-cpp": (SPEECH, None, [{"graphs": 8}]),
    "llama-cpp": (["qwen3-asr"], "llama-cpp", [{}, {"flash": False}]),
    "whisper-cpp": (["whisper"], "whisper-cpp", [{"graphs": 8}]),
}


def main(device, engines, folder):
    samples, rate = soundfile.read(resources.files("parity") / "data/speech.flac")
    soundfile.write(audio := folder / "short.wav", samples[: 3 * rate], rate)
    print("| engine | architecture | type | settings | result |\n| --- | --- | --- | --- | --- |")
    for engine in engines:
        architectures, format, ways = ENGINES[engine]
        for arch, type in ((arch, type) for arch in architectures for type in ("f16", "q4_0")):
            model = "openai/whisper-tiny" if engine == "whisper-cpp" else "seeded"
            convert.convert(
                arch,
                model,
                file := folder / f"{engine}-{arch}-{type}.{'bin' if engine == 'whisper-cpp' else 'gguf'}",
                type=type,
                format=format,
            )
            flags = {
                "engine": engine,
                "device": device,
                "threads": 1,
                "audio": audio if arch in SPEECH else None,
            }
            for way in ways:
                try:
                    report = parity.kernels(file=file, **flags, **way)
                except parity.ParityError as error:
                    report = error if error.report is None else error.report
                said = (
                    [report.last_line, *report.found.uninterrupted]
                    if hasattr(report, "found")
                    else [repr(report)]
                )
                print(f"| {engine} | {arch} | {type} | {way} | {'; '.join(said)} |", flush=True)
                if not report:
                    print(report, file=sys.stderr)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], sys.argv[2:] or list(ENGINES), Path(scratch))
