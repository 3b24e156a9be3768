"""Freeze and gate honest engines on published Whisper models, and count what is not green.

Each engine is gated as it ships, by its graph. Our engine's real taps are then gated as a dump, as any other engine's
would be. With --gate-with, the gate runs under that setting of the environment, such as another instruction set.
The tables in docs/results/gates.md are this script's output.
"""

import argparse
import contextlib
import io
import itertools
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import soundfile

import parity
from parity.cli import main as command
from parity.inputs import audio
from parity.verdict.precision import Precision

ENGINES = ("native", "transcribe-cpp", "whisper-cpp")
CLIPS = {"speech": None, "mostly-padding": 16_000}


def run(*words):
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        status = command(list(words))
    return status, said.getvalue()


def gated(toml, environment, by_graph):
    """The verdict, and the largest share of a limit."""
    # A graph is held to f32's limits alone, and the others take most of the time.
    with (
        mock.patch("parity.gates.freeze.to_store", lambda *_, **__: [Precision()])
        if by_graph
        else contextlib.nullcontext()
    ):
        status, said = run("freeze", toml)
    if status:
        print(said)
    with mock.patch.dict(os.environ, environment):
        report = parity.gate(toml)
    return report.passed and not status, max(
        case["share_of_limit"] or 0 for case in report.to_dict()["cases"]
    )


def cases(model, type, clip, engines):
    for engine in engines:
        format, file = (
            ("whisper-cpp", "model.bin") if engine == "whisper-cpp" else ("transcribe-cpp", "model.gguf")
        )
        if not Path(file).exists():
            assert run("convert", "whisper", model, file, "--type", type, "--format", format)[0] == 0
        flags = ["--model", model, "--file", file, "--audio", f"{clip}.wav"]
        if engine == "dump":
            assert run("dump", *flags, "--out", f"{clip}.safetensors")[0] == 0
            flags += ["--dump", f"{clip}.safetensors", "--precision", "f16" if type == "f16" else "q8"]
        else:
            flags += ["--engine", engine]
        assert run("init", f"{engine}-{clip}.toml", *flags)[0] == 0
        yield engine, f"{engine}-{clip}.toml"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=["tiny", "base", "small"])
    parser.add_argument("--type", nargs="+", default=["f16", "q8_0", "q5_0", "q4_0"])
    parser.add_argument("--engine", nargs="+", default=[*ENGINES, "dump"])
    parser.add_argument("--clip", nargs="+", default=list(CLIPS))
    parser.add_argument("--gate-with", nargs="*", default=[], metavar="NAME=VALUE")
    arguments, found = parser.parse_args(), defaultdict(list)
    environment = dict(each.split("=", 1) for each in arguments.gate_with)
    for size, type in itertools.product(arguments.model, arguments.type):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for clip in arguments.clip:
                soundfile.write(f"{clip}.wav", audio.decode(audio.SPEECH)[: CLIPS[clip]], 16_000)
                for engine, toml in cases(f"openai/whisper-{size}", type, clip, arguments.engine):
                    found[size, engine].append(outcome := gated(toml, environment, engine != "dump"))
                    print(size, type, clip, engine, *outcome, flush=True)
    print("| model | engine | gates | green | nearest to a limit |\n| --- | --- | --- | --- | --- |")
    for (size, engine), outcomes in found.items():
        green, nearest = sum(each[0] for each in outcomes), max(each[1] for each in outcomes)
        print(f"| whisper-{size} | {engine} | {len(outcomes)} | {green} | {nearest:.2f}x |")


if __name__ == "__main__":
    main()
