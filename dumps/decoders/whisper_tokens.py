"""Whisper's special tokens, from the checkpoint's tokenizer or from openai-whisper's stock one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from convert.checkpoint import Checkpoint
from dumps.errors import DumpError
from dumps.upstream import present, require

_STOCK_LANGUAGES = {51864: 0, 51865: 99, 51866: 100}  # by the size of the vocabulary


@dataclass(frozen=True)
class Tokens:
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    end: int
    start: int
    previous: int
    transcribe: int
    no_timestamps: int
    languages: Mapping[str, int]  # none, for an English-only model
    suppressed: list[int]
    suppressed_at_first: list[int]


def tokens_of(checkpoint: Checkpoint, vocabulary: int) -> Tokens:
    lone = "dims" in checkpoint.config and vocabulary in _STOCK_LANGUAGES and not checkpoint.base
    generation = present(None if lone else checkpoint.side_json("generation_config.json"))
    tokens = (None if lone else _own(checkpoint)) or _stock(checkpoint, vocabulary)
    stated = generation or present(checkpoint.config)
    languages = {**tokens.languages, **{name[2:-2]: id for name, id in stated.get("lang_to_id", {}).items()}}
    suppressed = stated.get("suppress_tokens")
    if suppressed is None and not generation and vocabulary in _STOCK_LANGUAGES:
        suppressed = _stock(checkpoint, vocabulary).suppressed
    return replace(
        tokens,
        languages=languages if stated.get("is_multilingual", tokens.end != 50256) else {},
        suppressed=suppressed or [],
        suppressed_at_first=stated.get(
            "begin_suppress_tokens", [] if generation else tokens.suppressed_at_first
        ),
    )


def _own(checkpoint: Checkpoint) -> Tokens | None:
    from transformers import WhisperTokenizer
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    if not (file := checkpoint.side_file("tokenizer.json") or checkpoint.side_file("vocab.json")):
        return None
    tokenizer = WhisperTokenizer.from_pretrained(file.parent, clean_up_tokenization_spaces=False)
    ids = tokenizer.get_vocab()
    names = ("endoftext", "startoftranscript", "startofprev", "transcribe", "notimestamps")
    if any(f"<|{name}|>" not in ids for name in names):
        return None
    end, start, previous, transcribe, no_timestamps = (ids[f"<|{name}|>"] for name in names)

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    languages = {code: ids[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in ids}
    special = end, start, previous, transcribe, no_timestamps
    return Tokens(encode, tokenizer.decode, *special, languages, [], [*encode(" "), end])


def _stock(checkpoint: Checkpoint, vocabulary: int) -> Tokens:
    if (count := _STOCK_LANGUAGES.get(vocabulary)) is None:
        raise DumpError(
            f"{checkpoint.label} has no whole tokenizer.\nPass the model that it was tuned from as --base."
        )
    stock = require("whisper.tokenizer", "openai-whisper").get_tokenizer(
        bool(count), num_languages=count or 99
    )
    controls = (stock.sot, stock.sot_prev, stock.sot_lm, stock.translate, stock.transcribe, stock.no_speech)
    return Tokens(
        lambda text: list(stock.encode(text, disallowed_special=())),
        stock.decode,
        stock.eot,
        stock.sot,
        stock.sot_prev,
        stock.transcribe,
        stock.no_timestamps,
        dict(zip(stock.all_language_codes, stock.all_language_tokens, strict=True)),
        sorted({*stock.non_speech_tokens, *controls}),
        [*stock.encode(" "), stock.eot],
    )
