"""Synthesize the bundled sample, parity/data/speech.flac, from speech.txt beside it.

The voice is Piper's en_US-ljspeech-medium, trained on the public-domain LJ Speech recordings by
Linda Johnson and Keith Ito. Run it with `pip install piper-tts`. Goldens hold the sample's hash, so a
new sample makes every golden that uses it stale.
"""

from pathlib import Path

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

DATA = Path(__file__).resolve().parents[1] / "parity" / "data"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def main() -> None:
    model, config = (hf_hub_download("rhasspy/piper-voices", VOICE + suffix) for suffix in ("", ".json"))
    voice = PiperVoice.load(model, config)
    noiseless = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0, length_scale=1.1, volume=0.7)
    sentences = voice.synthesize((DATA / "speech.txt").read_text(encoding="utf-8"), noiseless)
    pause = np.zeros(voice.config.sample_rate // 4, np.float32)
    audio = np.concatenate([part for sentence in sentences for part in (sentence.audio_float_array, pause)])
    samples = soxr.resample(audio, voice.config.sample_rate, 16000)
    soundfile.write(DATA / "speech.flac", samples, 16000, subtype="PCM_16")


if __name__ == "__main__":
    main()
