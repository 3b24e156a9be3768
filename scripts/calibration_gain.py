"""What calibration gains on other speakers and languages: python scripts/calibration_gain.py MODEL FOLDER [TYPE...]

It needs Debian's asterisk-core-sounds-{en,es,fr,it,ru}-g722, asterisk-prompt-{es-co,fr-armelle,it-menardi-wav} and
pocketsphinx-testdata. FOLDER gets the recordings. The table in docs/results/quantization.md is this script's output.
"""

import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

import av
import numpy as np
import soundfile
from make_speech_set import RATE, book, joined

from convert.formats import weight_types
from convert.formats.recipe import Recipe
from dumps.architectures import ARCHITECTURES
from dumps.decoders.speech import DecodeOptions
from parity.cache import Cache
from parity.engines.ggml import Native
from parity.studies.quant import calibration
from parity.studies.quant.divergence import pooled
from parity.studies.quant.trials import Trials
from parity.subjects.reference import Reference
from parity.transcripts.upstream import UpstreamTexts

# How many clips of up to 29 s each voice gives.
HEARD = {
    "en_US_f_Allison/*.g722": 2,
    "es_MX_f_Allison/*.g722": 2,
    "fr_CA_f_June/*.g722": 3,
    "it_IT_m_Carlo/*.g722": 3,
}
OTHER_SPEAKERS = {"es/*.gsm": 6, "fr/*.gsm": 8, "it_IT_f_Menardi/*.wav": 8}
OTHER_LANGUAGE = {"ru_RU_f_IvrvoiceRU/*.g722": 5}


def decoded(path):
    with av.open(path, format=path.suffix[1:]) as file:
        resampler = av.AudioResampler("flt", "mono", RATE)
        frames = (each for frame in [*file.decode(audio=0), None] for each in resampler.resample(frame))
        return np.concatenate([np.zeros(0), *(frame.to_ndarray()[0] for frame in frames)])


def voice(pattern):
    paths = sorted(Path("/usr/share/asterisk/sounds").glob(pattern))
    random.Random(0).shuffle(paths)
    return [(each, "") for each in map(decoded, paths) if 2 * RATE < len(each) < 20 * RATE]


def recordings(folder, voices, more=()):
    clips = [(name[:2], each) for name, count in voices.items() for each, _ in joined(voice(name))[:count]]
    clips += [("en", each) for each, _ in joined(more)]
    folder.mkdir(parents=True, exist_ok=True)
    for number, (language, samples) in enumerate(clips):
        soundfile.write(folder / f"{language}-{number}.wav", samples, RATE)
    print(f"{folder.name}: {sum(len(samples) for _, samples in clips) / RATE / 60:.1f} min")
    return [language for language, _ in clips], [samples.astype(np.float32) for _, samples in clips]


class ImportanceMatrix:
    """ggml's own search of each block's scale, with no feedback."""

    def __init__(self, covariance):
        self.costs = covariance.diagonal().clone()

    def rounded(self, matrix, type):
        return weight_types.encode(matrix, type, self.costs.numpy())


def cell(pieces):
    """With the standard error over clips."""
    whole, count = pooled(pieces), len(pieces)
    squares = sum(((each.kl - whole.kl) * each.tokens) ** 2 for each in pieces)
    error = np.sqrt(squares * count / max(count - 1, 1)) / whole.tokens
    return f"{1e3 * whole.kl:.3g}" + (f" ± {1e3 * error:.2g}" if count > 1 else "")


def main(model, folder, *types):
    _, heard = recordings(Path(folder, "heard"), HEARD)
    languages, speakers = recordings(Path(folder, "other-speakers"), OTHER_SPEAKERS, book(Path("/")))
    unheard, language = recordings(Path(folder, "other-language"), OTHER_LANGUAGE)
    languages += unheard
    print("| type | rounding | other speakers |", " | ".join(dict.fromkeys(languages)), "|")
    with Cache() as store, tempfile.TemporaryDirectory() as scratch:
        upstream = UpstreamTexts(Reference(ARCHITECTURES["whisper"], model), DecodeOptions(), store)
        trials = Trials(upstream, Native(), Path(scratch), speakers, language, heard)
        ways = {"plain": None, "calibrated": calibration.Feedback, "importance matrix": ImportanceMatrix}
        for name, way in ways.items():
            recipes = [Recipe("whisper", type, calibrated=bool(way)) for type in types or ("q5_0", "q4_0")]
            vars(trials).pop("_calibration", None)
            with mock.patch.object(calibration, "Feedback", way):
                if way:
                    trials.calibrate(recipes)
                for recipe in recipes:
                    pieces = trials.measure(name, recipe).pieces
                    parts = [
                        [each for each, own in zip(pieces, languages, strict=True) if own == one]
                        for one in dict.fromkeys(languages)
                    ]
                    cells = map(cell, [pieces[: len(speakers)], *parts])
                    print(f"| {recipe.type} | {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
