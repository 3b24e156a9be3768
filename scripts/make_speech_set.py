"""Build the speech that docs/quantization.md is measured on: python scripts/make_speech_set.py ROOT OUT

ROOT is where Debian's asterisk-core-sounds-en, asterisk-core-sounds-en-g722 and pocketsphinx-testdata are unpacked; /
if they are installed. Asterisk's prompts are read by Allison Smith (CC BY-SA 3.0), and pocketsphinx's sentences are from
LibriVox. Sentences are joined into clips of up to 29 s. OUT gets search/, unseen/ and references.tsv.
"""

import gzip
import random
import re
import sys
from pathlib import Path

import av
import numpy as np
import soundfile

RATE, LONGEST, FEWEST_WORDS = 16000, 29, 8
SEARCH, UNSEEN = 5, 8  # clips of prompts


def prompts(root: Path) -> list[tuple[np.ndarray, str]]:
    texts = gzip.decompress(
        (root / "usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz").read_bytes()
    )
    found = {}
    for name, text in re.findall(r"^([\w/-]+): ([^\[(<\n]+)$", texts.decode(), re.MULTILINE):
        path = root / f"usr/share/asterisk/sounds/en_US_f_Allison/{name}.g722"
        if len(text.split()) >= FEWEST_WORDS and path.exists():
            with av.open(path, format="g722") as file:
                samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
            # Many prompts differ only in their last words, and one of each such family is enough.
            found[tuple(text.lower().split()[:4])] = samples / 32768, " ".join(text.split())
    usable = [each for each in found.values() if len(each[0]) < LONGEST * RATE]
    random.Random(0).shuffle(usable)
    return usable


def book(root: Path) -> list[tuple[np.ndarray, str]]:
    folder = root / "usr/share/pocketsphinx/test/data/librivox"
    lines = re.findall(r"<s> (.*) </s> \((.*)\)", (folder / "transcription").read_text())
    return [(soundfile.read(folder / f"{name}.wav")[0], text) for text, name in lines]


def joined(sentences: list[tuple[np.ndarray, str]]) -> list[tuple[np.ndarray, str]]:
    clips: list[tuple[np.ndarray, str]] = []
    for samples, text in sentences:
        fitting = (n for n, (clip, _) in enumerate(clips) if len(clip) + len(samples) < LONGEST * RATE)
        if (n := next(fitting, None)) is None:
            clips.append((samples, text))
        else:
            clips[n] = np.concatenate([clips[n][0], np.zeros(RATE // 4), samples]), f"{clips[n][1]} {text}"
    return clips


def main(root: Path, out: Path) -> None:
    clips, lines = joined(prompts(root)), ["path\ttext"]
    sets = {"search": clips[:SEARCH], "unseen": clips[SEARCH : SEARCH + UNSEEN] + joined(book(root))}
    for folder, members in sets.items():
        (out / folder).mkdir(parents=True, exist_ok=True)
        for number, (samples, text) in enumerate(members):
            soundfile.write(out / folder / f"{number}.wav", samples, RATE)
            lines.append(f"{folder}/{number}.wav\t{text}")
    (out / "references.tsv").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
