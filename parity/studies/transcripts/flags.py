"""The settings of every command that transcribes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dumps.decoders.speech import DecodeOptions
from parity.flags import Flag, by_name

ASKING = by_name(
    [
        Flag("language", "a code such as en (default: what upstream detects)", metavar="CODE"),
        Flag("prompt", "context, or words to expect; both sides get it", metavar="TEXT"),
        Flag("itn", "sensevoice and funasr-nano: write numbers as digits, and punctuate", bool, False),
    ]
)
MAX_WER = Flag(
    "max_wer",
    "exit 1 if a word error rate against upstream is over W, such as 0.05",
    float,
    metavar="W",
    bounds=(0, 1),
)
REFERENCES = Flag("references", "the true texts: TSV, CSV or JSON lines", Path, metavar="FILE")
WITH_MAX_WER = by_name(
    [MAX_WER, ASKING["language"], ASKING["prompt"], REFERENCES]
)  # the keys of a gate's case


def asked_in(settings: Mapping[str, Any]) -> DecodeOptions:
    language = settings.get("language")
    return DecodeOptions(
        None if language == "auto" else language, settings.get("prompt"), settings.get("itn", False)
    )
