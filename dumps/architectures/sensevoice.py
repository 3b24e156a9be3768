"""SenseVoiceSmall: funasr's own model, through its `inference` up to the CTC log-probabilities."""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING, Any

from dumps.architectures import sanm
from dumps.errors import DumpError
from dumps.format import Array
from dumps.taps import Tap, TapTable
from dumps.upstream import Architecture, Option, Options, Site, Upstream, require
from dumps.weights import Weights

if TYPE_CHECKING:
    from torch import Tensor

    from convert.checkpoint import Checkpoint

BLANK = 0

TAPS = TapTable(
    sanm.FRONT_END,
    Tap("prefix_lid", "enc.prefix.lid_emb", constant=True),
    Tap("prefix_event_emo", "enc.prefix.event_emo_emb", constant=True),
    Tap("prefix_textnorm", "enc.prefix.textnorm_emb", constant=True),
    Tap("input_with_prefix", "enc.input.with_prefix"),
    *sanm.taps(),
    Tap("ctc_logits", "ctc.logits.raw"),
    Tap("ctc_log_probs", "ctc.log_probs"),
)


class _Scored(Exception):
    """Carries the log-probabilities out of `inference`, which would go on to decode them."""


def _forward(model: Any, features: Tensor, options: Options) -> object:
    def stop(hidden: Tensor) -> None:
        raise _Scored(type(model.ctc).log_softmax(model.ctc, hidden))

    model.ctc.log_softmax = stop
    prefix = {"language": options["language"], "use_itn": options["itn"]}
    try:
        return model.inference(
            features, sanm.lengths(features), data_type="fbank", device=features.device, **prefix
        )
    except _Scored as scored:
        return scored.args[0]


def load(checkpoint: Checkpoint) -> Upstream:
    upstream = sanm.funasr("models.sense_voice.model")
    weights = Weights(checkpoint, r"(?:model\.)*")
    settings = sanm.encoder_settings(weights, "encoder.", checkpoint.config.get("encoder_conf"))
    sizes = {"input_size": weights["embed.weight"].shape[1], "vocab_size": len(weights["ctc.ctc_lo.weight"])}
    model = weights.fill(
        lambda: upstream.SenseVoiceSmall(encoder="SenseVoiceEncoderSmall", encoder_conf=settings, **sizes)
    )
    if (cmvn := sanm.cmvn_file(checkpoint)) is None:
        raise DumpError(
            f"{checkpoint.label} has no am.mvn.\nPass the model that it was tuned from as --base."
        )
    front_end, spec = sanm.front_end(checkpoint.config.get("frontend_conf"), cmvn)
    sites = {
        "prefix_lid": Site("output", "embed", nth=0),
        "prefix_textnorm": Site("output", "embed", nth=1),
        "prefix_event_emo": Site("output", "embed", nth=2),
        "input_with_prefix": Site("input", "encoder"),
        **sanm.sites("encoder", settings),
        "ctc_logits": Site("output", "ctc.ctc_lo"),
        "ctc_log_probs": Site("result", "log_softmax"),
    }
    return Upstream("funasr", model, _forward, sites, front_end, spec, 1)


def remarks(checkpoint: Checkpoint, expected: Array, actual: Array) -> dict[str, str]:
    ours, theirs = actual.argmax(axis=1), expected.argmax(axis=1)
    return {
        "upstream text": greedy_text(checkpoint, theirs),
        "engine text": greedy_text(checkpoint, ours),
        "CTC agreement": f"{(ours == theirs).mean():.1%} of {len(ours)} frames",
    }


def greedy_text(checkpoint: Checkpoint, best: Array) -> str:
    ids = [int(token) for token, _ in groupby(best) if token != BLANK]
    path = next((file for file in checkpoint.files if file.suffix == ".model"), None)
    if path is not None:
        pieces = require("sentencepiece", "sentencepiece").SentencePieceProcessor(
            model_proto=path.read_bytes()
        )
        if max(ids, default=0) < len(pieces):
            return str(pieces.decode(ids))
    return " ".join(map(str, ids))


ARCHITECTURE = Architecture(
    "sensevoice",
    TAPS,
    load,
    sanm.INPUT,
    options=(
        Option(
            "language",
            ("auto", "zh", "en", "yue", "ja", "ko", "nospeech"),
            "the language prefix",
            "the language prefix",
        ),
        Option(
            "itn",
            (False, True),
            "the text-normalisation prefix",
            "the text-normalisation prefix",
            {True: "withitn (--itn)", False: "woitn (no --itn)"},
        ),
    ),
    scores=True,
    remarks=remarks,
)
