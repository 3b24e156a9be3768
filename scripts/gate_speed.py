"""The processor time of `parity gate` and of a repeated `parity run` on whisper-tiny, beside a bare transformers script."""

import argparse
import os
import subprocess
import sys
import tempfile

from convert import open_source
from parity.inputs.audio import SPEECH

MODEL = "openai/whisper-tiny"
RUN = ["run", "--arch", "whisper"]
BARE = """
import sys, soundfile, torch
from transformers import WhisperFeatureExtractor, WhisperModel
samples, rate = soundfile.read(sys.argv[2], dtype="float32")
mel = WhisperFeatureExtractor.from_pretrained(sys.argv[1])(samples, sampling_rate=rate, return_tensors="pt")
with torch.no_grad():
    WhisperModel.from_pretrained(sys.argv[1]).encoder(mel.input_features)
"""


def seconds(folder: str, *arguments: str) -> float:
    start = sum(os.times()[2:4])
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return sum(os.times()[2:4]) - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    local = str(open_source("whisper", MODEL).weight_files[0].parent)  # so that neither side uses the network
    with tempfile.TemporaryDirectory() as folder:
        for step in (
            ["convert", "whisper", MODEL, "tiny.gguf", "--type", "f32"],
            ["init", "--model", MODEL, "--file", "tiny.gguf"],
            ["freeze"],
            RUN,
        ):
            seconds(folder, "-m", "parity", *step)
        commands = (["-m", "parity", "gate"], ["-m", "parity", *RUN], ["-c", BARE, local, str(SPEECH)])
        times = [[seconds(folder, *command) for command in commands] for _ in range(rounds)]
    gate, run, bare = map(min, zip(*times, strict=True))
    print(f"best of {rounds}: bare transformers {bare:.2f} s")
    print(f"parity gate {gate:.2f} s, {gate / bare:.2f}x; parity run again {run:.2f} s, {run / bare:.2f}x")
