"""The processor time and memory of `parity transcripts` on N clips and on ten times as many, with a cold cache."""

import sys
import tempfile
from pathlib import Path

import soundfile
from verdict_cost import measure

import convert
from parity.inputs import audio

if __name__ == "__main__":
    fewer, speech = int(sys.argv[1]), audio.decode(audio.SPEECH)
    for count in (fewer, 10 * fewer):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            convert.convert("sensevoice", "seeded", file := folder / "model.gguf", type="q8_0")
            for number in range(count):
                (folder / str(number)).mkdir()
                soundfile.write(folder / f"{number}/audio.wav", speech[number:], 16000)
            (table := folder / "true.tsv").write_text(
                "".join(f"{n}/audio.wav\tsome words\n" for n in range(count))
            )
            measure(["transcripts", "--file", str(file), "--audio", name, "--references", str(table)])
