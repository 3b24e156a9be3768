"""What calibration gains on other speakers and languages: python scripts/calibration_gain.py MODEL FOLDER [TYPE...]

It needs Debian's asterisk-core-sounds-{en,es,fr,it,ru}-g722 (CC BY-SA 3.0) and pocketsphinx-testdata. FOLDER gets the
recordings, in heard/ and unheard/. The table in docs/results/quantization.md is this script's output.
"""

import random
import sys
from pathlib import Path
from unittest import mock

import av
import numpy as np
import soundfile
import torch
from make_speech_set import RATE, book, joined

import convert
from convert.calibration import by_source
from convert.formats import weight_types
from dumps.architectures import ARCHITECTURES
from dumps.decoders.speech import DecodeOptions
from parity.cache import Cache
from parity.studies.quant import calibration
from parity.studies.quant.listeners import Speech
from parity.subjects.reference import Reference
from parity.transcripts.upstream import UpstreamTexts

HEARD = {"en_US_f_Allison": 6, "es_MX_f_Allison": 3}  # clips of up to 29 s
UNHEARD = {"fr_CA_f_June": 7, "it_IT_m_Carlo": 7, "ru_RU_f_IvrvoiceRU": 7}


def voice(name):
    paths = sorted(Path("/usr/share/asterisk/sounds", name).glob("*.g722"))
    random.Random(0).shuffle(paths)
    sentences = []
    for path in [each for each in paths if 24_000 < each.stat().st_size < 160_000][:70]:
        with av.open(path, format="g722") as file:
            sentences.append(
                (np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)]) / 32768, "")
            )
    return sentences


def recordings(folder, voices, more=()):
    clips = [(name[:2], each) for name, count in voices.items() for each, _ in joined(voice(name))[:count]]
    clips += [("en", each) for each, _ in joined(more)]
    folder.mkdir(parents=True, exist_ok=True)
    for number, (language, samples) in enumerate(clips):
        soundfile.write(folder / f"{language}-{number}.wav", samples, RATE)
    return [language for language, _ in clips], [samples.astype(np.float32) for _, samples in clips]


class ImportanceMatrix:
    """ggml's own search of each block's scale, with no feedback."""

    def __init__(self, covariance):
        self.costs = covariance.diagonal().clone()

    def rounded(self, matrix, type):
        return weight_types.encode(matrix, type, self.costs.numpy())


def cell(losses):
    """With the standard error over clips."""
    whole, (totals, counts) = calibration.mean(losses), np.transpose(losses)
    error = (
        np.sqrt(np.square(totals - whole * counts).sum() * len(counts) / max(len(counts) - 1, 1))
        / counts.sum()
    )
    return f"{1e3 * whole:.3g}" + f" ± {1e3 * error:.1g}" * (len(counts) > 1)


@torch.no_grad()
def main(model, folder, *types):
    _, heard = recordings(Path(folder, "heard"), HEARD)
    languages, unheard = recordings(Path(folder, "unheard"), UNHEARD, book(Path("/")))
    print(
        *(
            f"{name}: {sum(map(len, each)) / RATE / 60:.1f} min"
            for name, each in (("heard", heard), ("unheard", unheard))
        )
    )
    reference = Reference(ARCHITECTURES["whisper"], model)
    plan = convert.plan("whisper", reference.checkpoint)
    chosen = {
        type: by_source(plan, weight_types.choose_types(plan, type)) for type in types or ("q5_0", "q4_0")
    }
    with Cache() as store:
        listener = Speech(UpstreamTexts(reference, DecodeOptions(), store), heard + unheard)
    print("| type | rounding | all |", " | ".join(dict.fromkeys(languages)), "|")
    for name, way in {
        "plain": None,
        "calibrated": calibration.Feedback,
        "importance matrix": ImportanceMatrix,
    }.items():
        rounded = calibration.Calibration(listener, reference.checkpoint, len(heard))
        with mock.patch.object(calibration, "Feedback", way):
            rounded.round([pair for each in chosen.values() for pair in each.items()] if way else [])
        for type, each in chosen.items():
            losses = rounded.losses(range(len(heard), len(heard + unheard)), each, calibrated=True)
            parts = [
                [loss for loss, own in zip(losses, languages, strict=True) if own == one]
                for one in dict.fromkeys(languages)
            ]
            print(f"| {type} | {name} |", " | ".join(map(cell, [losses, *parts])), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
