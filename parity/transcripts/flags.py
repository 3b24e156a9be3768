"""The settings of every command that transcribes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dumps.decoders.speech import DecodeOptions
from parity.flags import Flag, by_name
from parity.transcripts.normalising import NAMES

ASKING = by_name(
    [
        Flag("language", "a code such as en (default: each side detects it)", metavar="CODE"),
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
REFERENCES = Flag(
    "references",
    "the true texts: a table, a manifest, or a folder with a .txt for each clip",
    Path,
    metavar="PATH",
)
NORMALIZER = Flag(
    "normalizer", "what is left out of a text before it is scored", str, "default", choices=NAMES
)
PIECES = Flag(
    "pieces", "cut long clips for the runtime, and tell it the language that upstream detects", bool, False
)
# The keys of a gate's case.
WITH_MAX_WER = by_name([MAX_WER, ASKING["language"], ASKING["prompt"], REFERENCES, NORMALIZER, PIECES])


def asked_in(settings: Mapping[str, Any]) -> DecodeOptions:
    language = settings.get("language")
    return DecodeOptions(
        None if language == "auto" else language, settings.get("prompt"), settings.get("itn", False)
    )
