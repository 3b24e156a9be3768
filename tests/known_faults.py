"""Where the NumPy port makes each known mistake, and the verdict on it."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import soundfile
from port import MISTAKES, Mistake, Port

from parity.api import Report
from parity.causes.step import new_memo
from parity.inputs.audio import SPEECH
from parity.runs.run import run
from parity.settings.job import Job

# Most mistakes fit several models, and are made in the quickest.
PLACES = {
    ("whisper", "mel_in"): "features-padded audio-not-padded",
    ("whisper", "pos_emb"): "positions-recomputed",
    ("qwen3-asr", "mel_in"): """
        zero-padding end-padding edge-padding audio-padded frames-not-centred frame-offset window-symmetry
        window-shape mel-scale mel-triangles filter-area lowest-frequency highest-frequency fft-size
        magnitude-spectrum frame-count sample-scale log-floor log-floor-added logarithm-base rescaling-missing
        clamp-by-pieces clamp-before-cut clamp-missing clamp-range pre-emphasis dc-removal""",
    ("qwen3-asr", "subsample_out"): """
        ragged-chunk chunk-padding-value chunk-padding-repeated not-chunked chunk-size convolution-padding
        convolution-shifted same-padding convolution-unpadded kernel-reversed kernel-axes-swapped flatten-order
        convolution-input-rounded""",
    ("qwen3-asr", "pos_add_out"): """
        first-position sinusoids-interleaved cosines-first sinusoid-base positions-run-on sinusoid-rates
        positions-missing positions-scaled padding-not-trimmed padding-partly-trimmed""",
    ("qwen3-asr", "block_1_out"): """
        attention-option norm-epsilon epsilon-outside-the-root tanh-gelu quick-gelu softmax-axis bias-dropped
        mean-not-removed unbiased-variance causal-mask padding-visible last-keys-hidden heads-interleaved
        modules-swapped wrong-weights bias-twice bias-after-activation gelu-table keys-and-values-rounded
        attention-rounded attention-sums-in-f16 f16-norm""",
    ("sensevoice", "frontend_out"): """
        frames-centred edges-not-snipped pre-emphasis-of-the-signal cmvn-skipped cmvn-twice cmvn-form lfr-edges
        lfr-offset lfr-unpadded lfr-order dither""",
    ("sensevoice", "prefix_lid"): "language-option",
    ("sensevoice", "prefix_textnorm"): "itn-option",
    ("sensevoice", "embed_out"): "input-scale",
    ("sensevoice", "encoders_1_out"): """
        fsmn-skip-dropped fsmn-dropped fsmn-leak weights-rounded convolution-in-f16 activations-rounded""",
    ("sensevoice", "ctc_log_probs"): "logarithm-missing",
    ("qwen3-embedding", "block_1_out"): """
        activation attention-scale-missing attention-scale-twice attention-scale residual-dropped gain-plus-one
        norm-after-rope rope-base rope-pairing rope-missing attention-windows sliding-window
        causal-mask-off-by-one rows-lost rows-added rows-zeroed weight-transposed q-and-k-swapped key-heads-tiled
        layers-swapped output-shifted output-transposed norm-skipped norm-twice norm-not-scaled
        activation-skipped step-skipped branch-skipped activation-added residual-from-norm post-norm
        parallel-branches output-scaled output-offset one-frame one-channel one-nan one-head weight-scaled
        weight-quantized tap-rounded product-input-in-f16 product-input-in-bf16 product-input-in-q8
        f16-accumulation""",
    ("qwen3-embedding", "hidden_states"): "residual-added",
}
PLACE_OF = {id: place for place, ids in PLACES.items() for id in ids.split()}
TYPES = {"f32": "f32", "f16": "f16", "q8": "q8_0"}
TOKENS = "tokens:40"


def audio_for(id):
    """Speech that ends in the middle of a word and of a chunk, but for mistakes that this would not show."""
    speech = soundfile.read(SPEECH, dtype="float32")[0][16_000:]
    if id == "attention-option":
        return speech[:140_000]  # more than one window
    samples = speech[:22_100]
    if id == "clamp-before-cut":
        samples[:-30] /= 64  # so the last frame is the loudest
    return samples / 64 if id == "log-floor-added" else samples


def mistake(id):
    return Mistake(MISTAKES[id], at=PLACE_OF[id][1])


@dataclass
class Outcome:
    report: Report
    taps: dict

    @property
    def row(self):
        """The first that failed."""
        rows = self.report.to_dict()["cases"][0]["tensors"]
        return next((row for row in rows if row["status"] == "fail"), {"name": None, "cause_ids": []})

    @property
    def named(self):
        return [id.partition("@")[0].partition("=")[0] for id in self.row["cause_ids"]]


class Bench:
    """What `parity.run` does with the port's taps, but the reference is loaded once, and no hypothesis is replayed twice."""

    def __init__(self, arch, precision, store):
        self.job = job = Job.of({"arch": arch, "model": "seeded", "type": TYPES[precision]})
        self.precision, self.reference = precision, job.reference()
        self.file = job.prepare_file(self.reference, store)
        self.port, self._memo = Port(self.file.path), new_memo(64 << 20)

    def clip(self, id):
        inputs = self.reference.inputs
        return inputs.clips([audio_for(id)])[0] if inputs.flag.name == "audio" else inputs.signal(TOKENS)

    def judged(self, clip, *mistakes, **flags):
        with np.errstate(all="ignore"):
            taps = self.port.taps(clip.source, *mistakes, rounding=self.precision)
        settings = {
            "dump": taps,
            "precision": self.precision,
            "deep": False,
            "details": False,
            "cause_budget": 600,
        }
        job = Job.of({**self.job.settings, **clip.settings, **settings, **flags})
        with mock.patch("parity.causes.naming.new_memo", lambda: self._memo):
            judgement = run(job, self.reference)
        return Outcome(Report(judgement), taps)
